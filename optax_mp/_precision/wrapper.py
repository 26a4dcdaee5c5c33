"""The safe order in one piece: upcast, unscale, check, accumulate, step, round."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_mp._chains import protocol, routes
from optax_mp._chains.enclosing import Surroundings
from optax_mp._chains.protocol import Norms, Step
from optax_mp._core import chain_states, checks
from optax_mp._core.checks import Number
from optax_mp._core.platforms import in_slices
from optax_mp._core.sharding import varying_like
from optax_mp._core.state_arrays import SCALERS, Kind, Role, StateArray, declared, kind_of, of_kind
from optax_mp._core.trees import Leaves, PyTree, by_path
from optax_mp._core.updates import select, trainable, upcast_leaves
from optax_mp._formats.masters import FORMATS
from optax_mp._numerics.norms import Norm
from optax_mp._precision import accumulation, overflow, validation
from optax_mp._precision.loss_scales import unscale, without_frozen
from optax_mp._precision.master_step import Masters, MasterState, for_the_branches
from optax_mp._precision.overflow import Call, Verdict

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
        if kind_of(chain_states.without_injection(state)) in SCALERS:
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


def _is_step_count(path: str, x: Any) -> bool:
    return path.endswith("count") and getattr(x, "shape", None) == () and x.dtype == jnp.int32


def _scale(state: MixedPrecisionState) -> jax.Array:
    scalers = of_kind(state.scale_state, *SCALERS)
    return scalers[0].loss_scale if scalers else jnp.float32(1)


def _of_this_call(
    grads: Leaves, scale: jax.Array, verdict: Verdict, run: jax.Array | None
) -> tuple[Leaves, Norms]:
    # A step that is computed and then dropped gets zeros, so its derivative is no NaN. In slices,
    # that would make a norm inside wait for this one, and cost a pass.
    wanted = None if in_slices.value else run
    norm = Norm(select(wanted, verdict.norm.root, 0), verdict.norm.scale)
    rows = {path: select(wanted, x, 0) for path, x in verdict.row_norms.items()}
    return unscale(grads, scale, wanted), Norms(norm, rows)


def _of_the_window(window: accumulation.Window, run: jax.Array | None) -> tuple[Leaves, Norms]:
    return upcast_leaves(window.mean_gradient), Norms()


@dataclasses.dataclass(frozen=True, eq=False)
class _Wrapper:
    """The checked arguments of `mixed_precision`, and its `update`."""

    masters: Masters
    scaler: optax.GradientTransformationExtraArgs | None
    length: int  # of a window
    weighted: bool
    mean_dtype: np.dtype
    axis_name: Hashable | None
    skip_nonfinite: bool

    @property
    def accumulates(self) -> bool:
        return self.length > 1 or self.weighted

    def init(self, params: PyTree) -> MixedPrecisionState:
        master_state, leaves = self.masters.init(params), trainable(params)
        _refuse_inner_scalers(master_state.inner_state, self.scaler is not None)
        state = (MixedPrecisionState if self.skip_nonfinite else ZeroingState)(
            master_state,
            None if self.scaler is None else self.scaler.init(()),
            accumulation.empty(params, self.weighted, self.mean_dtype)
            if self.accumulates
            else None,
            jnp.zeros((), jnp.float32),
            *overflow.empty_record(leaves),
        )
        return varying_like(state, leaves) if self.axis_name is None else state

    def unread(self, state: MixedPrecisionState, params: PyTree, extra: dict[str, Any]) -> set[str]:
        own = {"skip_step", "close_window", *(["weight"] if self.weighted else [])}
        passed_on = {name: x for name, x in extra.items() if name not in own}
        return self.masters.frozen(state.master_state, params, passed_on)

    def __call__(
        self,
        grads: PyTree,
        state: MixedPrecisionState,
        params: PyTree = None,
        *,
        skip_step: Number | None = None,
        close_window: Number | None = None,
        **extra: Any,
    ) -> tuple[PyTree, MixedPrecisionState]:
        self._check_made_alike(state)
        leaves = self.masters.checked(grads, state.master_state, params)
        weight = _taken_weight(extra, self.weighted, self.length)
        routes.checked(around := Surroundings(state))
        found_overflow = self._overflow_elsewhere(around, extra.get("found_overflow"))
        state = self._in_its_dtypes(state, params)
        frozen = self.masters.frozen(state.master_state, params, extra)
        validation.warn_of_frozen_masters(frozen, state.master_state.masters)

        # Upcast, unscale and check. The first two happen where a gradient is read, as XLA fuses
        # them into the reader.
        leaves, verdict = self._inspect(
            without_frozen(leaves, frozen), state, found_overflow, weight
        )
        call = overflow.judge(verdict, skip_step, weight, self.axis_name)
        gradients, run = (
            functools.partial(_of_this_call, leaves, _scale(state), verdict),
            call.counts,
        )

        # Accumulate.
        window = state.window_state
        if window is not None:
            # `inner` gets the closing call's arguments, so a bad call that has any can't close.
            may_step = call.counts | (extra.keys() <= {"found_overflow"})
            early = overflow.raised(close_window, self.axis_name)
            window = self._accumulate(state, leaves, call, weight)
            window = accumulation.close_if_due(window, self.length, early, may_step)
            gradients, run = (
                functools.partial(_of_the_window, window),
                accumulation.has_stepped(window),
            )

        # Clip and step on the masters, as `inner` says, and round them to storage.
        updates, master_state = self.masters.update(
            gradients, extra, state.master_state, params, run, seldom=self.accumulates
        )
        state = state._replace(master_state=master_state, window_state=window)
        return for_the_branches(updates, params, around), self._recorded(state, verdict, call)

    def _check_made_alike(self, state: MixedPrecisionState) -> None:
        checks.state_type("mixed_precision", state, MixedPrecisionState)
        made_with = (
            state.scale_state is not None,
            state.window_state is not None,
            isinstance(state.window_state, accumulation.WeightedWindowState),
        )
        if made_with != (self.scaler is not None, self.accumulates, self.weighted):
            raise ValueError(
                "The state was made with another loss_scale, accumulate or weighted. "
                + _START_AGAIN
            )

    def _in_its_dtypes(self, state: MixedPrecisionState, params: PyTree) -> MixedPrecisionState:
        state = validation.in_its_dtypes(state, self.init, params)
        window = state.window_state
        if window is not None and not accumulation.has_dtype(window, self.mean_dtype):
            raise ValueError(f"The state was made with another accumulator_dtype. {_START_AGAIN}")
        return state

    def _overflow_elsewhere(self, around: Surroundings, found: Number | None) -> Any:
        """Whether the caller reports an overflow, or a scaler earlier in the chain does."""
        if (overflowed := around.required_overflow()) is None:
            return found
        if not self.skip_nonfinite:
            raise ValueError(_NEEDS_THE_SKIP)
        return overflowed | overflow.raised(found)

    def _inspect(
        self, grads: Leaves, state: MixedPrecisionState, found: Any, weight: jax.Array | None
    ) -> tuple[Leaves, Verdict]:
        by_rows = () if self.accumulates else _read_by_rows(state.master_state)
        arguments = 1 / _scale(state), found, self.axis_name, weight, by_rows
        if self.skip_nonfinite:
            return grads, overflow.inspect(grads, *arguments)
        grads, zeroed = overflow.zero_nonfinite(grads, self.axis_name)
        raised = overflow.raised(found, self.axis_name)
        verdict = overflow.inspect(grads, *arguments)
        return grads, verdict._replace(overflow=raised, nonfinite_leaves=zeroed)

    def _accumulate(
        self, state: MixedPrecisionState, grads: Leaves, call: Call, weight: jax.Array | None
    ) -> accumulation.Window:
        assert state.window_state is not None
        grads = unscale(grads, _scale(state))
        if weight is not None and self.axis_name is not None:
            grads, weight = accumulation.shared(grads, weight, self.axis_name)
        steps = [x for path, x in by_path(state.master_state).items() if _is_step_count(path, x)]
        return accumulation.add(
            state.window_state, grads, call.counts, weight, self.masters.seed, steps
        )

    def _recorded(
        self, state: MixedPrecisionState, verdict: Verdict, call: Call
    ) -> MixedPrecisionState:
        """The state with the scale for the next call, and with the statistics of this one."""
        scale_state = state.scale_state
        if self.scaler is not None:  # given no gradients, it only moves the scale
            step = Step((), scale_state, (), {"found_overflow": verdict.overflow}, call.moves_scale)
            scale_state = protocol.run(self.scaler.update, step).state
        old = overflow.Record(state.skipped_total, state.skipped_in_a_row, state.skipped_leaves)
        total, in_a_row, at_fault = overflow.record(old, verdict, call)
        return (MixedPrecisionState if self.skip_nonfinite else ZeroingState)(
            state.master_state,
            scale_state,
            state.window_state,
            overflow.reported_norm(verdict, self.axis_name),
            total,
            in_a_row,
            at_fault if self.skip_nonfinite else verdict.nonfinite_leaves,
        )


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
    is_dynamic = scaler and of_kind(jax.eval_shape(scaler.init, ()), Kind.DYNAMIC_SCALER)
    if is_dynamic and not skip_nonfinite:
        raise ValueError(_NEEDS_THE_SKIP)
    wrapper = _Wrapper(
        masters,
        scaler,
        checks.count("accumulate", checks.static("accumulate", accumulate, 1)),
        bool(weighted),
        accumulation.checked_dtype(accumulator_dtype),
        axis_name,
        skip_nonfinite,
    )
    return optax.GradientTransformationExtraArgs(wrapper.init, wrapper)
