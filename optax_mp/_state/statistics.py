"""What the last call did: the numbers to log, and whether it was skipped."""

import functools
import numbers
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_mp._clipping.limits import ClipState
from optax_mp._core import chain_states, search
from optax_mp._core.chain_states import bare_scalers
from optax_mp._core.dtypes import is_traced
from optax_mp._core.fields import unboxed
from optax_mp._core.sharding import on_device
from optax_mp._core.trees import PyTree, by_path
from optax_mp._core.updates import select
from optax_mp._formats.adam_store import AdamState
from optax_mp._numerics.norms import global_norm
from optax_mp._optimizers.lion import LionState
from optax_mp._optimizers.muon.transformations import MuonState
from optax_mp._precision.accumulation import WeightedWindowState, Window, has_stepped
from optax_mp._precision.loss_scales import DynamicScaleState, was_unheard
from optax_mp._precision.master_step import MasterState
from optax_mp._precision.wrapper import MixedPrecisionState, ZeroingState
from optax_mp._state.reading import checked_state, loss_scale

# The fields that count an optimizer's steps. Others named `count` start again, or count windows.
_COUNTS = (
    (MasterState, "rounding_count"),
    (AdamState, "count"),
    (LionState, "lion_count"),
    (MuonState, "muon_count"),
    (optax.ScaleByAdamState, "count"),
    (optax.ScaleByLionState, "count"),
    (optax.ScaleByScheduleState, "count"),
    (optax.FactoredState, "count"),
)


class Skips(NamedTuple):
    total: jax.Array
    in_a_row: jax.Array
    last: jax.Array


def _any(flags: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.or_, flags)


def _skips_of(substate: MixedPrecisionState | DynamicScaleState) -> Skips:
    if isinstance(substate, DynamicScaleState):
        in_a_row = unboxed(substate.overflows_in_a_row)
        return Skips(unboxed(substate.overflows_total), in_a_row, in_a_row > 0)
    in_a_row = unboxed(substate.skipped_in_a_row)
    last = in_a_row > 0
    if isinstance(substate.window_state, WeightedWindowState):
        last &= unboxed(substate.window_state.last_weight) != 0
    return Skips(unboxed(substate.skipped_total), in_a_row, last)


def _skips_of_guard(guard: optax.ApplyIfFiniteState) -> Skips:
    in_a_row = unboxed(guard.notfinite_count)
    return Skips(unboxed(guard.total_notfinite), in_a_row, in_a_row > 0)


def _greatest(each: list[Skips]) -> Skips:
    return Skips(*(functools.reduce(jnp.maximum, column) for column in zip(*each)))


def _skips_of_wrappers(state: PyTree) -> list[Skips]:
    guards = search.find(state, optax.ApplyIfFiniteState)
    of_guards = [_skips_of_guard(x) for x in guards if search.find(x, MixedPrecisionState)]
    return [*map(_skips_of, search.find(state, MixedPrecisionState)), *of_guards]


def skips(state: PyTree) -> Skips | None:
    """The greatest counts among the wrappers and the dynamic scaler, if there are any."""
    each = [*_skips_of_wrappers(state), *map(_skips_of, bare_scalers(state))]
    return _greatest(each) if each else None


def skipped_behind(scaler: DynamicScaleState, state: PyTree) -> Skips:
    """The steps that were really left out, where a bare scaler may have gone unheard."""
    overflows = _skips_of(scaler)
    each = [Skips(*map(jnp.zeros_like, overflows))]
    if chain_states.skips_exactly(state):
        each.append(Skips(*select(~was_unheard(scaler), overflows, each[0])))
        each += _skips_of_wrappers(state)
    # optax's optimizers step on zeros, unless `apply_if_finite` sees NaN.
    last = (chain_states.after_the_scaler(chain_states.of_chain(state)) or [None])[-1]
    if isinstance(last, optax.ApplyIfFiniteState):
        each.append(_skips_of_guard(last))
    return _greatest(each)


def _stepped(wrapper: MixedPrecisionState) -> jax.Array:
    if wrapper.window_state is None:
        return unboxed(wrapper.skipped_in_a_row) == 0
    return has_stepped(wrapper.window_state)


def _mean_norm(window: Window) -> jax.Array:
    means = [on_device(x) for x in by_path(window.mean_gradient).values()]
    norm = global_norm(means).value.astype(jnp.float32)
    return jnp.where(unboxed(window.window_finite) > 0, norm, 0)


def _steps(state: PyTree) -> jax.Array | None:
    """The optimizer's own count of its steps.

    A count outside the wrapper would include skipped steps and micro-batches.
    """
    found: list[jax.Array] = []
    for _, record in search.walk(search.find(state, MasterState) or state):
        names = (name for kind, name in _COUNTS if isinstance(record, kind))
        found += (unboxed(x) for name in names if (x := getattr(record, name)) is not None)
    return functools.reduce(jnp.maximum, [x.astype(jnp.int32) for x in found]) if found else None


