"""The choices that depend on how and where the code runs."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax

T = TypeVar("T")


def by_platform(*args: Any, cpu: Callable[..., T], default: Callable[..., T]) -> T:
    return lax.platform_dependent(*args, cpu=cpu, default=default)


def on_one_cpu(*args: Any, cpu: Callable[..., T], default: Callable[..., T]) -> T:
    """Like `by_platform`, for a CPU form whose reshapes would gather a sharded array."""
    if jax.device_count() > 1:
        return default(*args)
    return by_platform(*args, cpu=cpu, default=default)


def opaque(value: np.generic | np.ndarray) -> jax.Array:
    """A constant that the compiler treats as an input.

    It is not folded into its neighbours, and kernels that differ only in it compile once.
    """
    return lax.optimization_barrier(value)


def branch(predicate: jax.Array, taken: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """`lax.cond`, which outside `jit` would compile both branches again on every call."""
    if isinstance(predicate, jax.core.Tracer):
        return lax.cond(predicate, taken, otherwise)
    return taken() if predicate else otherwise()
