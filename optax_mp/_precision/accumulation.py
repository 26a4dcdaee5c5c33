"""The mean of the finite micro-batch gradients in a window."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_mp._core import checks
from optax_mp._core.dtypes import multiply, wide_dtype
from optax_mp._core.fields import unboxed
from optax_mp._core.holdings import Held, Role, each_leaf
from optax_mp._core.sharding import placed_like
from optax_mp._core.trees import Leaves, PyTree, by_path, mirror, replace
from optax_mp._core.updates import trainable


class WindowState(NamedTuple):
    """The window. It holds a running mean, as a sum could overflow.

    Closing resets `window_calls` alone. The rest describes the closed window until the next call.
    """

    mean_gradient: PyTree
    window_calls: jax.Array
    window_finite: jax.Array

    def holdings(self) -> list[Held]:
        return each_leaf(Role.COPY, self.mean_gradient)


class WeightedWindowState(NamedTuple):
    """A `WindowState` whose calls have weights."""

    mean_gradient: PyTree
    window_calls: jax.Array
    window_finite: jax.Array
    window_weight: jax.Array  # the sum of the weights in the mean
    last_weight: jax.Array

    def holdings(self) -> list[Held]:
        return each_leaf(Role.COPY, self.mean_gradient)


Window = WindowState | WeightedWindowState
WINDOWS = (WindowState, WeightedWindowState)


def empty(params: PyTree, weighted: bool) -> Window:
    zeros = {p: jnp.zeros_like(x, wide_dtype(x.dtype)) for p, x in trainable(params).items()}
    window = WindowState(mirror(params, zeros), jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))
    if not weighted:
        return window
    return WeightedWindowState(*window, jnp.zeros((), jnp.float32), jnp.zeros((), jnp.float32))


@jax.jit
def _blend(mean: jax.Array, grad: jax.Array, share: jax.Array, counts: jax.Array) -> jax.Array:
    grad = placed_like(grad.astype(mean.dtype), mean)
    return jnp.where(counts, multiply(mean, 1 - share) + multiply(grad, share), mean)


def add(window: Window, grads: Leaves, counts: jax.Array, weight: jax.Array | None) -> Window:
    """The window after one more call, whose gradients join the mean if it `counts`."""
    means = by_path(window.mean_gradient)
    checks.same_leaves("the gradients", grads, "the state", means, checks.OTHER_TREE)
    is_open = window.window_calls > 0
    seen = jnp.where(is_open, window.window_finite, 0) + counts.astype(jnp.int32)
    share = 1 / jnp.maximum(seen, 1).astype(float)
    if isinstance(window, WeightedWindowState):
        assert weight is not None
        added = jnp.where(counts, weight, 0)
        total = jnp.where(is_open, window.window_weight, 0) + added
        # Said outright for the first call: a GPU's x / x need not be exactly one.
        share = jnp.where(seen > 1, added / jnp.where(seen > 1, total, 1), 1)
        window = window._replace(window_weight=total, last_weight=weight)
    means = {path: _blend(mean, grads[path], share, counts) for path, mean in means.items()}
    return window._replace(
        mean_gradient=replace(window.mean_gradient, means),
        window_calls=window.window_calls + 1,
        window_finite=seen,
    )


def close_if_due(window: Window, length: int, early: jax.Array, may_step: jax.Array) -> Window:
    """Closes a window that is full, or `early`. Unless it `may_step`, one with a mean stays due."""
    calls = jnp.where(early, length, jnp.minimum(window.window_calls, length))
    closes = (calls == length) & (may_step | (window.window_finite == 0))
    return window._replace(window_calls=jnp.where(closes, 0, calls))


def has_stepped(window: Window) -> jax.Array:
    """Whether the last call closed the window with a mean to step by."""
    return (unboxed(window.window_calls) == 0) & (unboxed(window.window_finite) > 0)
