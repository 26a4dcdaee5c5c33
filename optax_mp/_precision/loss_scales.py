"""Static and dynamic loss scaling (Micikevicius et al., 2018)."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_mp._chains import routes
from optax_mp._chains.enclosing import Surroundings
from optax_mp._chains.protocol import Result, Step, StepFn, Update
from optax_mp._core import chain_states, checks
from optax_mp._core.checks import Number
from optax_mp._core.dtypes import is_traced, multiply, upcast
from optax_mp._core.fields import unboxed
from optax_mp._core.sharding import varying_like
from optax_mp._core.state_arrays import Kind, Role, StateArray
from optax_mp._core.trees import Leaves, PyTree, replace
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
    """The state of `dynamic_loss_scale`.

    After an overflow that no optimizer could be told of, `overflows_since_growth` holds the bitwise
    complement of its count, which is negative. So `stats` knows that those steps were not skipped.
    """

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
    """The gradients with zeros for those that nothing reads, which then can't cause a skip."""
    return {path: jnp.zeros_like(x) if path in frozen else x for path, x in grads.items()}


def _static_in_a_chain(step_fn: StepFn, step: Step) -> Result:
    routes.checked(Surroundings(step.state))
    return step_fn(step)


def _dynamic_in_a_chain(step_fn: StepFn, step: Step) -> Result:
    around, leaves = Surroundings(step.state), trainable(step.grads)
    for each in routes.checked(around):
        leaves = without_frozen(leaves, routes.frozen_after_the_scaler(each, step.extra))
    result = step_fn(step._replace(grads=replace(step.grads, leaves)))
    if chain_states.skips_exactly(around.state):
        return result
    # A chain that the user wrote has the very state of optax's, but tells nobody of an overflow.
    count = result.state.overflows_since_growth
    marked = jnp.where(result.state.overflows_total > 0, ~count, count)
    return result._replace(state=result.state._replace(overflows_since_growth=marked))


def was_unheard(state: DynamicScaleState) -> jax.Array:
    """Whether the scaler has overflowed where it saw no optimizer that would skip."""
    return unboxed(state.overflows_since_growth) < 0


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

    def update(step: Step) -> Result:
        checks.state_type("static_loss_scale", step.state, StaticScaleState)
        # The loss was multiplied with the state's scale. An injected one holds from the next.
        leaves = unscale(trainable(step.grads), step.state.loss_scale)
        state = select(step.counts, init(step.params), step.state)
        return Result(as_updates(step.grads, leaves, step.params), state)

    return optax.GradientTransformationExtraArgs(init, Update(update, _static_in_a_chain))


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
        on_overflow: What it emits on an overflow, as a transformation of its own in a chain. After
            it in an `optax.chain`, this package's wrappers and optimizers skip the step either way.
            One of optax's steps on the "zeros", so its momentum still moves the weights; "nan"
            makes `optax.apply_if_finite` skip.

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

    def update(step: Step) -> Result:
        state, leaves = step.state, trainable(step.grads)
        checks.state_type("dynamic_loss_scale", state, DynamicScaleState)
        scale = checks.not_downcast("loss_scale", state.loss_scale, jnp.float32)
        verdict = inspect(leaves, 1 / scale, step.extra.get("found_overflow"))
        overflow = verdict.overflow
        updates = {p: jnp.where(overflow, fill, x) for p, x in unscale(leaves, scale).items()}

        clean = jnp.where(overflow, 0, state.clean_in_a_row + 1)
        overflows = jnp.maximum(state.overflows_since_growth, ~state.overflows_since_growth)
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
        new_state = select(step.counts, new_state, state)
        return Result(as_updates(step.grads, updates, step.params), new_state)

    return optax.GradientTransformationExtraArgs(init, Update(update, _dynamic_in_a_chain))
