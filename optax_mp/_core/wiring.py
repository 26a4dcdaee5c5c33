"""Mistakes in the order of a chain, as its state shows them. `_chains.routes` finds the others."""

import collections
from collections.abc import Iterator
from typing import Any

import jax
import optax

from optax_mp._core import chain_states, search
from optax_mp._core.chain_states import INJECTED, is_stateless_group, without_injection
from optax_mp._core.dtypes import is_inexact, is_low_precision
from optax_mp._core.state_arrays import MASTERS, SCALERS, Kind, Role, in_role, kind_of, of_kind
from optax_mp._core.trees import PyTree

SCALER_FIRST = "Move that transformation after the scaler, or inside mixed_precision."
MASTERS_LAST = "Move that transformation inside the wrapper."

# Of optax's combinators, only these may lie around a master wrapper or a scaler: by the class of
# their state, and by their own name, as some have no state.
_HARMLESS_STATES = (
    *(optax.MaskedState, optax.PartitionState, *INJECTED, optax.ConditionallyMaskState),
    *(optax.ApplyIfFiniteState, optax.LookaheadState),
)
_HARMLESS = {
    *("chain", "named_chain", "masked", "partition", "inject_hyperparams", "conditionally_mask"),
    *("apply_if_finite", "lookahead", "with_extra_args_support"),
}


def _is_masked(member: Any) -> bool:
    return isinstance(member, (optax.MaskedState, optax.PartitionState))


def _faults_of_order(chain: list[Any]) -> Iterator[str]:
    for index, member in enumerate(chain):
        earlier, later = chain[:index], chain[index + 1 :]
        # Beside a masked one, another masked one may be for other leaves; a plain one can't.
        before, after = (
            [x for x in side if not (_is_masked(member) and _is_masked(x))]
            for side in (earlier, later)
        )
        if after and of_kind(member, *MASTERS):
            yield (
                "A transformation follows mixed_precision or fp32_master in the chain, and changes "
                f"updates that the masters have already taken. {MASTERS_LAST}"
            )
        if kind_of(without_injection(member)) is Kind.AVERAGE and not all(
            kind_of(without_injection(x)) is Kind.AVERAGE for x in later
        ):
            yield (
                "A transformation follows track_ema in the chain, so the average is not of the "
                "weights that the step leads to. Put track_ema last inside the wrapper."
            )
        clips_first = of_kind(earlier, Kind.CLIPPER)
        if of_kind(member, *SCALERS) and (clips_first or not all(map(is_stateless_group, before))):
            yield (
                "A clipper or another transformation comes before the loss scaler, so it gets "
                f"gradients that are still scaled. {SCALER_FIRST}"
            )


def _faults_of_skip(state: PyTree) -> Iterator[str]:
    for member in chain_states.moving_on(
        chain_states.after_the_scaler(chain_states.of_chain(state)) or []
    ):
        yield (
            f"The {type(member).__name__} between dynamic_loss_scale and the optimizer that skips "
            "would move on in a step that overflows. Move that transformation inside the wrapper, "
            "mixed_precision or fp32_master, which leaves its state as it was."
        )


def _left_scaled(groups: dict[Any, optax.MaskedState]) -> Iterator[str]:
    unscaled = [name for name, group in groups.items() if of_kind(group, *SCALERS)]
    for name, group in groups.items():
        if unscaled and name not in unscaled and not is_stateless_group(group):
            yield (
                f"The loss scaler is for the group {unscaled[0]!r} alone, so the group {name!r} "
                "gets gradients that are still scaled. Put all trained groups inside the one "
                "mixed_precision that has the scaler."
            )


