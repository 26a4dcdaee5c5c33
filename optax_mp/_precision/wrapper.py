"""The safe order in one piece: upcast, unscale, check, accumulate, step, round."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_mp._core import checks, enclosing, wiring
from optax_mp._core.channel import Gradients
from optax_mp._core.checks import Number
from optax_mp._core.platforms import in_slices
from optax_mp._core.sharding import varying_like
from optax_mp._core.state_arrays import SCALERS, Kind, Role, StateArray, declared, kind_of, of_kind
from optax_mp._core.trees import PyTree
from optax_mp._core.updates import select, trainable, upcast_leaves
from optax_mp._formats.masters import FORMATS
from optax_mp._numerics.noise import salt
from optax_mp._numerics.norms import Norm
from optax_mp._precision import accumulation, overflow, validation
from optax_mp._precision.loss_scales import unscale
from optax_mp._precision.master_step import Masters, MasterState

_START_AGAIN = "Call init again, or move the run with optax_mp.carry_over."
_NEEDS_THE_SKIP = (
    "skip_nonfinite=False can't go with dynamic_loss_scale, which finds its scale by overflows "
    "that must be skipped. Use bfloat16, which needs no scale, or static_loss_scale."
)


class MixedPrecisionState(NamedTuple):
    """The state of `mixed_precision`. A skip leaves `master_state` as it is."""

    master_state: MasterState
    scale_state: PyTree
    window_state: accumulation.Window | None
    grad_norm: jax.Array
    skipped_total: jax.Array
    skipped_in_a_row: jax.Array
    skipped_leaves: jax.Array

    def kind(self) -> Kind:
        return Kind.WRAPPER

    def holdings(self) -> list[StateArray]:
        return [StateArray(Role.BOOKKEEPING, None, self.skipped_leaves)]


class ZeroingState(MixedPrecisionState):
    """The state with `skip_nonfinite=False`. Its `skipped_leaves` are those of the last call."""

    __slots__ = ()


def _checked_scaler(loss_scale: Any) -> optax.GradientTransformationExtraArgs:
    if hasattr(loss_scale, "init"):
        state = jax.eval_shape(loss_scale.init, ())
        if kind_of(wiring.without_injection(state)) in SCALERS:
            return loss_scale
    raise TypeError(
        "loss_scale must be what static_loss_scale(...) or dynamic_loss_scale(...) returns, but "
        f"got {loss_scale!r}. For a fixed scale, pass static_loss_scale(scale)."
    )


def _refuse_inner_scalers(inner_state: PyTree, has_scaler: bool) -> None:
    if of_kind(inner_state, Kind.DYNAMIC_SCALER):
        raise ValueError(
            "A dynamic_loss_scale inside mixed_precision would be frozen by every skipped step, "
            "and never back off. Pass it as loss_scale= instead."
        )
    if has_scaler and of_kind(inner_state, *SCALERS):
        raise ValueError(
            "There are two loss scalers, one as loss_scale= and one inside the optimizer, so the "
            "gradients would be divided twice. Keep only loss_scale=."
        )


def _checked_seed(seed: Any) -> Any:
    checks.number("seed", seed, lambda x: 0 <= x < 2**32 and x.is_integer(), "in range(2**32)")
    return seed if isinstance(seed, jax.Array) else jnp.uint32.dtype.type(seed)


def _taken_weight(extra: dict[str, Any], weighted: bool, length: int) -> jax.Array | None:
    """The call's weight, taken out of `extra` if it is meant for the accumulation."""
    if not weighted:
        if length > 1 and "weight" in extra:
            raise TypeError(
                "update got weight=, but this accumulation takes a plain mean. For a weighted "
                "one, give mixed_precision weighted=True; otherwise leave weight= out."
            )
        return None
    if extra.get("weight") is None:
        raise TypeError(
            "With weighted=True each call needs its weight: update(grads, state, params, "
            "weight=n). Linen's apply_gradients passes none, so call tx.update yourself."
        )
    return jnp.asarray(checks.finite_non_negative("weight", extra.pop("weight")), jnp.float32)


def _read_by_rows(state: MasterState) -> set[str | None]:
    return {held.owner for held in declared(state.inner_state) if held.by_rows}


def _counts(state: MasterState) -> list[jax.Array]:
    """They tell one optimizer step from the next, which the accumulation's own state can't."""
    scalars = [x for x in jax.tree.leaves(state) if getattr(x, "shape", None) == ()]
    return [x for x in scalars if x.dtype == jnp.int32]


