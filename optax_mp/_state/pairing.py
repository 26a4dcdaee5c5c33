"""Which substate of an old optimizer state each substate of a new one continues.

A substate is the state of one transformation in the chain.
"""

import collections
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import optax

from optax_mp._core import search
from optax_mp._core.state_arrays import InAFamily, declared, owner_by_path
from optax_mp._core.trees import Leaves, PyTree, by_path
from optax_mp._core.warn import warn
from optax_mp._state.optax_states import adapter


class Substate(NamedTuple):
    state: Any
    group: tuple  # its `optax.partition` labels
    neighbours: tuple  # the families of the substates in its own chain
    leaves: frozenset[str]  # the parameters that its group is known to train

    @property
    def family(self) -> Any:
        return family(self.state)


def family(state: Any) -> Any:
    """What substates that can continue each other have in common."""
    adapted = adapter(state)
    return adapted.family() if isinstance(adapted, InAFamily) else type(state)


def _trained(group_state: PyTree, weights: Leaves) -> frozenset[str]:
    owners = [owner_by_path(path, weights) for path in by_path(group_state)]
    return frozenset(filter(None, owners + [held.owner for held in declared(group_state)]))


def substates_of(
    state: PyTree, weights: Leaves, is_substate: Callable[[Any], bool]
) -> list[Substate]:
    """The substates of `state`, in the order in which `search.map_records` meets them."""

    def is_stop(node: Any) -> bool:
        return is_substate(node) or type(node) is tuple

    def visit(
        tree: PyTree, group: tuple, neighbours: tuple, leaves: frozenset
    ) -> Iterator[Substate]:
        for node in jax.tree.leaves(tree, is_leaf=is_stop):
            if is_substate(node):
                yield Substate(node, group, neighbours, leaves)
            if isinstance(node, optax.PartitionState):
                for label, inner in sorted(node.inner_states.items()):
                    yield from visit(inner, (*group, label), (), _trained(inner, weights))
            elif is_stop(node):
                around = neighbours if is_substate(node) else tuple(map(family, node))
                yield from visit(list(node), group, around, leaves)

    return list(visit(state, (), (), frozenset(weights)))


def _old_group(substate: Substate, kin: list[Substate]) -> list[Substate]:
    """Of the old substates of the same family, those in the group that this one's continues."""
    if same := [old for old in kin if old.group == substate.group]:
        return same
    nearest = max(kin, key=lambda old: len(old.leaves & substate.leaves))
    if nearest.leaves & substate.leaves or not substate.group or substate.family == "loss scale":
        return [old for old in kin if old.group == nearest.group]
    if not substate.leaves and "count" in substate.state._fields:
        warn(
            f"The state doesn't show which leaves the new group {substate.group[-1]!r} trains, so "
            "its schedule starts at zero. To go on instead, give it the label of an old group, or "
            "set its count with optax.tree.set."
        )
    return []


def counterparts(
    old_substates: list[Substate], new_substates: list[Substate]
) -> list[Substate | None]:
    """For each new substate the old one that it continues, or None if it is new."""
    alike = collections.defaultdict(list)
    for index, substate in enumerate(new_substates):
        alike[substate.group, substate.family].append(index)
    found: list[Substate | None] = [None] * len(new_substates)
    for (_, kind), indices in alike.items():
        kin = [old for old in old_substates if old.family == kind]
        free = _old_group(new_substates[indices[0]], kin) if kin else []
        if len(free) != len(
            indices
        ):  # a substate was added or removed: an unchanged chain goes first
            for index in indices:
                neighbours = new_substates[index].neighbours
                same = (i for i, old in enumerate(free) if old.neighbours == neighbours)
                if (place := next(same, None)) is not None:
                    found[index] = free.pop(place)
        for index, old in zip([i for i in indices if found[i] is None], free):
            found[index] = old
    return found


def sources(counterpart: Substate | None, old_substates: list[Substate]) -> list[Any]:
    """The old states that may have its leaves, as a leaf may change groups. Best last."""
    if counterpart is None:
        return []
    kin = [old for old in old_substates if old.family == counterpart.family]
    return [*(old.state for old in kin if old.group != counterpart.group), counterpart.state]


def substate_test(states: PyTree, params: PyTree) -> Callable[[Any], bool]:
    """Tells a substate from a NamedTuple that holds parameters, or a part of what one holds."""
    parts = [held.arrays for held in declared(states)]
    others = {type(record) for _, record in search.walk([params, parts])}
    return lambda node: search.is_record(node) and type(node) not in others