def _faults_of_groups(state: PyTree, chains: list[list[Any]]) -> Iterator[str]:
    groupings = [partition.inner_states for partition in search.find(state, optax.PartitionState)]
    for chain in chains:
        masked = [(i, x) for i, x in enumerate(chain) if isinstance(x, optax.MaskedState)]
        if len(masked) > 1:
            groupings.append({f"optax.masked number {i}": x for i, x in masked})
    for groups in groupings:
        yield from _left_scaled(groups)
    grouped = {id(group) for groups in groupings for group in groups.values()}
    for group in search.find(state, optax.MaskedState):
        if id(group) not in grouped and of_kind(group, *SCALERS):
            yield (
                "The loss scaler lies under optax.masked, which passes the other gradients on as "
                "updates, still scaled. Put optax.freeze in front, or use optax.partition."
            )


def _unknown_around(name: str) -> str:
    return (
        f"optax's {name} lies around the master wrapper or the loss scaler, where it could change "
        "scaled gradients, or updates that the masters have already taken. Move it inside "
        "mixed_precision."
    )


def _faults_of_nesting(state: PyTree) -> Iterator[str]:
    for _, record in search.walk(state):
        is_of_optax = type(record).__module__.startswith("optax.")
        if not is_of_optax or not of_kind(record, *MASTERS, *SCALERS):
            continue
        if isinstance(record, optax.MultiStepsState):
            yield (
                "optax.MultiSteps lies around the master wrapper or the loss scaler. It would keep "
                "one inf for ever, and every later step would be skipped. Remove it, or the "
                "trainer's option that adds it, and pass accumulate= to mixed_precision."
            )
        elif not isinstance(record, _HARMLESS_STATES):
            yield _unknown_around(f"transformation with the {type(record).__name__}")
        elif isinstance(record, optax.ApplyIfFiniteState) and of_kind(record, Kind.DYNAMIC_SCALER):
            yield (
                "optax.apply_if_finite lies around dynamic_loss_scale, which then sees no overflow "
                "and never backs off. Remove it: mixed_precision skips such a step itself."
            )
    for record in search.find(state, INJECTED):
        rounded = [x for x in jax.tree.leaves(record.hyperparams) if is_inexact(x)]
        if any(map(is_low_precision, rounded)) and of_kind(record, *MASTERS, *SCALERS):
            yield (
                "optax.inject_hyperparams has rounded the hyperparameters to the weights' 16 bits, "
                "where 0.999 is 1. Pass it hyperparam_dtype=jnp.float32, or put it inside "
                "mixed_precision."
            )


def _faults_of_number(state: PyTree) -> Iterator[str]:
    if len(scalers := of_kind(state, *SCALERS)) > 1:
        yield (
            f"The optimizer has {len(scalers)} loss scalers, but a loss has one scale. Keep one: "
            "as loss_scale= of a mixed_precision around the rest, or first in the chain. For two "
            "losses, such as a generator's and a discriminator's, make two optimizers, and scale "
            "each loss with its own state."
        )
    if len(of_kind(state, Kind.MASTERS)) > 1:
        owners = collections.Counter(path for path, _ in in_role(Role.MASTER, state))
        for path, times in owners.items():
            if times > 1:
                yield (
                    f"The leaf {path!r} has {times} masters, so each wrapper would undo the "
                    "other's steps. Use one wrapper, last in the chain, around the whole optimizer."
                )


def _faults(state: PyTree) -> Iterator[str]:
    yield from _faults_of_number(state)
    yield from _faults_of_nesting(state)
    chains = list(chain_states.all_chains(state))
    for chain in chains:
        yield from _faults_of_order(chain)
    yield from _faults_of_skip(state)
    yield from _faults_of_groups(state, chains)


def check(state: PyTree) -> None:
    """Raises on the first fault of a whole optimizer's state."""
    for fault in _faults(state):
        raise ValueError(fault)


def check_combinator(factory: str, state: PyTree) -> None:
    """Checks one of optax's combinators that is running.

    One that has no state of its own doesn't show in the whole state.
    """
    if factory not in _HARMLESS and of_kind(state, *MASTERS, *SCALERS):
        raise ValueError(_unknown_around(factory))
