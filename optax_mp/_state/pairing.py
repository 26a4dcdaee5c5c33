"""Which link of an old optimizer state each link of a new one continues."""

import collections
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import optax

from optax_mp._core import search
from optax_mp._core.holdings import declared, owner_by_path
from optax_mp._core.trees import Leaves, PyTree, by_path
from optax_mp._core.warn import warn
from optax_mp._state.optax_states import speaker


class Link(NamedTuple):
    state: Any
    group: tuple  # its `optax.partition` labels
    neighbours: tuple  # the families of the links in its own chain
    leaves: frozenset[str]  # the parameters that its group is known to train

    @property
    def family(self) -> Any:
        return family(self.state)


def family(state: Any) -> Any:
    """What links that can continue each other have in common."""
    says = getattr(speaker(state), "family", None)
    return says() if callable(says) else type(state)


def _trained(group_state: PyTree, weights: Leaves) -> frozenset[str]:
    owners = [owner_by_path(path, weights) for path in by_path(group_state)]
    return frozenset(filter(None, owners + [held.owner for held in declared(group_state)]))


def links_of(state: PyTree, weights: Leaves, is_link: Callable[[Any], bool]) -> list[Link]:
    """The links of `state`, in the order in which `search.map_records` meets them."""

    def is_stop(node: Any) -> bool:
        return is_link(node) or type(node) is tuple

    def visit(tree: PyTree, group: tuple, neighbours: tuple, leaves: frozenset) -> Iterator[Link]:
        for node in jax.tree.leaves(tree, is_leaf=is_stop):
            if is_link(node):
                yield Link(node, group, neighbours, leaves)
            if isinstance(node, optax.PartitionState):
                for label, inner in sorted(node.inner_states.items()):
                    yield from visit(inner, (*group, label), (), _trained(inner, weights))
            elif is_stop(node):
                around = neighbours if is_link(node) else tuple(map(family, node))
                yield from visit(list(node), group, around, leaves)

    return list(visit(state, (), (), frozenset(weights)))


def _old_group(link: Link, kin: list[Link]) -> list[Link]:
    """Of the old links of the same family, those in the group that `link`'s group continues."""
    if same := [old for old in kin if old.group == link.group]:
        return same
    nearest = max(kin, key=lambda old: len(old.leaves & link.leaves))
    if nearest.leaves & link.leaves or not link.group or link.family == "loss scale":
        return [old for old in kin if old.group == nearest.group]
    if not link.leaves and "count" in link.state._fields:
        warn(
            f"The state doesn't show which leaves the new group {link.group[-1]!r} trains, so its "
            "schedule starts at zero. To go on instead, give it the label of an old group, or set "
            "its count with optax.tree.set."
        )
    return []


def counterparts(old_links: list[Link], new_links: list[Link]) -> list[Link | None]:
    """For each new link the old one that it continues, or None if it is new."""
    alike = collections.defaultdict(list)
    for index, link in enumerate(new_links):
        alike[link.group, link.family].append(index)
    found: list[Link | None] = [None] * len(new_links)
    for (_, kind), indices in alike.items():
        kin = [old for old in old_links if old.family == kind]
        free = _old_group(new_links[indices[0]], kin) if kin else []
        if len(free) != len(indices):  # a link was added or removed: an unchanged chain goes first
            for index in indices:
                neighbours = new_links[index].neighbours
                same = (i for i, old in enumerate(free) if old.neighbours == neighbours)
                if (place := next(same, None)) is not None:
                    found[index] = free.pop(place)
        for index, old in zip([i for i in indices if found[i] is None], free):
            found[index] = old
    return found


def sources(counterpart: Link | None, old_links: list[Link]) -> list[Any]:
    """The old states that may have this link's leaves, as a leaf may change groups. Best last."""
    if counterpart is None:
        return []
    kin = [old for old in old_links if old.family == counterpart.family]
    return [*(old.state for old in kin if old.group != counterpart.group), counterpart.state]


def link_test(states: PyTree, params: PyTree) -> Callable[[Any], bool]:
    """Tells a link's state from a NamedTuple that holds parameters, or a part of what one holds."""
    parts = [held.arrays for held in declared(states)]
    others = {type(record) for _, record in search.walk([params, parts])}
    return lambda node: search.is_record(node) and type(node) not in others
