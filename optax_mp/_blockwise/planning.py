"""How each stretch is cut: along which rows, and what a block computes and what it reads."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from optax_mp._blockwise.stretches import Stretch, is_matmul
from optax_mp._slicing.cuts import Cut
from optax_mp._slicing.dag import Dag, Node, Var
from optax_mp._slicing.piece import Piece, Slice, Step


class Rows(NamedTuple):
    """Exits with equal rows can share a loop."""

    length: int
    of_matmuls: frozenset[Slice]

    def agree_with(self, other: "Rows") -> bool:
        is_nested = self.of_matmuls <= other.of_matmuls or other.of_matmuls <= self.of_matmuls
        return self.length == other.length and is_nested


class Unsplittable(Exception):
    """Its argument is the node that needs a wide value whole."""


def activations(dag: Dag) -> set[Var]:
    """What follows from a matmul. The rest, such as masks and one-hots, is cheap to make again."""
    found: set[Var] = set()
    for node in dag.nodes:
        if is_matmul(node) or not found.isdisjoint(node.operands):
            found.update(node.results)
    return found


class Planner:
    def __init__(self, stretch: Stretch, nodes: list[Node], activations: set[Var]) -> None:
        self.stretch, self._activations = stretch, activations
        exits = stretch.exits
        self._exits = [node for node in nodes if node in exits]
        # With the small values on the way from one wide value to the next, such as a softmax's max.
        self._inside = set(stretch.wide)
        for node in nodes[nodes.index(stretch.matmuls[0]) : nodes.index(self._exits[-1])]:
            if not self._inside.isdisjoint(node.operands):
                self._inside.update(node.results)
        self._costs: dict[Step, float] = {}

    def _cost(self, step: Step) -> float:
        """The elements that all its blocks read, or inf if it needs a wide value whole."""
        if step not in self._costs:
            operands = step.operands()
            if operands is None or any(not x.cut and x.var in self.stretch.wide for x in operands):
                self._costs[step] = math.inf
            else:
                self._costs[step] = sum(map(self._cost_of_operand, operands))
        return self._costs[step]

    def _cost_of_operand(self, piece: Slice) -> float:
        if piece.cut is None:
            return 0
        if piece.var in self.stretch.wide or (piece.var.node and self.computes(piece)):
            return self._cost(piece.step())
        return piece.var.size

    def computes(self, piece: Slice) -> bool:
        var = piece.var
        if var in self._inside:
            return self._cost(piece.step()) < math.inf
        # Masks, one-hots and random numbers are made from far less than their size.
        is_cheap = var not in self._activations or var.size >= self.stretch.least
        return is_cheap and 2 * self._cost(piece.step()) <= var.size

    def _candidates(self, node: Node) -> Iterator[Step]:
        lengths = sorted({n for x in self.stretch.wide for n in x.shape}, reverse=True)
        wide = next(x for x in node.operands if x in self.stretch.wide)
        for is_partial, var in ((False, node.results[0]), (True, wide)):
            for axis, whole in enumerate(var.shape):
                for size in dict.fromkeys(n for n in (whole, *lengths) if n > 1 and whole % n == 0):
                    for outer in dict.fromkeys((whole // size, 1)):
                        yield Step(node, Cut(axis, outer, size, whole // size // outer), is_partial)

    def _options(self, node: Node) -> dict[Rows, Step]:
        """The ways in which an exit can run in blocks."""
        found: dict[Rows, Step] = {}
        for step in self._candidates(node) if node.results else ():
            partials = step.cut.size * node.results[0].size if step.is_partial else 0
            if partials < self.stretch.least and self._cost(step) < math.inf:
                steps = Piece([step], self.computes).steps
                matmuls = frozenset(x.results[0] for x in steps if x.node in self.stretch.matmuls)
                found.setdefault(Rows(step.cut.size, matmuls), step)
        if not found:
            raise Unsplittable(self._obstacle(node))
        return found

    def _obstacle(self, node: Node) -> Node:
        """The earliest node on the way to `node` that no cut passes."""
        for operand in node.operands:
            earlier = operand.node
            if earlier and operand in self.stretch.wide:
                cuts = (
                    Cut.along(axis, operand.shape) for axis, n in enumerate(operand.shape) if n > 1
                )
                if all(self._cost(Step(earlier, cut)) == math.inf for cut in cuts):
                    return self._obstacle(earlier)
        return node

    def steps(self) -> dict[Step, Rows]:
        """For each exit, the rows that most others can share, and of those the longest."""
        options = [self._options(node) for node in self._exits]

        def merit(rows: Rows) -> tuple[int, int]:
            return sum(any(map(rows.agree_with, each)) for each in options), rows.length

        best = [max(each, key=merit) for each in options]
        return {each[rows]: rows for each, rows in zip(options, best)}