def stats(state: Any) -> dict[str, jax.Array]:
    """The numbers to log about the last call of `update`. It works under `jit` too.

    Args:
        state: An optimizer state, a Flax `TrainState` or an `nnx.Optimizer`.

    Returns:
        A dictionary of scalars, with only the keys that apply. `loss_scale` is the scale for the
        next loss. `skipped`, `skipped_total` and `skipped_in_a_row` count overflows and
        `skip_step`s. For a scaler that is bare in its chain, `overflowed` and `overflowed_total`
        count its overflows, skipped or not: one of optax's optimizers steps on zeros. `stepped`
        tells whether the optimizer inside `mixed_precision` ran, and `steps` how often it has, if
        it keeps a count, as Adam, Lion, Muon, Adafactor and a schedule do.
        `grad_norm` is the unscaled global norm as `mixed_precision` measured it, or else the norm
        of the first clipper's input. With gradient accumulation, `window_grad_norm` is the norm of
        the mean so far. `clipped` tells whether a clipper changed the gradient, and `clipped_total`
        sums the clippers' counts. With `skip_nonfinite=False`, `zeroed` tells whether a gradient
        had an inf or a NaN, which `grad_norm` counts as zero.

    Examples:
        >>> tx, grads = omp.clip_by_global_norm(1.0), jnp.array([3.0, 4.0])
        >>> {k: v.item() for k, v in omp.stats(tx.update(grads, tx.init(grads))[1]).items()}
        {'grad_norm': 5.0, 'clipped': True, 'clipped_total': 1}
    """
    state = checked_state(state)
    wrappers = search.find(state, MixedPrecisionState)
    clippers = search.find(state, ClipState)
    found = {}
    if (scale := loss_scale(state)) is not None:
        found["loss_scale"] = scale
    if (counts := skips(state)) is not None:
        skipped = counts
        for scaler in bare_scalers(state):
            found["overflowed_total"], _, found["overflowed"] = _skips_of(scaler)
            skipped = skipped_behind(scaler, state)
        found["skipped"] = skipped.last
        found["skipped_total"] = skipped.total
        found["skipped_in_a_row"] = skipped.in_a_row
    if (steps := _steps(state)) is not None:
        found["steps"] = steps
    if wrappers:
        found["stepped"] = _any(map(_stepped, wrappers))
        found["grad_norm"] = functools.reduce(jnp.hypot, [unboxed(x.grad_norm) for x in wrappers])
    elif clippers:
        found["grad_norm"] = unboxed(clippers[0].input_norm)
    if zeroing := search.find(state, ZeroingState):
        found["zeroed"] = _any(unboxed(x.skipped_leaves).any() for x in zeroing)
    for scaler in bare_scalers(state) if "grad_norm" in found else ():
        overflowed = unboxed(scaler.overflows_in_a_row) > 0  # those after it got zeros
        found["grad_norm"] = jnp.where(overflowed, jnp.inf, found["grad_norm"])
    if windows := [x.window_state for x in wrappers if x.window_state is not None]:
        found["window_grad_norm"] = functools.reduce(jnp.hypot, map(_mean_norm, windows))
    if clippers:
        found["clipped"] = _clipped(clippers, wrappers, counts)
        found["clipped_total"] = jnp.asarray(sum(unboxed(x.clipped_total) for x in clippers))
    # Copies outlive a state that the next step donates.
    return {key: jnp.copy(value) for key, value in found.items()}


def _clipped(
    clippers: list[ClipState], wrappers: list[MixedPrecisionState], counts: Skips | None
) -> jax.Array:
    """Whether the last call clipped.

    A clipper inside a wrapper that didn't step still shows an earlier call, and is left out.
    """
    counted = {id(x): True if counts is None else ~counts.last for x in clippers}
    for wrapper in wrappers:
        counted |= {id(x): _stepped(wrapper) for x in search.find(wrapper, ClipState)}
    return _any(unboxed(x.clipped) & counted[id(x)] for x in clippers)


def keep_if_skipped(state: Any, new: PyTree, old: PyTree) -> PyTree:
    """`old` if the last call of `update` was skipped or had weight 0, and otherwise `new`.

    It is for what the forward pass updates and the optimizer doesn't own, such as batch statistics.

    Args:
        state: The optimizer state after the update, a Flax `TrainState` or an `nnx.Optimizer`.
        new: A tree as this batch left it.
        old: The same tree from before this batch. With NNX, a copy: variables change in place.

    Returns:
        `old` or `new`, leaf by leaf.

    Examples:
        >>> tx = omp.mixed_precision(optax.sgd(0.1))
        >>> _, state = tx.update(jnp.inf, tx.init(1.0), 1.0)
        >>> print(omp.keep_if_skipped(state, new=jnp.array(jnp.nan), old=jnp.array(2.0)))
        2.0
    """
    state = checked_state(state)
    if (counts := skips(state)) is None:
        return new
    if by_path(new).keys() != by_path(old).keys():
        raise ValueError(
            f"new and old must be the same tree, but new has {list(by_path(new))[:5]} and old "
            f"{list(by_path(old))[:5]}. Pass the same collection from before and after the batch."
        )
    weightless = [unboxed(x.last_weight) == 0 for x in search.find(state, WeightedWindowState)]
    keep = _any([counts.last, *weightless])

    def choose(new: Any, old: Any) -> Any:
        if hasattr(new, "dtype") or hasattr(old, "dtype"):
            return jnp.where(keep, old, new)
        if new == old:
            return new
        if not is_traced(keep) and keep.ndim == 0:
            return old if keep else new
        if isinstance(new, numbers.Number) and isinstance(old, numbers.Number):
            return jnp.where(keep, old, new)  # type: ignore[call-overload]
        raise TypeError(
            f"Under jit, keep_if_skipped can't choose between {new!r} and {old!r}, which are no "
            "numbers. Leave that leaf out, or call it outside jit."
        )

    return jax.tree.map(choose, new, old)
