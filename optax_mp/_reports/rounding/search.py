"""Choosing the matmuls to keep in float32, at little cost in arithmetic."""

import bisect
import collections
from collections.abc import Callable, Collection, Sequence

from optax_mp._reports.rounding.groups import Catalogue, Group

_SMALL_SHARE = 0.01  # below this, keeping a group is as good as free
_LARGE_SHARE = 0.1  # above this, it pays to ask which of a group's layers are at fault
_REFINEMENTS = 24  # the most trials for that


def usual_trials(groups: int) -> int:
    """About as many trials as a search takes: it halves, drops what groups it can, and refines."""
    return groups.bit_length() + groups // 2 + _REFINEMENTS // 2


def names_to_keep(
    catalogue: Catalogue,
    errors_alone: Sequence[float],
    near_overflow: Collection[str],
    suffices: Callable[[frozenset[str]], bool],
) -> frozenset[str]:
    """A small set of names to keep.

    `suffices` runs a trial with some names kept, and all else downcast.

    Errors add about as squares do, so groups are taken in the order of their squared error over
    their cost. Roundings can cancel, though, so only trials with all the others decide.
    """

    def cost(group: Group) -> float:
        return catalogue.share(group.matmuls)

    def worth(index: int) -> float:
        return errors_alone[index] / (cost(catalogue.groups[index]) + _SMALL_SHARE) ** 0.5

    order = sorted(range(len(errors_alone)), key=worth, reverse=True)
    ranked = [catalogue.groups[index] for index in order]

    def first(count: int) -> frozenset[str]:
        return frozenset(name for group in ranked[:count] for name in group.members)

    count = bisect.bisect_left(range(len(ranked)), True, key=lambda n: suffices(first(n)))
    kept, needed = first(count), []
    for group in sorted(ranked[:count], key=cost, reverse=True):
        if suffices(fewer := kept.difference(group.members)):
            kept = fewer
        else:
            needed.append(group)
    # A layer that is close to overflow on this batch would pass it on another.
    costly = [group for group in needed if cost(group) > _LARGE_SHARE and len(group.members) > 1]
    spare = [[name for name in group.members if name not in near_overflow] for group in costly]
    return _refined(kept, spare, suffices)


def _halves(names: list[str]) -> list[list[str]]:
    return [half for half in (names[: len(names) // 2], names[len(names) // 2 :]) if half]


def _refined(
    kept: frozenset[str], spare: list[list[str]], suffices: Callable[[frozenset[str]], bool]
) -> frozenset[str]:
    """`kept` without those of `spare` that halving shows to be sound."""
    waiting = collections.deque(half for names in spare for half in _halves(names))
    for _ in range(_REFINEMENTS):
        if not waiting:
            break
        names = waiting.popleft()
        if suffices(fewer := kept.difference(names)):
            kept = fewer
        elif len(names) > 1:
            waiting.extend(_halves(names))
    return kept
