"""The arithmetic of a function's matmuls and convolutions, counted in its trace."""

from collections.abc import Callable
from typing import Any

import optax_mp as omp
from optax_mp._core.platforms import simulated_platform

# An H100's peak, in operations a second, by the operands' dtype. Full float32 has no tensor cores.
RATES = {"float8": 1979e12, "bfloat16": 989e12, "float16": 989e12, "float32": 67e12}


def _products(platform: str, function: Callable, *arguments: Any) -> list[Any]:
    with simulated_platform(platform):
        return omp.precision_report(function, *arguments).products


def operations(platform: str, function: Callable, *arguments: Any) -> int:
    """In the form for "gpu" or "tpu". Loops must have a fixed length."""
    return sum(x.operations for x in _products(platform, function, *arguments))


def seconds_on_an_h100(function: Callable, *arguments: Any) -> float:
    """Each matmul at the peak rate for its own operands."""
    products = _products("gpu", function, *arguments)
    return sum(x.operations / RATES[x.dtypes[0].partition("_")[0]] for x in products)
