"""The arithmetic of a function's matrix products, counted in its trace."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from optax_mp._core.platforms import simulated_platform


def _operations(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            length = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * length * equation.outvars[0].aval.size
        trips = equation.params["length"] if equation.primitive.name == "scan" else 1
        total += trips * sum(map(_operations, jaxprs_in_params(equation.params)))
    return total


def operations(platform: str, function: Callable, *arguments: Any) -> int:
    """In the form for "gpu" or "tpu". Loops must have a fixed length."""
    with simulated_platform(platform):
        return _operations(jax.make_jaxpr(function)(*arguments).jaxpr)
