"""Asking an optimizer what state it would make, without making one."""

from collections.abc import Callable
from typing import Any

import jax

from optax_mp._core.trees import PyTree, by_path
from optax_mp._core.warn import quietly


def state_shapes(init: Callable[[PyTree], PyTree], params: PyTree) -> dict[str, Any]:
    """The shapes and dtypes in `init(params)`, by path. None are known if `init` needs values."""
    try:
        with quietly():  # the real call has given its warnings
            return by_path(jax.eval_shape(lambda: init(params)))
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError):
        return {}
