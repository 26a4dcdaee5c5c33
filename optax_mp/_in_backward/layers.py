"""Which work on a backward `scan`'s gradients can move into its loop, and in which pass."""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Call, Node, Value
from optax_mp._slicing.cuts import Cut
from optax_mp._slicing.piece import Slice, SliceStep, partial_steps

LEAST_SIZE = 8192  # elements; the optimizers pack smaller leaves, which are cheap to keep
_MOST_PASSES = 3  # each costs most of a step's arithmetic


def stacked_gradients(call: Call) -> list[Value]:
    """The large stacks of matrices that the backward scans make."""
    return [
        stack
        for node in call.nodes
        if node.name == "scan" and node.is_backward and not node.has_effects
        for stack in node.results[jaxprs.scan_parts(node.equation)[1] :]
        if len(stack.shape) > 2 and stack.size >= LEAST_SIZE and stack.shape[0] > 1
    ]


class Layered(NamedTuple):
    """A value that exists one layer at a time, inside the loop of `scan`."""

    scan: Node
    cut: Cut
    level: int  # the first pass that can compute it
    gradients: frozenset[Value]


@dataclasses.dataclass
class Analysis:
    """Follows `gradients` forward, for as long as each layer's result needs that layer alone.

    Attributes:
        layered: The values that are reached so.
        reductions: The steps that reduce one of those over the layers, and what they read.
        stages: For a whole value, the pass after which it is known.
        obstacles: For a gradient that must be whole after all, the node that needs it so.
    """

    call: Call
    gradients: Collection[Value]

    def __post_init__(self) -> None:
        self.layered: dict[Value, Layered] = {}
        self.reductions: dict[SliceStep, Layered] = {}
        self.stages: dict[Value | Node, int] = {}
        self.obstacles: dict[Value, Node] = {}
        self.read_whole: set[Value] = set()
        self._outputs = set(self.call.outputs)
        for node in self.call.nodes:
            if not self._moves_into_a_loop(node):
                self._stays_outside(node)

    def _stage(self, operands: Collection[Value]) -> int:
        return max((self.stages.get(x, 0) for x in operands), default=0)

    def _step_for(self, node: Node, inside: list[Value]) -> SliceStep | None:
        """The step that takes each operand that is `inside` as it is cut."""
        first, shape = self.layered[inside[0]].cut, node.results[0].shape if node.results else ()
        options = [
            SliceStep(node, Cut(axis, 1, first.size, length // first.size))
            for axis, length in enumerate(shape)
            if length % first.size == 0
        ]
        for step in (*options, *partial_steps(node, first, differentiable=False)):
            operands = step.operands()
            if operands and all(
                x.cut == self.layered[x.value].cut for x in operands if x.value in inside
            ):
                return step
        return None

    def _moves_into_a_loop(self, node: Node) -> bool:
        inside = [x for x in node.operands if x in self.layered]
        known = [self.layered[x] for x in inside]
        if len({x.scan for x in known}) != 1 or (step := self._step_for(node, inside)) is None:
            return False
        whole = [x for x in node.operands if x not in self.layered]
        level = max(self._stage(whole) + 1, *(x.level for x in known))
        gradients = frozenset().union(*(x.gradients for x in known))
        layered = Layered(known[0].scan, step.cut, level, gradients)
        partials = step.cut.size * sum(x.size for x in node.results) if step.partial else 0
        passes = level - max(self.stages[layered.scan], 1) + 1
        if passes > _MOST_PASSES or _is_large(partials, gradients):
            return False
        if step.partial:
            self.reductions[step] = layered
        else:
            self.layered.update(dict.fromkeys(node.results, layered))
        self.stages.update(dict.fromkeys(node.results, level))
        return True

    def _stays_outside(self, node: Node) -> None:
        for operand in node.operands:
            if operand in self.layered:
                self.read_whole.add(operand)
                gradients = self.layered[operand].gradients
                if _is_large(operand.size, gradients) and operand not in self._outputs:
                    self.obstacles = dict.fromkeys(gradients, node) | self.obstacles
        stage = max(self._stage(node.operands), self.stages.get(node.after, 0))  # type: ignore[arg-type]
        own = [x for x in node.results if x in self.gradients]
        self.stages[node] = stage
        self.stages.update(dict.fromkeys(node.results, max(stage, 1) if own else stage))
        for x in own:
            self.layered[x] = Layered(node, Cut.along(0, x.shape), max(stage, 1), frozenset([x]))

    def is_layered(self, piece: Slice, scan: Node) -> bool:
        known = self.layered.get(piece.value)
        return known is not None and (known.scan, known.cut) == (scan, piece.cut)


def _is_large(size: int, gradients: frozenset[Value]) -> bool:
    """Whether a value is so large that to keep it is about as bad as to keep the gradients behind
    it.
    """
    return 4 * size >= min(x.size for x in gradients)


def analyse(call: Call) -> tuple[Analysis, dict[Value, Node]]:
    """The analysis of the gradients that never need be whole, and the others' obstacles."""
    gradients = set(stacked_gradients(call))
    obstacles: dict[Value, Node] = {}
    while (analysis := Analysis(call, gradients)).obstacles:
        obstacles |= analysis.obstacles
        gradients = gradients - obstacles.keys()
    return analysis, obstacles
