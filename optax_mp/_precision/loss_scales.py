"""Static and dynamic loss scaling (Micikevicius et al., 2018)."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_mp._chains import probe
from optax_mp._core import checks, enclosing
from optax_mp._core.checks import Number
from optax_mp._core.dtypes import is_traced, multiply, upcast
from optax_mp._core.sharding import varying_like
from optax_mp._core.state_arrays import Kind, Role, StateArray
from optax_mp._core.trees import Leaves, PyTree
from optax_mp._core.updates import as_updates, select, trainable
from optax_mp._precision.overflow import Record, empty_record, inspect, judge, record


class StaticScaleState(NamedTuple):
    """The state of `static_loss_scale`."""

    loss_scale: jax.Array

    def kind(self) -> Kind:
        return Kind.STATIC_SCALER

    def family(self) -> str:
        return "loss scale"


class DynamicScaleState(NamedTuple):
    """The state of `dynamic_loss_scale`."""

    loss_scale: jax.Array
    clean_in_a_row: jax.Array
    overflows_since_growth: jax.Array
    overflows_total: jax.Array
    overflows_in_a_row: jax.Array
    overflowed_leaves: jax.Array

    def kind(self) -> Kind:
        return Kind.DYNAMIC_SCALER

    def family(self) -> str:
        return "loss scale"

    def holdings(self) -> list[StateArray]:
        return [StateArray(Role.BOOKKEEPING, None, self.overflowed_leaves)]


def _scale(name: str, value: Number) -> Any:
    # Within these bounds the reciprocal is a normal float32 too.
    wanted = "positive and finite (from 2**-126 to 2**126), such as 2**16"
    return checks.number(name, value, lambda x: 2.0**-126 <= x <= 2.0**126, wanted)


@jax.jit
def _unscale(grad: jax.Array, scale: jax.Array, wanted: jax.Array | None) -> jax.Array:
    # XLA fuses a multiplication into each of its consumers, but writes a division to memory.
    grad = select(wanted, upcast(grad), 0)
    return multiply(grad, 1 / scale.astype(jnp.finfo(grad.dtype).dtype))


def unscale(grads: Leaves, scale: jax.Array, wanted: jax.Array | None = None) -> Leaves:
    """The true gradients in 32 bits or more, or zeros if they are not `wanted`."""
    return {path: _unscale(x, scale, wanted) for path, x in grads.items()}


def without_frozen(grads: Leaves, frozen: Collection[str]) -> Leaves:
    """With zeros for the gradients that nothing reads, which then can't skip a step."""
    return {path: jnp.zeros_like(x) if path in frozen else x for path, x in grads.items()}


def _marked(grads: PyTree, params: PyTree) -> PyTree:
    leaves = probe.marked(trainable(grads), probe.UNSCALED)
    return as_updates(grads, {path: upcast(x) for path, x in leaves.items()}, params)


def static_loss_scale(scale: Number) -> optax.GradientTransformationExtraArgs:
    """Divides the gradients by `scale`, in float32.

    Args:
        scale: What `scale_loss` and `scale_gradient` multiply with. A power of two is exact.

    Returns:
        An optax gradient transformation, to pass as `loss_scale=` of `mixed_precision`, or to put
        first in a chain.

    References:
        Micikevicius et al., Mixed Precision Training, 2018: <https://arxiv.org/abs/1710.03740>

    Examples:
        >>> tx, grads = omp.static_loss_scale(1024.0), jnp.array([512], jnp.float16)
        >>> tx.update(grads, tx.init(grads))[0]
        Array([0.5], dtype=float32)
    """
    scale = _scale("scale", scale)

    def init(params: PyTree) -> StaticScaleState:
        del params
        return StaticScaleState(jnp.array(scale, jnp.float32))

    def update(
        grads: PyTree, state: StaticScaleState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, StaticScaleState]:
        checks.state_type("static_loss_scale", state, StaticScaleState)
        if probe.is_probing.value:
            return _marked(grads, params), state
        probe.check(state)
        # The loss was multiplied with the state's scale. An injected one holds from the next.
        return as_updates(grads, unscale(trainable(grads), state.loss_scale), params), init(params)

    return optax.GradientTransformationExtraArgs(init, update)


