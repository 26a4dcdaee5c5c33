"""The piece of a program that makes some slices, traced back to what it reads."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from optax_mp._programs.graph import Node, Value, in_order
from optax_mp._slicing import partials, rules
from optax_mp._slicing.cuts import Cut
from optax_mp._slicing.partials import Partial


class Slice(NamedTuple):
    value: Value
    cut: Cut | None  # None for all of it

    def step(self) -> "SliceStep":
        """The step that makes this slice."""
        assert self.value.node is not None
        assert self.cut is not None
        return SliceStep(self.value.node, self.cut)


class SliceStep(NamedTuple):
    """A node's work on one block. A `partial` one reduces over its first operand's `cut`."""

    node: Node
    cut: Cut
    partial: Partial | None = None

    def operands(self) -> list[Slice] | None:
        """The slices that the step reads, or None if it can't run on a block."""
        if self.partial:
            reads = self.partial.reads(self.node, self.cut)
            return None if reads is None else [Slice(*x) for x in reads]
        cuts = rules.operand_cuts(self.node, self.cut)
        return None if cuts is None else list(map(Slice, self.node.operands, cuts))

    @property
    def results(self) -> list[Slice]:
        return [] if self.partial else [Slice(x, self.cut) for x in self.node.results]

    def run(self, operands: list[Any], rows: jax.Array) -> list[Any]:
        rule = self.partial or rules.RULES[self.node.name]
        with self.node.in_its_place():
            return rule.run(self.node, self.cut, operands, rows)


def partial_steps(node: Node, cut: Cut, differentiable: bool) -> Iterator[SliceStep]:
    """The ways in which each block can give its part of the node's results, the best first."""
    table = partials.DIFFERENTIABLE if differentiable else partials.PLAIN
    ways = table.get(node.name, ()) if rules.is_understood(node) else ()
    return (SliceStep(node, cut, partial) for partial in ways)


class Piece:
    """The `goals`, and the steps before them for as long as `computes` says so of a slice.

    Attributes:
        reads: The slices that it doesn't compute.
    """

    def __init__(self, goals: Iterable[SliceStep], computes: Callable[[Slice], bool]) -> None:
        self._operands: dict[SliceStep, list[Slice]] = {}
        reads: dict[Slice, None] = {}

        def needs(step: SliceStep) -> list[SliceStep]:
            operands = step.operands()
            assert operands is not None
            self._operands[step], earlier = operands, []
            for operand in operands:
                if operand.value.node and operand.cut and computes(operand):
                    earlier.append(operand.step())
                else:
                    reads[operand] = None
            return earlier

        self.steps = list(in_order(goals, needs))
        self.reads = list(reads)

    def run(self, read: Mapping[Slice, Any], rows: jax.Array) -> dict[SliceStep, list[Any]]:
        """Each step's results, for the block with these rows."""
        values, results = dict(read), {}
        for step in self.steps:
            results[step] = step.run([values[x] for x in self._operands[step]], rows)
            values |= {x: y for x, y in zip(step.results, results[step]) if x not in read}
        return results
