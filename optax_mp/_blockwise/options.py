"""The ways in which each exit of a stretch can run in blocks, and what such a block computes."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from optax_mp._blockwise.stretches import Stretch
from optax_mp._programs.graph import Node, Value, in_order
from optax_mp._slicing.cuts import Cut
from optax_mp._slicing.piece import Slice, Step, partial_steps


class Rows(NamedTuple):
    """Exits with equal rows can share a loop."""

    length: int
    of_matmuls: frozenset[Slice]

    def agree_with(self, other: "Rows") -> bool:
        is_nested = self.of_matmuls <= other.of_matmuls or other.of_matmuls <= self.of_matmuls
        return self.length == other.length and is_nested


class _Way(NamedTuple):
    """The way back from a step."""

    elements: float  # that all blocks read from outside the stretch; inf if there is no way
    of_matmuls: frozenset[Slice] = frozenset()


class Options:
    """`activations` follow from a matmul. The rest, such as masks, is cheap to make again.

    Attributes:
        nodes: Those from the first matmul to the last exit.
        of_exits: For each exit, its step for each choice of rows.
    """

    def __init__(self, stretch: Stretch, nodes: list[Node], activations: set[Value]) -> None:
        self.stretch, self._activations = stretch, activations
        places = [i for i, x in enumerate(nodes) if x in stretch.exits or x in stretch.matmuls]
        self.nodes = nodes[places[0] : places[-1] + 1]
        # With the small values on the way from one wide value to the next, such as a softmax's max.
        self._inside = set(stretch.wide)
        for node in self.nodes[:-1]:
            if not self._inside.isdisjoint(node.operands):
                self._inside.update(node.results)
        self._lengths = sorted({n for x in stretch.wide for n in x.shape}, reverse=True)
        self._ways: dict[Step, _Way] = {}
        self.of_exits = {x: self._of_exit(x) for x in self.nodes if x in stretch.exits}

    def _may_compute(self, piece: Slice) -> bool:
        value = piece.value
        is_cheap = value in self._inside or value not in self._activations
        return bool(is_cheap and piece.cut and value.node)

    def _way(self, last: Step) -> _Way:
        def unknown(step: Step) -> list[Step]:
            earlier = (x.step() for x in step.operands() or () if self._may_compute(x))
            return [x for x in earlier if x not in self._ways]

        for step in () if last in self._ways else in_order([last], unknown):
            self._ways[step] = self._way_of(step)
        return self._ways[last]

    def _way_of(self, step: Step) -> _Way:
        if (operands := step.operands()) is None:
            return _Way(math.inf)
        elements, matmuls = 0.0, frozenset(step.results[: step.node in self.stretch.matmuls])
        for x in operands:
            if self.computes(x):
                way = self._ways[x.step()]
                elements += 0 if x.value in self._inside else way.elements
                matmuls |= way.of_matmuls
            elif x.value in self.stretch.wide:
                return _Way(math.inf)
            elif x.cut:
                elements += x.value.size
        return _Way(elements, matmuls)

    def computes(self, piece: Slice) -> bool:
        """Masks, one-hots and random numbers are made from far less than their size."""
        if not self._may_compute(piece):
            return False
        elements = self._way(piece.step()).elements
        return (
            elements < math.inf if piece.value in self._inside else 2 * elements <= piece.value.size
        )

    def _cuts(self, value: Value) -> Iterator[Cut]:
        for axis, whole in enumerate(value.shape):
            for size in dict.fromkeys(
                n for n in (whole, *self._lengths) if n > 1 and whole % n == 0
            ):
                for outer in dict.fromkeys((whole // size, 1)):
                    yield Cut(axis, outer, size, whole // size // outer)

    def _of_exit(self, node: Node) -> dict[Rows, Step]:
        steps = [Step(node, cut) for x in node.results[:1] for cut in self._cuts(x)]
        for cut in self._cuts(node.operands[0]):
            steps += partial_steps(node, cut, differentiable=True)
        found: dict[Rows, Step] = {}
        for step in steps:
            if (way := self._way(step)).elements < math.inf:
                found.setdefault(Rows(step.cut.size, way.of_matmuls), step)
        return found

    def obstacle(self) -> Node | None:
        """The earliest node that no cut passes, if some exit has no option."""
        stuck = [node for node, options in self.of_exits.items() if not options]
        for node in self.nodes if stuck else ():
            for x in self.stretch.wide.intersection(node.results):
                if all(self._way(Step(node, cut)).elements == math.inf for cut in self._cuts(x)):
                    return node
        return next(iter(stuck), None)