def dynamic_loss_scale(
    initial_scale: Number = 2**16,
    *,
    growth_factor: Number = 2,
    backoff_factor: Number = 0.5,
    growth_interval: int = 2000,
    hysteresis: int = 1,
    min_scale: Number = 1,
    max_scale: Number = 2**24,
    on_overflow: str = "zeros",
) -> optax.GradientTransformationExtraArgs:
    """Dynamic loss scaling for float16, like PyTorch's `GradScaler`.

    It divides the gradients by the scale that the loss was multiplied with, and then moves the
    scale: down after an overflow, and up after a long run without one. `update(...,
    found_overflow=flag)` reports an overflow that was seen elsewhere.

    Args:
        initial_scale: The first scale.
        growth_factor: What the scale is multiplied by when it grows.
        backoff_factor: What the scale is multiplied by when it backs off.
        growth_interval: The number of calls in a row without an overflow after which the scale
            grows.
        hysteresis: The number of overflows since the scale last grew at which it backs off. It then
            backs off on each further one.
        min_scale: The lower bound, which may be below 1.
        max_scale: The upper bound.
        on_overflow: What it emits on an overflow, as a transformation of its own in a chain. This
            package's wrappers and optimizers skip the step either way. One of optax's steps on the
            "zeros", so its momentum still moves the weights; "nan" makes `optax.apply_if_finite`
            skip.

    Returns:
        An optax gradient transformation, to pass as `loss_scale=` of `mixed_precision`, or to put
        first in a chain.

    References:
        Micikevicius et al., Mixed Precision Training, 2018: <https://arxiv.org/abs/1710.03740>

    Examples:
        >>> tx, grads = omp.dynamic_loss_scale(1024), jnp.array([jnp.inf])
        >>> updates, state = tx.update(grads, tx.init(grads))
        >>> print(updates, state.loss_scale)
        [0.] 512.0
    """
    first = _scale("initial_scale", initial_scale)
    low, high = _scale("min_scale", min_scale), _scale("max_scale", max_scale)
    if not any(is_traced(x) for x in (low, first, high)):
        bounds = [float(x) for x in (low, first, high)]
        if bounds != sorted(bounds):
            raise ValueError(
                "The scales must be in the order min_scale <= initial_scale <= max_scale, but "
                f"they are {bounds}. Widen the bounds, or start between them."
            )
    growth = checks.number("growth_factor", growth_factor, lambda x: x >= 1, "at least 1")
    backoff = checks.number("backoff_factor", backoff_factor, lambda x: 0 < x <= 1, "in (0, 1]")
    interval = checks.count("growth_interval", growth_interval)
    patience = checks.count("hysteresis", hysteresis)
    checks.choice("on_overflow", on_overflow, ("zeros", "nan"))
    fill = 0.0 if on_overflow == "zeros" else jnp.nan

    def init(params: PyTree) -> DynamicScaleState:
        counts = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
        leaves = trainable(params)
        state = DynamicScaleState(jnp.array(first, jnp.float32), *counts, *empty_record(leaves))
        return varying_like(state, leaves)

    def update(
        grads: PyTree,
        state: DynamicScaleState,
        params: PyTree = None,
        *,
        found_overflow: Number | None = None,
        **extra: Any,
    ) -> tuple[PyTree, DynamicScaleState]:
        checks.state_type("dynamic_loss_scale", state, DynamicScaleState)
        if probe.is_probing.value:
            return _marked(grads, params), state
        leaves = without_frozen(trainable(grads), probe.check(state))
        scale = checks.not_downcast("loss_scale", state.loss_scale, jnp.float32)
        verdict = inspect(leaves, 1 / scale, found_overflow)
        overflow = verdict.overflow
        updates = {p: jnp.where(overflow, fill, x) for p, x in unscale(leaves, scale).items()}

        clean = jnp.where(overflow, 0, state.clean_in_a_row + 1)
        overflows = state.overflows_since_growth
        overflows = jnp.where(overflow, optax.safe_increment(overflows), overflows)
        grow, back_off = clean >= interval, overflow & (overflows >= patience)
        scale = jnp.where(grow, multiply(scale, growth), scale)
        scale = jnp.where(back_off, multiply(scale, backoff), scale)
        old_record = Record(
            state.overflows_total, state.overflows_in_a_row, state.overflowed_leaves
        )
        new_state = DynamicScaleState(
            jnp.clip(scale, jnp.asarray(low, jnp.float32), jnp.asarray(high, jnp.float32)),
            jnp.where(grow, 0, clean),
            jnp.where(grow, 0, overflows),
            *record(old_record, verdict, judge(verdict)),
        )
        enclosing.post_overflow(state, new_state.overflows_in_a_row)
        return as_updates(grads, updates, params), new_state

    return optax.GradientTransformationExtraArgs(init, update)
