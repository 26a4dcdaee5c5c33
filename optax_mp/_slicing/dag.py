"""A program with its `jit`s inlined, as nodes that run in any order that their operands allow."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from optax_mp._core import jaxprs
from optax_mp._core.jaxprs import Atom, Equation, Program

T = TypeVar("T", bound=Hashable)


@dataclasses.dataclass(eq=False, slots=True)
class Var:
    """A node's result or, with no node, an input or a constant."""

    aval: Any
    node: "Node | None" = None
    constant: Any = None
    readers: list["Node"] = dataclasses.field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        return getattr(self.aval, "size", 0)

    @property
    def bytes(self) -> int:
        return self.size and self.size * self.aval.dtype.itemsize


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    equation: Equation
    operands: list[Var]
    callers: tuple[Equation, ...]  # the inlined calls around it, outermost first
    results: list[Var] = dataclasses.field(default_factory=list)
    after: "Node | None" = None  # if it has effects, the last node before it that has some

    @property
    def name(self) -> str:
        return jaxprs.name(self.equation)

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def has_effects(self) -> bool:
        return jaxprs.has_effects(self.equation)

    @property
    def is_backward(self) -> bool:
        """Whether it belongs to the backward pass of a gradient."""
        return any(map(jaxprs.backward_passes, (*self.callers, self.equation)))

    @property
    def source_line(self) -> str:
        """Inside one of JAX's own functions, that of its call."""
        lines = map(jaxprs.source_line, (self.equation, *reversed(self.callers)))
        return next(filter(None, lines), "an unknown line")

    def in_its_place(self) -> contextlib.AbstractContextManager:
        return jaxprs.in_place_of(self.equation, self.callers)

    def run(self, operands: Sequence[Any]) -> list[Any]:
        with self.in_its_place():
            return jaxprs.bind(self.equation, operands)


class Dag:
    """With `splits_barriers`, each operand of a barrier gets one of its own.

    `inlines` names further primitives whose program stands in for them.
    """

    def __init__(
        self, program: Program, *, splits_barriers: bool = False, inlines: Sequence[str] = ()
    ) -> None:
        self._splits_barriers, self._inlines = splits_barriers, inlines
        self.nodes: list[Node] = []
        self.effects: list[Node] = []
        self.inputs = [Var(x.aval) for x in jaxprs.bare(program).invars]
        self.outputs = self._inline(program, self.inputs, ())

    def _inline(self, program: Program, inputs: Sequence[Var], callers: tuple) -> list[Var]:
        known = {atom: Var(atom.aval, constant=x) for atom, x in jaxprs.constants(program).items()}
        known.update(zip(jaxprs.bare(program).invars, inputs))

        def read(atoms: Sequence[Atom]) -> list[Var]:
            return [
                Var(x.aval, constant=x.val) if jaxprs.is_literal(x) else known[x] for x in atoms
            ]

        for equation in jaxprs.equations(program):
            operands, name = read(equation.invars), jaxprs.name(equation)
            if jaxprs.is_plain_call(equation) or name in self._inlines:
                inner = jaxprs.inner_programs(equation)[0]
                results = self._inline(inner, operands, (*callers, equation))
            elif name == "optimization_barrier" and self._splits_barriers:
                results = [self._add(equation, [x], [x.aval], callers)[0] for x in operands]
            else:
                results = self._add(equation, operands, [x.aval for x in equation.outvars], callers)
            known.update(zip(equation.outvars, results))
        return read(jaxprs.bare(program).outvars)

    def _add(
        self, equation: Equation, operands: list[Var], avals: list, callers: tuple
    ) -> list[Var]:
        node = Node(equation, operands, callers)
        node.results = [Var(aval, node) for aval in avals]
        for operand in operands:
            operand.readers.append(node)
        if node.has_effects:
            node.after = self.effects[-1] if self.effects else None
            self.effects.append(node)
        self.nodes.append(node)
        return node.results

    def inputs_behind(self, variables: Iterable[Var]) -> set[Var]:
        reached = in_order(variables, lambda x: x.node.operands if x.node else ())
        return set(self.inputs).intersection(reached)


def in_order(goals: Iterable[T], needs: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """`goals` and all that they need, each once and after its needs, with no recursion."""
    seen: set[T] = set()
    stack: list[tuple[Any, Iterator[T]]] = [(None, iter(goals))]
    while stack:
        task, waiting = stack[-1]
        for need in waiting:
            if need not in seen:
                seen.add(need)
                stack.append((need, iter(needs(need))))
                break
        else:
            stack.pop()
            if stack:
                yield task


class Run:
    """Evaluates a `Dag` in which tasks have taken over some results.

    A task is a node, or any object with the same `operands`, `results`, `after` and `run`.
    """

    def __init__(self, dag: Dag, inputs: Sequence[Any], tasks: Iterable[Any] = ()) -> None:
        self._dag, self._values = dag, dict(zip(dag.inputs, inputs))
        self._makers = {result: task for task in tasks for result in task.results}

    def _task_of(self, node: Node) -> Any:
        return self._makers.get(node.results[0], node) if node.results else node

    def _makers_of(self, variables: Iterable[Var]) -> list[Any]:
        return [maker for x in variables if (maker := self._makers.get(x, x.node))]

    def _needs(self, task: Any) -> list[Any]:
        earlier = [self._task_of(task.after)] if task.after else []
        return earlier + self._makers_of(task.operands)

    def _read(self, variables: Iterable[Var]) -> list[Any]:
        return [self._values.get(x, x.constant) for x in variables]

    def values_of(self, variables: Sequence[Var]) -> list[Any]:
        goals = [*map(self._task_of, self._dag.effects), *self._makers_of(variables)]
        for task in in_order(goals, self._needs):
            self._values.update(zip(task.results, task.run(self._read(task.operands))))
        return self._read(variables)

    def outputs(self) -> list[Any]:
        return self.values_of(self._dag.outputs)
