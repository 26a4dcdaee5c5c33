"""Groups of like matmuls, and the patterns that select them."""

import collections
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from optax_mp._autocast.matmul_graph import Matmul, Names
from optax_mp._programs import jaxprs

_NUMBER = re.compile(r"(\d+)")


class Group(NamedTuple):
    """Matmuls that differ only in the numbers in their names, such as one weight of each layer."""

    members: dict[str, set[Names]]  # by the name that selects them
    operations: int

    @property
    def matmuls(self) -> set[Names]:
        return set().union(*self.members.values())

    @property
    def wildcard(self) -> str:
        """The group's name with a star for each number that varies, such as "layers/*/mlp/up"."""
        return "".join(x[0] if len(x) == 1 else "*" for x in _pieces(self.members))


def _pieces(names: Iterable[str]) -> list[list[str]]:
    """For names that are alike: text and numbers in turn, each with its different spellings."""
    columns = zip(*map(_NUMBER.split, names))
    return [sorted(set(column), key=lambda x: (len(x), x)) for column in columns]


class Catalogue:
    """The matmuls that an autocast downcasts in one call.

    Attributes:
        groups: In the program's order.
        matmuls: The names of all of them.
    """

    def __init__(self, downcast: Sequence[Matmul], total_operations: int) -> None:
        self._total = max(total_operations, 1)
        self._operations: collections.Counter[Names] = collections.Counter()
        self._called: dict[str, set[Names]] = collections.defaultdict(set)
        named = [(x.names(), x) for x in downcast]
        for names, matmul in named:
            self._operations[names] += matmul.operations
            for name in filter(None, names):
                self._called[name].add(names)
        self.matmuls = set(self._operations)
        self.groups = self._grouped(dict(named))
        self._wildcards = collections.Counter(group.wildcard for group in self.groups)

    def _grouped(self, matmuls: Mapping[Names, Matmul]) -> list[Group]:
        members: dict[tuple, dict[str, set[Names]]] = collections.defaultdict(dict)
        keys: dict[str, tuple] = {}
        for names, matmul in matmuls.items():
            # The name that selects the fewest others. A weight wins a tie: it outlives an edit.
            own = filter(None, (names.weight, names.scope, names.line, names.number))
            name = min(own, key=lambda x: len(self._called[x]))
            outline = name if name == names.line else tuple(_NUMBER.split(name)[::2])
            key = keys.setdefault(name, (outline, names.line, jaxprs.dimensions(matmul.equation)))
            members[key].setdefault(name, set()).add(names)
        return [
            Group(x, sum(self._operations[names] for names in set().union(*x.values())))
            for x in members.values()
        ]

    def label(self, group: Group) -> str:
        """A name for the group that no other has.

        Flax numbers all dense layers in one row, so several groups can be "Dense_*". Each is then
        named after its first member.
        """
        if group.wildcard.startswith("#"):  # a number alone tells a reader nothing
            return f"{min(group.matmuls).line} {', '.join(list(group.members)[:2])}"
        if self._wildcards[group.wildcard] == 1:
            return group.wildcard
        return f"{next(iter(group.members))}, …"

    def share(self, matmuls: Iterable[Names]) -> float:
        """A share of the arithmetic of all matmuls, downcast or not."""
        return sum(self._operations[x] for x in matmuls) / self._total

    def selected_by(self, names: Iterable[str]) -> set[Names]:
        return set().union(*(self._called[name] for name in names))

    def patterns(self, names: Collection[str]) -> list[str]:
        """A few regular expressions that select what `names` do, and nothing else."""
        by_group = ([x for x in group.members if x in names] for group in self.groups)
        wanted = self.selected_by(names)
        return [pattern for alike in by_group if alike for pattern in self._patterns(alike, wanted)]

    def _patterns(self, alike: list[str], wanted: set[Names]) -> list[str]:
        pieces = _pieces(alike)
        any_number = [re.escape(x[0]) if len(x) == 1 else r"\d+" for x in pieces]
        these_numbers = [re.escape(x[0]) if len(x) == 1 else f"({'|'.join(x)})" for x in pieces]
        for parts in (any_number, these_numbers):
            pattern = f"^{''.join(parts)}$"
            if self.selected_by(filter(re.compile(pattern).search, self._called)) <= wanted:
                return [pattern]
        return [f"^{re.escape(name)}$" for name in alike]
