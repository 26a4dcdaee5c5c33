"""A backward pass with no scan runs once more for what depends on all of its gradients.

Nothing is sliced: the compiler frees each gradient as soon as that pass has no more use for it.
"""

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
        self._levels[node] = level

    def _follows_a_gradient(self, node: Node) -> bool:
        return any(x in self._leaves and x.node and not x.node.is_backward for x in node.operands)

    @property
    def count(self) -> int:
        return max(self._gates, default=1)

    def _task(self, node: Node, wanted_by: int) -> Task:
        return node, max(
            wanted_by, self._levels[node]
        ) if node in self._transient else self._levels[node]

    def _starts_a_later_pass(self, task: Task) -> bool:
        node, level = task
        is_first = not any(x.node in self._transient for x in node.operands)
        return level > 1 and node.is_backward and node in self._transient and is_first

    def _gate(self, level: int) -> list[Var]:
        """Scalars will do: they come last, and the compiler can't share two passes across them."""
        return [x for x in self._gates.get(level, ()) if x.size == 1][:1]

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        given = dict(zip(self._dag.inputs, inputs))
        results: dict[Task, list[Any]] = {}

        def reads(task: Task) -> list[Var]:
            gate = self._gate(task[1]) if self._starts_a_later_pass(task) else []
            return [*task[0].operands, *gate]

        def needs(task: Task) -> list[Task]:
            nodes = [task[0].after, *(x.node for x in reads(task))]
            return [self._task(node, task[1]) for node in nodes if node]

        def value(var: Var, level: int) -> Any:
            if var.node is None:
                return given.get(var, var.constant)
            return results[self._task(var.node, level)][var.node.results.index(var)]

        goals = [*self._dag.effects, *(x.node for x in self._dag.outputs if x.node)]
        for task in in_order((self._task(node, 0) for node in goals), needs):
            node, level = task
            operands = [value(x, level) for x in reads(task)]
            if self._starts_a_later_pass(task):
                operands = lax.optimization_barrier(operands)
            results[task] = node.run(operands[: len(node.operands)])
        return [value(x, 0) for x in self._dag.outputs]
