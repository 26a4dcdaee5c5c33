"""Scheduling a backward pass that has no scan, so that each gradient is freed before the next is
made.

Take two layers, with the gradients `a` and `b`, and a clip by their global norm. Pass 1 makes `b`
and its norm, and then `a` and its norm. The updates need the clip's factor, so they belong to pass
2, which makes `b` again and updates its weight, and then does so for `a`. Barriers keep that order.

Nothing is sliced: the compiler frees each gradient as soon as its pass has no more use for it.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax import lax

from optax_mp._in_backward.layers import LEAST_SIZE
from optax_mp._programs.graph import Call, Node, Value, in_order

Run = tuple[Node, int]  # a node, and the pass whose gradients it reads; 0 if it reads none
Version = tuple[Value, int]  # a value, as the run in that pass gives it


class ScheduledRun(NamedTuple):
    run: Run
    operands: list[Version]
    waits_for: list[Version]  # what it is held back for, by a barrier


class Plan(NamedTuple):
    steps: list[ScheduledRun]
    outputs: list[Version]


def gradients_of(call: Call) -> list[Value]:
    """The large results of the backward pass that something after it reads."""
    results = (x for node in call.nodes if node.is_backward for x in node.results)
    large = (x for x in results if x.size >= LEAST_SIZE and len(x.shape) > 1)
    return [x for x in large if not all(node.is_backward for node in call.readers[x])]


class _Levels:
    """In which pass each node can run.

    Attributes:
        first: For each node, the first such pass.
        transient: The nodes of the backward pass, and those that work on one whole gradient. They
            run again in each pass that needs them. Any other runs once.
        gates: For a pass, the values that it has to wait for, such as the global norm.
        last_uses: For the node that makes a gradient, and a pass: what finishes with it there.
    """

    def __init__(self, call: Call, gradients: Sequence[Value]) -> None:
        self._gradients, self._outputs = set(gradients), set(call.outputs)
        self._behind: dict[Value, Value | None] = {}  # the one gradient, or None for several
        self.first: dict[Node, int] = {}
        self.transient: set[Node] = set()
        self.gates: dict[int, list[Value]] = collections.defaultdict(list)
        self.last_uses: dict[tuple, list[Node]] = collections.defaultdict(list)
        for node in call.nodes:
            earlier = [node.after, *(x.node for x in node.operands)]
            self.first[node] = max((self.first[x] for x in earlier if x), default=0)
            if node.is_backward:
                self._add_to_backward_pass(node)
            elif (gradient := self._whole_gradient(node)) and not node.has_effects:
                self._add_to_gradient(node, gradient)
            elif behind := {self._behind[x] for x in node.operands if x in self._behind}:
                only = behind.pop() if len(behind) == 1 else None
                self._behind |= dict.fromkeys(node.results, only)

    def _add_to_backward_pass(self, node: Node) -> None:
        # One that follows a step, as for a second model's loss, runs once.
        follows_a_step = self.first[node] > 1 or any(
            x in self._behind and x.node and not x.node.is_backward for x in node.operands
        )
        if not (follows_a_step or node.has_effects):
            self.transient.add(node)
        self._behind |= {x: x if x in self._gradients else None for x in node.results}
        self.first[node] = max(self.first[node], 1)

    def _whole_gradient(self, node: Node) -> Value | None:
        """The gradient that the node works on, if there is just one."""
        found = {self._behind.get(x) for x in node.operands if x.node in self.transient} - {None}
        return found.pop() if len(found) == 1 else None

    def _add_to_gradient(self, node: Node, gradient: Value) -> None:
        for x in node.operands:
            # What depends on the other gradients too, as a clip's factor does, needs another pass.
            if x.node and self._behind.get(x, gradient) is not gradient:
                self.first[node] = max(self.first[node], self.first[x.node] + 1)
                self.gates[self.first[x.node] + 1].append(x)
        self._behind |= dict.fromkeys(node.results, gradient)
        if any(4 * x.size >= gradient.size and x not in self._outputs for x in node.results):
            self.transient.add(node)
        else:
            self.last_uses[gradient.node, self.first[node]].append(node)

    def run_of(self, node: Node, wanted_in: int) -> Run:
        first = self.first[node]
        return node, max(wanted_in, first) if node in self.transient else first

    def versions(self, values: Sequence[Value], wanted_in: int) -> list[Version]:
        return [(x, self.run_of(x.node, wanted_in)[1] if x.node else 0) for x in values]


def _waits(call: Call, levels: _Levels, runs: set[Run]) -> Iterator[tuple[Run, list[Value]]]:
    """The compiler would share a later pass with the first, and make all gradients before it uses
    one. So a pass starts behind its gate, and each gradient waits until the one before is used.
    """
    backward = [x for x in call.nodes if x.is_backward and x in levels.transient]
    for level in range(1, max(levels.gates, default=1) + 1):
        gate = sorted(levels.gates[level], key=lambda x: x.size)[:1]
        finished: list[Value] = []
        for node in (x for x in backward if (x, level) in runs):
            uses = [x for x in levels.last_uses[node, level] if (x, level) in runs]
            if level > 1 and not any(x.node in levels.transient for x in node.operands):
                yield (node, level), gate
            elif uses:
                yield (node, level), finished
                finished = [x for use in uses for x in use.results]


def plan(call: Call, gradients: Sequence[Value]) -> Plan:
    levels, waits = _Levels(call, gradients), dict[Run, list[Value]]()

    def needs(run: Run) -> list[Run]:
        node, level = run
        earlier = [node.after, *(x.node for x in (*node.operands, *waits.get(run, ())))]
        return [levels.run_of(x, level) for x in earlier if x]

    def step(run: Run) -> ScheduledRun:
        node, level = run
        return ScheduledRun(
            run, *(levels.versions(x, level) for x in (node.operands, waits.get(run, [])))
        )

    goals = [levels.run_of(x, 0) for x in (*call.effects, *(y.node for y in call.outputs)) if x]
    waits.update(_waits(call, levels, set(in_order(goals, needs))))
    return Plan(list(map(step, in_order(goals, needs))), levels.versions(call.outputs, 0))


def run(call: Call, planned: Plan, inputs: Sequence[Any]) -> list[Any]:
    known: dict[Version, Any] = {(value, 0): x for value, x in zip(call.inputs, inputs)}
    # An input behind a barrier could no longer be updated in place.
    in_place = {x for x in call.inputs if x.size >= LEAST_SIZE}

    def read(versions: Sequence[Version]) -> dict[Version, Any]:
        return {x: known.get(x, x[0].constant) for x in versions}

    for (node, level), operands, waits_for in planned.steps:
        arrays = read(operands)
        if waits_for:
            held = [x for x in arrays if x[0] not in in_place]
            barrier = [arrays[x] for x in held], list(read(waits_for).values())
            arrays |= zip(held, lax.optimization_barrier(barrier)[0])
        results = node.run([arrays[x] for x in operands])
        known |= {(value, level): x for value, x in zip(node.results, results)}
    return list(map(read(planned.outputs).get, planned.outputs))