def mixed_precision(
    inner: optax.GradientTransformation,
    *,
    loss_scale: optax.GradientTransformation | None = None,
    master: str = "full",
    accumulate: int | None = None,
    weighted: bool = False,
    axis_name: Hashable | None = None,
    seed: int = 0,
    accumulator_dtype: jax.typing.DTypeLike | None = None,
    skip_nonfinite: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Trains 16-bit weights with any optimizer: master weights, loss scaling and accumulation.

    `inner` runs in float32 on unscaled gradients. A call overflows if a gradient is inf or NaN, if
    the unscaled norm is beyond float32, or if `update` is passed `found_overflow=True`. The step is
    then skipped: the weights, the masters and the state of `inner` stay bit for bit. Put it last in
    a chain: a later transformation would change updates that the masters have already taken.

    `update` also takes two flags. `skip_step` skips in the same way, but leaves the loss scale
    alone. `close_window` ends the gradient accumulation early, and takes the optimizer step on this
    call. Other extra arguments go on to `inner`.

    Args:
        inner: The optimizer, with any clipping in front of it.
        loss_scale: What `static_loss_scale` or `dynamic_loss_scale` returns. float16 needs one, and
            bfloat16 doesn't.
        master: How the master weights are stored. "full" keeps a float32 copy of each 16-bit leaf.
            "remainder" keeps the same value in 16 more bits (bfloat16 only; float16 leaves keep a
            full copy). "stochastic" keeps nothing, and rounds the weights stochastically.
        accumulate: The number of micro-batches in one optimizer step. `inner` gets the mean of
            their finite gradients, and the other calls return zero updates. None is 1.
        weighted: Whether each call passes `weight=`, such as its number of tokens, so that `inner`
            gets the weighted mean. A call of weight 0 adds nothing, and is no overflow.
        axis_name: Under `pmap` or `shard_map`, the axis whose devices skip together, and share
            the mean of their `weight`s. Gradients are not averaged.
        seed: Seeds stochastic rounding.
        accumulator_dtype: bfloat16 keeps the accumulated gradient in 2 bytes a parameter, rounded
            stochastically. None is float32.
        skip_nonfinite: If false, an element of a gradient that is inf or NaN counts as zero, and
            only `skip_step` and `found_overflow` skip. No update then waits for all gradients, so
            `step_in_backward` needs one pass. It can't go with a dynamic loss scale.

    Returns:
        An optax gradient transformation, whose state is a `MixedPrecisionState`. It needs the
        parameters, and its updates need `optax.apply_updates`.

    References:
        Micikevicius et al., Mixed Precision Training, 2018: <https://arxiv.org/abs/1710.03740>

        Zamirai et al., Revisiting BFloat16 Training, 2020: <https://arxiv.org/abs/2010.06192>

    Examples:
        >>> tx = omp.mixed_precision(optax.sgd(0.5), loss_scale=omp.dynamic_loss_scale(8))
        >>> weights = jnp.ones(1, jnp.float16)
        >>> state = tx.init(weights)
        >>> for grad in (jnp.inf, 4.0):
        ...     updates, state = tx.update(jnp.full(1, grad, jnp.float16), state, weights)
        ...     weights = optax.apply_updates(weights, updates)
        ...     print(weights, omp.stats(state)["loss_scale"])
        [1.] 4.0
        [0.5] 4.0
    """
    masters = Masters(
        "mixed_precision",
        checks.transformation("inner", inner),
        checks.choice("master", master, FORMATS),
        _checked_seed(seed),
    )
    scaler = None if loss_scale is None else _checked_scaler(loss_scale)
    length = checks.count("accumulate", checks.static("accumulate", accumulate, 1))
    accumulates = length > 1 or weighted
    mean_dtype = accumulation.checked_dtype(accumulator_dtype)
    state_class = MixedPrecisionState if skip_nonfinite else ZeroingState
    if (
        not skip_nonfinite
        and scaler
        and of_kind(jax.eval_shape(scaler.init, ()), Kind.DYNAMIC_SCALER)
    ):
        raise ValueError(_NEEDS_THE_SKIP)

    def init(params: PyTree) -> MixedPrecisionState:
        master_state = masters.init(params)
        _refuse_inner_scalers(master_state.inner_state, scaler is not None)
        validation.warn_of_frozen_groups(master_state.inner_state)
        state = state_class(
            master_state,
            None if scaler is None else scaler.init(()),
            accumulation.empty(params, weighted, mean_dtype) if accumulates else None,
            jnp.zeros((), jnp.float32),
            *overflow.empty_record(trainable(params)),
        )
        return varying_like(state, trainable(params)) if axis_name is None else state

    def check_state(state: MixedPrecisionState) -> None:
        checks.state_type("mixed_precision", state, MixedPrecisionState)
        made_with = (
            state.scale_state is not None,
            state.window_state is not None,
            isinstance(state.window_state, accumulation.WeightedWindowState),
        )
        if made_with != (scaler is not None, accumulates, bool(weighted)):
            raise ValueError(
                "The state was made with another loss_scale, accumulate or weighted. "
                + _START_AGAIN
            )

    def update(
        grads: PyTree,
        state: MixedPrecisionState,
        params: PyTree = None,
        *,
        skip_step: Number | None = None,
        close_window: Number | None = None,
        **extra: Any,
    ) -> tuple[PyTree, MixedPrecisionState]:
        check_state(state)
        leaves = masters.checked(grads, state.master_state, params)
        wiring.check_around(state)
        found_overflow = extra.get("found_overflow")
        if (overflowed := enclosing.scaler_overflowed(state)) is not None:
            if not skip_nonfinite:
                raise ValueError(_NEEDS_THE_SKIP)
            found_overflow = overflowed | overflow.raised(found_overflow)
        state = validation.in_its_dtypes(state, init, params)
        window = state.window_state
        if window is not None and not accumulation.has_dtype(window, mean_dtype):
            raise ValueError(f"The state was made with another accumulator_dtype. {_START_AGAIN}")
        weight = _taken_weight(extra, weighted, length)
        scalers = of_kind(state.scale_state, *SCALERS)
        scale = scalers[0].loss_scale if scalers else jnp.float32(1)
        if not skip_nonfinite:
            leaves, zeroed = overflow.zero_nonfinite(leaves, axis_name)
        by_rows = () if accumulates else _read_by_rows(state.master_state)
        verdict = overflow.inspect(leaves, 1 / scale, found_overflow, axis_name, weight, by_rows)
        if not skip_nonfinite:
            raised = overflow.raised(found_overflow, axis_name)
            verdict = verdict._replace(overflow=raised, nonfinite_leaves=zeroed)
        call = overflow.judge(verdict, skip_step, weight, axis_name)

        run = call.counts
        if window is not None:
            unscaled = unscale(leaves, scale)
            if weight is not None and axis_name is not None:
                unscaled, weight = accumulation.shared(unscaled, weight, axis_name)
            seed = salt(masters.seed, *_counts(state.master_state))
            window = accumulation.add(window, unscaled, call.counts, weight, seed)
            # `inner` gets the closing call's arguments, so a bad call that has any can't close.
            may_step = call.counts | (extra.keys() <= {"found_overflow"})
            early = overflow.raised(close_window, axis_name)
            window = accumulation.close_if_due(window, length, early, may_step)
            run = accumulation.has_stepped(window)

        def gradients(run: jax.Array | None) -> Gradients:
            if window is not None:
                return Gradients(upcast_leaves(window.mean_gradient))
            # A step that is computed and then dropped gets zeros, so its derivative is no NaN. In
            # slices, that would make a norm inside wait for this one, and cost a pass.
            wanted = None if in_slices.value else run
            norm = Norm(select(wanted, verdict.norm.root, 0), verdict.norm.unit)
            rows = {path: select(wanted, x, 0) for path, x in verdict.row_norms.items()}
            return Gradients(unscale(leaves, scale, wanted), norm, rows)

        updates, master_state = masters.update(
            gradients, extra, state.master_state, params, run, seldom=accumulates
        )
        scale_state = state.scale_state
        if scaler is not None:  # given no gradients, it only moves the scale
            _, moved = scaler.update((), scale_state, (), found_overflow=verdict.overflow)
            scale_state = select(call.moves_scale, moved, scale_state)
        old_record = overflow.Record(
            state.skipped_total, state.skipped_in_a_row, state.skipped_leaves
        )
        record = overflow.record(old_record, verdict, call)
        if not skip_nonfinite:
            record = record._replace(nonfinite_leaves=verdict.nonfinite_leaves)
        norm = overflow.reported_norm(verdict, axis_name)
        return updates, state_class(master_state, scale_state, window, norm, *record)

    return optax.GradientTransformationExtraArgs(init, update)
