"""Running a call of the graph again, with tasks that have taken over some of its results."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from optax_mp._programs import calls, jaxprs
from optax_mp._programs.graph import Call, Node, Value, in_order


@dataclasses.dataclass(eq=False)
class Task:
    """A function that runs in place of the nodes whose results it gives."""

    operands: Sequence[Value]
    results: Sequence[Value]
    run: Callable[[list[Any]], list[Any]]
    after: Node | None = None


class Schedule:
    """The nodes and the tasks that some values need, in any order that their operands allow."""

    def __init__(self, call: Call, tasks: Iterable[Task] = ()) -> None:
        self.call = call
        every: list[Node | Task] = [*call.nodes, *tasks]
        self._makers = {x: task for task in every for x in task.results}

    def _task_of(self, node: Node) -> Any:
        return self._makers[node.results[0]] if node.results else node

    def _makers_of(self, values: Iterable[Value]) -> list[Any]:
        """The tasks that make these values.

        An empty array needs none, so to take it from a large one doesn't keep that alive.
        """
        return [self._makers[x] for x in values if x in self._makers and 0 not in x.shape]

    def _tasks(self, wanted: Sequence[Value]) -> Iterator[Any]:
        def needs(task: Any) -> list[Any]:
            earlier = [self._task_of(task.after)] if task.after else []
            return earlier + self._makers_of(task.operands)

        return in_order([*map(self._task_of, self.call.effects), *self._makers_of(wanted)], needs)

    def free_values(self) -> list[Value]:
        """What its results need from outside: inputs, and values of the calls around it."""
        read = [x for task in self._tasks(self.call.outputs) for x in task.operands]
        outside = (x for x in (*read, *self.call.outputs) if x not in self._makers)
        return list(dict.fromkeys(x for x in outside if x.constant is None))

    def values_of(self, wanted: Sequence[Value], given: Mapping[Value, Any]) -> list[Any]:
        known = dict(given)

        def read(x: Value) -> Any:
            if known.get(x) is not None:
                return known[x]
            return jaxprs.zeros_like(x) if 0 in x.shape else x.constant

        for task in self._tasks(wanted):
            known.update(zip(task.results, task.run(list(map(read, task.operands)))))
        return list(map(read, wanted))

    def __call__(self, *inputs: Any, outer: Mapping[Value, Any] | None = None) -> list[Any]:
        given = dict(zip(self.call.inputs, inputs)) | dict(outer or {})
        return self.values_of(self.call.outputs, given)


def task_of_call(
    node: Node, bodies: Sequence[Schedule], around: Callable = functools.partial, **changes: Any
) -> Task:
    """The node with other programs. `changes` are for a checkpoint's options.

    A body reads by closure what it needs from outside: a mask's sources, and not the mask.
    `around(body, outer=...)` makes a function of it and of those values.
    """
    inputs = node.calls[0].inputs
    shared = [x in node.operands and node.kind in calls.CLOSURES for x in inputs]
    passed = {x for x, is_shared in zip(inputs, shared) if not is_shared}
    free = [x for x in bodies[0].free_values() if x not in passed] if any(shared) else []
    count = sum(shared)

    def run(operands: list[Any]) -> list[Any]:
        outer = dict(zip(free, operands))
        functions = [around(body, outer=outer) for body in bodies]
        with node.in_its_place():
            given = [None] * count + operands[len(free) :]
            return calls.rebuilt(node.equation, given, functions, **changes)

    return Task([*free, *node.operands[count:]], node.results, run, node.after)


def rewritten(call: Call, tasks_of: Callable[[Call], list[Task]]) -> Schedule | None:
    """A schedule with the tasks for this call and for those inside it, or None if it has none."""
    tasks = tasks_of(call)
    taken = {x for task in tasks for x in task.results}
    for node in (x for x in call.nodes if x.kind in calls.ENTERED and taken.isdisjoint(x.results)):
        bodies = [rewritten(x, tasks_of) for x in node.calls]
        if any(bodies):
            tasks.append(task_of_call(node, [x or Schedule(y) for x, y in zip(bodies, node.calls)]))
    return Schedule(call, tasks) if tasks else None
