"""The piece of a program that makes some slices, traced back to what it reads."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax

from optax_mp._slicing import rules
from optax_mp._slicing.cuts import Cut
from optax_mp._slicing.dag import Node, Var, in_order


class Slice(NamedTuple):
    var: Var
    cut: Cut | None  # None for all of it

    def step(self) -> "Step":
        """The one that makes it."""
        assert self.var.node is not None
        assert self.cut is not None
        return Step(self.var.node, self.cut)


class Step(NamedTuple):
    """A node's work on one block. One that `is_partial` reduces over its operand's `cut`."""

    node: Node
    cut: Cut
    is_partial: bool = False

    def operands(self) -> list[Slice] | None:
        """None if it can't be done."""
        cuts = (rules.partial_cuts if self.is_partial else rules.operand_cuts)(self.node, self.cut)
        return None if cuts is None else list(map(Slice, self.node.operands, cuts))

    @property
    def results(self) -> list[Slice]:
        return [Slice(x, None if self.is_partial else self.cut) for x in self.node.results]


class Piece:
    """The `goals`, and the steps before them for as long as `computes` says so of a slice.

    Attributes:
        reads: The slices that it doesn't compute.
    """

    def __init__(self, goals: Iterable[Step], computes: Callable[[Slice], bool]) -> None:
        self._operands: dict[Step, list[Slice]] = {}
        reads: dict[Slice, None] = {}

        def needs(step: Step) -> list[Step]:
            operands = step.operands()
            assert operands is not None
            self._operands[step], earlier = operands, []
            for operand in operands:
                if operand.var.node and operand.cut and computes(operand):
                    earlier.append(operand.step())
                else:
                    reads[operand] = None
            return earlier

        self.steps = list(in_order(goals, needs))
        self.reads = list(reads)

    def run(self, read: Mapping[Slice, Any], rows: jax.Array) -> dict[Step, list[Any]]:
        """Each step's results, for the block with these rows."""
        values, results = dict(read), {}
        for step in self.steps:
            operands = [values[x] for x in self._operands[step]]
            if step.is_partial:
                results[step] = step.node.run(operands)
            else:
                results[step] = rules.run(step.node, step.cut, operands, rows)
                values |= {x: y for x, y in zip(step.results, results[step]) if x not in read}
        return results
