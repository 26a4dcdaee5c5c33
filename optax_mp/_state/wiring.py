"""Mistakes in a chain's order. No transformation sees its neighbours, but the state shows them."""

import collections
from collections.abc import Iterator
from typing import Any

import jax
import optax

from optax_mp._clipping.limits import ClipState
from optax_mp._core import search
from optax_mp._core.fields import unboxed
from optax_mp._core.state_arrays import Role, in_role
from optax_mp._core.trees import PyTree
from optax_mp._core.warn import warn
from optax_mp._optimizers.average import EmaState
from optax_mp._precision.loss_scales import SCALERS
from optax_mp._precision.master_step import MasterState
from optax_mp._precision.wrapper import MixedPrecisionState

_WRAPPERS = (MasterState, MixedPrecisionState)


def loss_scale(state: PyTree) -> jax.Array | None:
    scalers = search.find(state, SCALERS)
    if len(scalers) > 1:
        raise ValueError(
            f"The optimizer has {len(scalers)} loss scalers, but a loss has one scale. Keep one: "
            "as loss_scale= of a mixed_precision around the rest, or first in the chain. For two "
            "losses, such as a generator's and a discriminator's, make two optimizers, and scale "
            "each loss with its own state."
        )
    return unboxed(scalers[0].loss_scale) if scalers else None


def masters(state: PyTree) -> dict[str, jax.Array]:
    """What the wrappers in `state` keep beside the weights, by path."""
    kept = in_role(Role.MASTER, state)
    for path, times in collections.Counter(path for path, _ in kept).items():
        if times > 1:
            raise ValueError(
                f"The leaf {path!r} has {times} masters, so each wrapper would undo the other's "
                "steps. Use one wrapper, last in the chain, around the whole optimizer."
            )
    return dict(kept)


def inner_state(state: Any) -> PyTree:
    """The state of the optimizer inside `mixed_precision` or `fp32_master`.

    Args:
        state: An optimizer state, a Flax `TrainState` or an `nnx.Optimizer`.

    Returns:
        What the inner optimizer's own `init` and `update` return, for optax's functions that read a
        state.

    Examples:
        >>> print(omp.inner_state(omp.mixed_precision(optax.scale_by_adam()).init(1.0)).count)
        0
    """
    wrappers = search.find(search.optimizer_state(state), MasterState)
    if len(wrappers) != 1:
        raise ValueError(
            f"inner_state needs one mixed_precision or fp32_master, but the state has "
            f"{len(wrappers)}. With none, use the state as it is. With several, pass the state of "
            "one group, such as state.inner_states[label]."
        )
    # An nnx.Optimizer boxes each array, and optax's own readers need them bare.
    return jax.tree.map(unboxed, wrappers[0].inner_state, is_leaf=_is_nnx_box)


def _is_nnx_box(node: Any) -> bool:
    return type(node).__name__ in ("OptArray", "OptVariable")


def _substates(node: Any) -> list[Any] | None:
    """The parts of the state of `optax.chain`, a plain tuple, or of `named_chain`, a dictionary."""
    if type(node) is tuple:
        return list(node)
    return list(node.values()) if isinstance(node, collections.OrderedDict) else None


def _chains(node: Any) -> Iterator[list[Any]]:
    if (substates := _substates(node)) is not None:
        yield substates
    if isinstance(node, (tuple, dict)):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _chains(child)


def _ends_in(substate: Any, kinds: Any) -> bool:
    if substates := _substates(substate):
        return _ends_in(substates[-1], kinds)
    if hasattr(substate, "hyperparams"):
        return _ends_in(substate.inner_state, kinds)
    return isinstance(substate, kinds)


def _is_masked(substate: Any) -> bool:
    return isinstance(substate, (optax.MaskedState, optax.PartitionState))


def _faults_of_order(substates: list[Any]) -> Iterator[str]:
    for index, substate in enumerate(substates[:-1]):
        later = substates[index + 1 :]
        # Under a mask, a later masked one may be for other leaves; a later plain one can't.
        masked_wrapper = _is_masked(substate) and search.find(substate, MasterState)
        if _ends_in(substate, _WRAPPERS) or (masked_wrapper and not all(map(_is_masked, later))):
            yield (
                "A transformation follows mixed_precision or fp32_master in the chain, and changes "
                "updates that the masters have already taken. Move it inside the wrapper."
            )
        if _ends_in(substate, EmaState) and not all(_ends_in(x, EmaState) for x in later):
            yield (
                "A transformation follows track_ema in the chain, so the average is not of the "
                "weights that the step leads to. Put track_ema last inside the wrapper."
            )
        if search.find(substate, ClipState) and search.find(later, SCALERS):
            yield (
                "A clipper comes before the loss scaler, so it clips gradients that are still "
                "scaled. Move it after the scaler, or inside mixed_precision."
            )


def _left_scaled(groups: dict[Any, optax.MaskedState]) -> Iterator[str]:
    unscaled = [name for name, group in groups.items() if search.find(group, SCALERS)]
    for name, group in groups.items():
        if unscaled and name not in unscaled and not search.is_frozen(group):
            yield (
                f"The loss scaler is for the group {unscaled[0]!r} alone, so the group {name!r} "
                "gets gradients that are still scaled. Put all trained groups inside the one "
                "mixed_precision that has the scaler."
            )


def _faults(state: PyTree) -> Iterator[str]:
    groupings = [partition.inner_states for partition in search.find(state, optax.PartitionState)]
    for substates in _chains(state):
        yield from _faults_of_order(substates)
        masked = {
            f"optax.masked number {i}": x
            for i, x in enumerate(substates)
            if isinstance(x, optax.MaskedState)
        }
        groupings += [masked] if len(masked) > 1 else []
    for groups in groupings:
        yield from _left_scaled(groups)
    grouped = {id(group) for groups in groupings for group in groups.values()}
    for substate in search.find(state, optax.MaskedState):
        if id(substate) not in grouped and search.find(substate, SCALERS):
            yield (
                "The loss scaler lies under optax.masked, which passes the other gradients on as "
                "updates, still scaled. Put optax.freeze in front, or use optax.partition."
            )


def check_wiring(state: PyTree) -> jax.Array | None:
    """The loss scale, if any. Raises on what is never right, and warns of what rarely is."""
    scale = loss_scale(state)
    masters(state)
    for fault in _faults(state):
        warn(fault)
    return scale
