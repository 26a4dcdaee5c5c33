"""The ways in which each output of a region can run in blocks, and what such a block computes."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from optax_mp._blockwise.regions import Region
from optax_mp._programs.graph import Node, Value, in_order
from optax_mp._slicing.cuts import Cut
from optax_mp._slicing.piece import Slice, SliceStep, partial_steps


class Rows(NamedTuple):
    """The rows that an output runs over. Outputs with equal rows can share a loop."""

    length: int
    of_matmuls: frozenset[Slice]

    def agree_with(self, other: "Rows") -> bool:
        is_nested = self.of_matmuls <= other.of_matmuls or other.of_matmuls <= self.of_matmuls
        return self.length == other.length and is_nested


class _Way(NamedTuple):
    """What it costs to compute one block of a step, going back to the region's matmuls."""

    elements: float  # that all blocks read from outside the region; inf if there is no way
    of_matmuls: frozenset[Slice] = frozenset()


class Options:
    """The ways to run a region in blocks.

    `activations` are the values that follow from a matmul; the rest, such as masks, is cheap to
    make again.

    Attributes:
        nodes: Those from the first matmul to the last output.
        of_outputs: For each output, its step for each choice of rows.
    """

    def __init__(self, region: Region, nodes: list[Node], activations: set[Value]) -> None:
        self.region, self._activations = region, activations
        places = [i for i, x in enumerate(nodes) if x in region.outputs or x in region.matmuls]
        self.nodes = nodes[places[0] : places[-1] + 1]
        # With the small values on the way between two large ones, such as a softmax's max.
        self._inside = set(region.large)
        for node in self.nodes[:-1]:
            if not self._inside.isdisjoint(node.operands):
                self._inside.update(node.results)
        self._lengths = sorted({n for x in region.large for n in x.shape}, reverse=True)
        self._ways: dict[SliceStep, _Way] = {}
        self.of_outputs = {x: self._of_output(x) for x in self.nodes if x in region.outputs}

    def _may_compute(self, piece: Slice) -> bool:
        value = piece.value
        is_cheap = value in self._inside or value not in self._activations
        return bool(is_cheap and piece.cut and value.node)

    def _way(self, last: SliceStep) -> _Way:
        def unknown(step: SliceStep) -> list[SliceStep]:
            earlier = (x.step() for x in step.operands() or () if self._may_compute(x))
            return [x for x in earlier if x not in self._ways]

        for step in () if last in self._ways else in_order([last], unknown):
            self._ways[step] = self._way_of(step)
        return self._ways[last]

    def _way_of(self, step: SliceStep) -> _Way:
        if (operands := step.operands()) is None:
            return _Way(math.inf)
        elements, matmuls = 0.0, frozenset(step.results[: step.node in self.region.matmuls])
        for x in operands:
            if self.computes(x):
                way = self._ways[x.step()]
                elements += 0 if x.value in self._inside else way.elements
                matmuls |= way.of_matmuls
            elif x.value in self.region.large:
                return _Way(math.inf)
            elif x.cut:
                elements += x.value.size
        return _Way(elements, matmuls)

    def computes(self, piece: Slice) -> bool:
        """Whether a block makes this slice itself, instead of reading it.

        Masks, one-hots and random numbers are made from far less than their size.
        """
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

    def _of_output(self, node: Node) -> dict[Rows, SliceStep]:
        steps = [SliceStep(node, cut) for x in node.results[:1] for cut in self._cuts(x)]
        for cut in self._cuts(node.operands[0]):
            steps += partial_steps(node, cut, differentiable=True)
        found: dict[Rows, SliceStep] = {}
        for step in steps:
            if (way := self._way(step)).elements < math.inf:
                found.setdefault(Rows(step.cut.size, way.of_matmuls), step)
        return found

    def obstacle(self) -> Node | None:
        """The earliest node that no cut passes, if some output has no option."""
        stuck = [node for node, options in self.of_outputs.items() if not options]
        for node in self.nodes if stuck else ():
            for x in self.region.large.intersection(node.results):
                if all(
                    self._way(SliceStep(node, cut)).elements == math.inf for cut in self._cuts(x)
                ):
                    return node
        return next(iter(stuck), None)
