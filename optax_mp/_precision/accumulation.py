"""The mean of the finite micro-batch gradients in a window."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_mp._core import checks
from optax_mp._core.sharding import placed_like
from optax_mp._core.trees import (
    Leaves,
    PyTree,
    by_path,
    mirror,
    multiply,
    replace,
    trainable,
    wide_dtype,
)


class WindowState(NamedTuple):
    """The open window. It holds a running mean, as a sum could overflow."""

    mean_gradient: PyTree
    window_calls: jax.Array
    window_finite: jax.Array


def empty(params: PyTree) -> WindowState:
    zeros = {p: jnp.zeros_like(x, wide_dtype(x.dtype)) for p, x in trainable(params).items()}
    return WindowState(mirror(params, zeros), jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))


@jax.jit
def _blend(mean: jax.Array, grad: jax.Array, weight: jax.Array, finite: jax.Array) -> jax.Array:
    blended = multiply(mean, 1 - weight) + multiply(
        placed_like(grad.astype(mean.dtype), mean), weight
    )
    return jnp.where(finite, blended, mean)


def add(
    window: WindowState, grads: Leaves, finite: jax.Array, length: int
) -> tuple[WindowState, jax.Array]:
    """The window after one more call, and whether it closed with a mean to step by.

    Closing resets the counts alone: the next finite gradient has weight one.
    """
    means = by_path(window.mean_gradient)
    checks.same_leaves("the gradients", grads, "the state", means, checks.OTHER_TREE)
    calls, seen = window.window_calls + 1, window.window_finite + finite.astype(jnp.int32)
    weight = 1 / jnp.maximum(seen, 1).astype(float)
    means = {path: _blend(mean, grads[path], weight, finite) for path, mean in means.items()}
    closed = calls >= length
    counts = jnp.where(closed, 0, calls), jnp.where(closed, 0, seen)
    return WindowState(replace(window.mean_gradient, means), *counts), closed & (seen > 0)
