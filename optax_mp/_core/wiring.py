"""Mistakes in the order of a chain, as its state shows them. Each is an error."""

import collections
from collections.abc import Iterator
from typing import Any

import jax
import optax

from optax_mp._core import enclosing, search
from optax_mp._core.dtypes import is_inexact, is_low_precision
from optax_mp._core.state_arrays import MASTERS, SCALERS, Kind, Role, in_role, kind_of, of_kind
from optax_mp._core.trees import PyTree

_INJECTED = optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState
# These change the updates of the optimizer inside them.
_REWRITING = optax.contrib.ScheduleFreeState, optax.contrib.MechanicState, optax.contrib.SAMState


def without_injection(state: Any) -> Any:
    """The state inside that of `optax.inject_hyperparams`."""
    return without_injection(state.inner_state) if isinstance(state, _INJECTED) else state


def _substates(node: Any) -> list[Any] | None:
    """The parts of the state of `optax.chain`, a plain tuple, or of `named_chain`, a dictionary."""
    if type(node) is tuple:
        return list(node)
    return list(node.values()) if isinstance(node, collections.OrderedDict) else None


def _links(node: Any) -> list[Any]:
    """The transformations of a chain in their order, with the chains inside it spelled out."""
    substates = _substates(node)
    if substates is None:
        inside = without_injection(node)
        is_scheduled = getattr(node, "hyperparams_states", None)
        return [node] if inside is node or is_scheduled else _links(inside)
    return [link for substate in substates for link in _links(substate)]


def _chains(state: PyTree) -> Iterator[list[Any]]:
    yield _links(state)
    for _, record in search.walk(state):
        if isinstance(record, optax.PartitionState) or kind_of(record) is Kind.WRAPPER:
            continue  # their parts are records of their own
        inner_states = (x for name, x in record._asdict().items() if name.endswith("state"))
        yield from map(_links, inner_states)


def _is_masked(link: Any) -> bool:
    return isinstance(link, (optax.MaskedState, optax.PartitionState))


def _looks_frozen(link: Any) -> bool:
    return isinstance(link, optax.MaskedState) and search.is_frozen(link)


def _remembers(link: Any) -> bool:
    """Whether an overflow would leave a trace in its state. Our clippers skip it themselves."""
    if kind_of(link) is Kind.CLIPPER or isinstance(link, optax.ZeroNansState):
        return False
    if isinstance(link, optax.MaskedState):
        return any(map(_remembers, _links(link.inner_state)))
    if isinstance(link, optax.PartitionState):
        return any(map(_remembers, link.inner_states.values()))
    return bool(jax.tree.leaves(link))


def _faults_of_order(links: list[Any]) -> Iterator[str]:
    for index, link in enumerate(links):
        earlier, later = links[:index], links[index + 1 :]
        # Beside a masked one, another masked one may be for other leaves; a plain one can't.
        before, after = (
            [x for x in side if not (_is_masked(link) and _is_masked(x))]
            for side in (earlier, later)
        )
        if after and of_kind(link, *MASTERS):
            yield (
                "A transformation follows mixed_precision or fp32_master in the chain, and changes "
                "updates that the masters have already taken. Move it inside the wrapper."
            )
        if kind_of(without_injection(link)) is Kind.AVERAGE and not all(
            kind_of(without_injection(x)) is Kind.AVERAGE for x in later
        ):
            yield (
                "A transformation follows track_ema in the chain, so the average is not of the "
                "weights that the step leads to. Put track_ema last inside the wrapper."
            )
        clips_first = of_kind(earlier, Kind.CLIPPER)
        if of_kind(link, *SCALERS) and (clips_first or not all(map(_looks_frozen, before))):
            yield (
                "A clipper or another transformation comes before the loss scaler, so it gets "
                "gradients that are still scaled. Move it after the scaler, or inside "
                "mixed_precision."
            )
        if enclosing.bare_scalers(link):
            yield from _faults_of_skip(later)


def _faults_of_skip(after_scaler: list[Any]) -> Iterator[str]:
    wrappers = [index for index, x in enumerate(after_scaler) if of_kind(x, *MASTERS)]
    for link in filter(_remembers, after_scaler[: wrappers[0]] if wrappers else ()):
        yield (
            f"The {type(link).__name__} between dynamic_loss_scale and the master wrapper would "
            "move on in a step that overflows. Move that transformation inside the wrapper, which "
            "leaves its state as it was."
        )


def _left_scaled(groups: dict[Any, optax.MaskedState]) -> Iterator[str]:
    unscaled = [name for name, group in groups.items() if of_kind(group, *SCALERS)]
    for name, group in groups.items():
        if unscaled and name not in unscaled and not search.is_frozen(group):
            yield (
                f"The loss scaler is for the group {unscaled[0]!r} alone, so the group {name!r} "
                "gets gradients that are still scaled. Put all trained groups inside the one "
                "mixed_precision that has the scaler."
            )


def _faults_of_groups(state: PyTree, chains: list[list[Any]]) -> Iterator[str]:
    groupings = [partition.inner_states for partition in search.find(state, optax.PartitionState)]
    for links in chains:
        masked = [(i, x) for i, x in enumerate(links) if isinstance(x, optax.MaskedState)]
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


def _faults_of_nesting(state: PyTree) -> Iterator[str]:
    for record in search.find(state, optax.MultiStepsState):
        if of_kind(record, *MASTERS, *SCALERS):
            yield (
                "optax.MultiSteps lies around the master wrapper or the loss scaler. It would keep "
                "one inf for ever, and every later step would be skipped. Remove it, or the "
                "trainer's option that adds it, and pass accumulate= to mixed_precision."
            )
    for record in search.find(state, _REWRITING):
        if of_kind(record, *MASTERS):
            yield (
                f"The optimizer with the {type(record).__name__} lies around the master wrapper, "
                "and changes updates that the masters have already taken. Move it inside."
            )
    for record in search.find(state, _INJECTED):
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
    chains = list(_chains(state))
    for links in chains:
        yield from _faults_of_order(links)
    yield from _faults_of_groups(state, chains)


def check(state: PyTree) -> None:
    """Raises on the first fault of a whole optimizer's state."""
    for fault in _faults(state):
        raise ValueError(fault)


def check_around(own: PyTree) -> None:
    """`check`, from inside the `update` of the transformation whose state is `own`."""
    check(enclosing.whole_state(own))
