"""Gradient accumulation: the mean of the finite gradients of one optimizer step's micro-batches.

Those calls of `update` are called a window, which closes when the optimizer steps.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_mp._core import checks
from optax_mp._core.dtypes import compute_dtype, is_low_precision, multiply
from optax_mp._core.fields import as_tree_field, unboxed
from optax_mp._core.sharding import placed_like
from optax_mp._core.state_arrays import Role, StateArray, each_leaf
from optax_mp._core.trees import Leaves, PyTree, by_path, path_id, replace
from optax_mp._core.updates import trainable
from optax_mp._numerics import rounding
from optax_mp._numerics.noise import dither_like, mix, salt


class WindowState(NamedTuple):
    """The state of gradient accumulation. It holds a running mean, as a sum could overflow.

    The optimizer step resets `window_calls` alone. The rest describes it until the next call.
    """

    mean_gradient: PyTree
    window_calls: jax.Array
    window_finite: jax.Array

    def family(self) -> str:
        return "accumulation"

    def holdings(self) -> list[StateArray]:
        return each_leaf(Role.ACCUMULATOR, self.mean_gradient)


class WeightedWindowState(NamedTuple):
    """The state of gradient accumulation with `weighted=True`."""

    mean_gradient: PyTree
    window_calls: jax.Array
    window_finite: jax.Array
    window_weight: jax.Array  # the sum of the weights in the mean
    last_weight: jax.Array

    def family(self) -> str:
        return "accumulation"

    def holdings(self) -> list[StateArray]:
        return each_leaf(Role.ACCUMULATOR, self.mean_gradient)

    def check_continues(self, old: "Window") -> None:
        is_open = unboxed(old.window_calls) and unboxed(old.window_finite)
        if is_open and isinstance(old, WindowState):
            raise ValueError(
                "The old state has accumulated micro-batches that have no weights. Take their "
                "optimizer step first, with update(..., close_window=True)."
            )


Window = WindowState | WeightedWindowState


def checked_dtype(accumulator_dtype: Any) -> np.dtype:
    if accumulator_dtype is None:
        return np.dtype(np.float32)
    dtype = checks.float_dtype("accumulator_dtype", accumulator_dtype)
    if dtype not in (jnp.bfloat16, jnp.float32):
        raise ValueError(
            f"accumulator_dtype must be bfloat16 or float32, but got {dtype}. It holds unscaled "
            "gradients, which need float32's range."
        )
    return dtype


def _stored_dtype(leaf: jax.Array, dtype: np.dtype) -> np.dtype:
    """The accumulator's dtype for a leaf. float64 and complex gradients are never cut short."""
    computed_in = compute_dtype(leaf.dtype)
    return dtype if computed_in == np.float32 else computed_in


def has_dtype(window: Window, dtype: np.dtype) -> bool:
    return all(x.dtype == _stored_dtype(x, dtype) for x in by_path(window.mean_gradient).values())


def empty(params: PyTree, weighted: bool, dtype: np.dtype) -> Window:
    zeros = {p: jnp.zeros_like(x, _stored_dtype(x, dtype)) for p, x in trainable(params).items()}
    window = WindowState(
        as_tree_field(params, zeros), jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
    )
    if not weighted:
        return window
    return WeightedWindowState(*window, jnp.zeros((), jnp.float32), jnp.zeros((), jnp.float32))


def _bits(x: jax.Array) -> jax.Array:
    return rounding.to_bits(jax.lax.stop_gradient(x).astype(jnp.float32)).astype(jnp.uint32)


@jax.jit
def _checksum(stored: jax.Array) -> jax.Array:
    return mix(_bits(stored)).sum(dtype=jnp.uint32)


@jax.jit
def _blend(
    stored: jax.Array,
    grad: jax.Array,
    share: jax.Array,
    counts: jax.Array,
    key: jax.Array | None,
) -> jax.Array:
    mean = stored.astype(compute_dtype(stored.dtype))
    grad = placed_like(grad.astype(mean.dtype), mean)
    mean = multiply(mean, 1 - share) + multiply(grad, share)
    if key is not None:
        mean = rounding.stochastic(mean, stored.dtype, mix(dither_like(mean, key) + _bits(mean)))
    return jnp.where(counts, mean, stored)


def shared(grads: Leaves, weight: jax.Array, axis_name: Hashable) -> tuple[Leaves, jax.Array]:
    """One weight for all devices of the axis, as replicas must weigh their gradients alike.

    A device without weight may have the NaN of a mean over no tokens, which counts as zero.
    """
    usable = {path: jnp.where((weight != 0) | jnp.isfinite(x), x, 0) for path, x in grads.items()}
    return usable, jax.lax.pmean(weight, axis_name)


def add(
    window: Window,
    grads: Leaves,
    counts: jax.Array,
    weight: jax.Array | None,
    seed: Any,
    steps: list[jax.Array],
) -> Window:
    """The window after one more call, whose gradients join the mean if it `counts`.

    Each optimizer step must round with other noise. `steps` are the optimizer's own counts of them.
    Without any, all that tells one from the next is what the accumulator holds, at a pass's cost.
    """
    means = by_path(window.mean_gradient)
    checks.same_leaves("the gradients", grads, "the state", means, checks.OTHER_TREE)
    is_open = window.window_calls > 0
    seen = jnp.where(is_open, window.window_finite, 0) + counts.astype(jnp.int32)
    share = 1 / jnp.maximum(seen, 1).astype(float)
    if isinstance(window, WeightedWindowState):
        assert weight is not None
        added, before = jnp.where(counts, weight, 0), jnp.where(is_open, window.window_weight, 0)
        # Said outright for the first weight: a GPU's x / x need not be exactly one.
        share = jnp.where(before > 0, added / jnp.where(before > 0, before + added, 1), 1)
        window = window._replace(window_weight=before + added, last_weight=weight)
    for path, mean in means.items():
        key = None
        if is_low_precision(mean):
            key = salt(seed, *(steps or [_checksum(mean)]), seen, path_id(path))
        means[path] = _blend(mean, grads[path], share, counts, key)
    return window._replace(
        mean_gradient=replace(window.mean_gradient, means),
        window_calls=window.window_calls + 1,
        window_finite=seen,
    )


def close_if_due(window: Window, length: int, early: jax.Array, may_step: jax.Array) -> Window:
    """Closes a window that is full, or `early`.

    If the optimizer may not step now, a window that has a mean stays due.
    """
    calls = jnp.where(early, length, jnp.minimum(window.window_calls, length))
    closes = (calls == length) & (may_step | (window.window_finite == 0))
    return window._replace(window_calls=jnp.where(closes, 0, calls))


def has_stepped(window: Window) -> jax.Array:
    """Whether the last call closed the window with a mean to step by."""
    return (unboxed(window.window_calls) == 0) & (unboxed(window.window_finite) > 0)
