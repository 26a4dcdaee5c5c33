"""A backward pass with no scan runs once more for what depends on all of its gradients.

Nothing is sliced: the compiler frees each gradient as soon as that pass has no more use for it.
"""

import collections
from collections.abc import Sequence
from typing import Any

from jax import lax

from optax_mp._in_backward.layers import LEAST_SIZE
from optax_mp._slicing.dag import Dag, Node, Var, in_order

Task = tuple[Node, int]  # a node, and the pass whose gradients it reads; 0 if it reads none


def gradients_of(dag: Dag) -> list[Var]:
    """The large results of the backward pass that something after it reads."""
    return [
        x
        for node in dag.nodes
        if node.is_backward
        for x in node.results
        if x.size >= LEAST_SIZE and len(x.shape) > 1 and any(not y.is_backward for y in x.readers)
    ]


class Passes:
    """A node is *transient* if it belongs to the backward pass, or works on one whole gradient.

    A transient node runs again in each pass that needs it. Any other runs once.
    """

    def __init__(self, dag: Dag, gradients: Sequence[Var]) -> None:
        self._dag, self._gradients, self._outputs = dag, set(gradients), set(dag.outputs)
        self._transient: set[Node] = set()
        self._levels: dict[Node, int] = {}  # the first pass after which it can run
        self._leaves: dict[Var, Var | None] = {}  # the one gradient behind it, or None for several
        self._gates: dict[int, dict[Var, None]] = {}  # for a pass, what it has to wait for
        # For a node of the backward pass and a pass, what finishes with its gradients there.
        self._last_uses: dict[tuple, list[Node]] = collections.defaultdict(list)
        for node in dag.nodes:
            self._add(node)

    def _level(self, var: Var) -> int:
        return self._levels[var.node] if var.node else 0

    def _add(self, node: Node) -> None:
        level = max(map(self._level, node.operands), default=0)
        level = max(level, self._levels[node.after] if node.after else 0)
        behind = {self._leaves[x] for x in node.operands if x in self._leaves}
        if node.is_backward:
            self._leaves |= {x: x if x in self._gradients else None for x in node.results}
            self._levels[node] = max(level, 1)
            # One that follows a step, as for a second model's loss, runs once.
            if level <= 1 and not node.has_effects and not self._follows_a_gradient(node):
                self._transient.add(node)
            return
        own = [x for x in node.operands if x.node in self._transient and self._leaves.get(x)]
        leaves = {self._leaves[x] for x in own}
        if behind:
            self._leaves |= dict.fromkeys(
                node.results, next(iter(behind)) if len(behind) == 1 else None
            )
        if len(leaves) == 1 and not node.has_effects:
            (leaf,) = leaves
            assert leaf is not None
            # A whole gradient beside what depends on the others, as its norm's factor does.
            shared = [x for x in node.operands if self._leaves.get(x, leaf) is not leaf]
            level = max([level, *(self._level(x) + 1 for x in shared)])
            for x in shared:
                self._gates.setdefault(self._level(x) + 1, {})[x] = None
            self._leaves |= dict.fromkeys(node.results, leaf)
            if any(4 * x.size >= leaf.size and x not in self._outputs for x in node.results):
                self._transient.add(node)
            else:
                self._last_uses[leaf.node, level].append(node)
        self._levels[node] = level

    def _follows_a_gradient(self, node: Node) -> bool:
        return any(x in self._leaves and x.node and not x.node.is_backward for x in node.operands)

    def _task(self, node: Node, wanted_by: int) -> Task:
        level = self._levels[node]
        return node, (max(wanted_by, level) if node in self._transient else level)

    def _needs(self, task: Task, waits_for: Sequence[Var] = ()) -> list[Task]:
        node, level = task
        nodes = [node.after, *(x.node for x in (*node.operands, *waits_for))]
        return [self._task(x, level) for x in nodes if x]

    def _waits(self, tasks: set[Task]) -> dict[Task, list[Var]]:
        """What each task is held back for, by a barrier.

        The compiler would share a later pass with the first, and make all gradients before it
        uses one.
        """
        waits: dict[Task, list[Var]] = {}
        for level in range(1, max(self._gates, default=1) + 1):
            gate = sorted(self._gates.get(level, ()), key=lambda x: x.size)[:1]
            finished: list[Var] = []
            for node in self._dag.nodes:
                if (node, level) not in tasks or not (node.is_backward and node in self._transient):
                    continue
                if level > 1 and not any(x.node in self._transient for x in node.operands):
                    waits[node, level] = gate
                elif uses := [x for x in self._last_uses[node, level] if (x, level) in tasks]:
                    waits[node, level], finished = (
                        finished,
                        [x for use in uses for x in use.results],
                    )
        return waits

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        given = dict(zip(self._dag.inputs, inputs))
        results: dict[Task, list[Any]] = {}

        def value(var: Var, level: int) -> Any:
            if var.node is None:
                return given.get(var, var.constant)
            return results[self._task(var.node, level)][var.node.results.index(var)]

        nodes = [*self._dag.effects, *(x.node for x in self._dag.outputs if x.node)]
        goals = [self._task(node, 0) for node in nodes]
        waits = self._waits(set(in_order(goals, self._needs)))
        for task in in_order(goals, lambda task: self._needs(task, waits.get(task, ()))):
            node, level = task
            operands = [value(x, level) for x in node.operands]
            if waits_for := waits.get(task):
                # An input behind a barrier could no longer be updated in place.
                held = [
                    i for i, x in enumerate(node.operands) if x not in given or x.size < LEAST_SIZE
                ]
                behind, _ = lax.optimization_barrier(
                    ([operands[i] for i in held], [value(x, level) for x in waits_for])
                )
                for index, x in zip(held, behind):
                    operands[index] = x
            results[task] = node.run(operands)
        return [value(x, 0) for x in self._dag.outputs]
