"""A program and all its inner programs as one graph of values, and the searches in it.

A program that is called twice appears twice, and a loop is a cycle. So a question such as "does
this result reach a softmax?" is a plain search, whatever `jit`s and `scan`s lie in between.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from optax_mp._programs import jaxprs
from optax_mp._programs.jaxprs import Atom, Equation, Program

T = TypeVar("T", bound=Hashable)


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


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """What the primitive `name` makes of its `sources`.

    With no name it is any one of them, as the result of a branch or the carry of a loop is. With
    no sources either, it is an input or a constant.
    """

    aval: Any
    sources: Sequence["Value"] = ()
    node: "Node | None" = None  # the one whose result it is
    name: str | None = None
    constant: Any = None  # the value of a literal, or of an array that is closed over
    origin: Any = None  # for an analysis to fill in

    @property
    def equation(self) -> Equation:
        return self.node.equation if self.node and self.name else None

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def dtype(self) -> Any:
        return getattr(self.aval, "dtype", None)

    @property
    def size(self) -> int:
        return getattr(self.aval, "size", 0)

    @property
    def bytes(self) -> int:
        return self.size and self.size * self.dtype.itemsize

    def viewed(self, through: Collection[str] = jaxprs.VIEWS) -> "Value":
        """The value that this one is a view of, or else itself."""
        value = self
        while value.name in through or (value.name is None and len(value.sources) == 1):
            value = value.sources[0]
        return value


def upstream(
    start: Iterable[Value], step: Callable[[Value], Iterable[Value]] = lambda x: x.sources
) -> set[Value]:
    """`start`, and all that is reached from it by going `step` after `step`."""
    return set(in_order(start, step))


class Site(NamedTuple):
    """What lies around an equation."""

    scopes: tuple[str, ...] = ()
    trips: int = 1
    backward_passes: int = 0
    entered: bool = True  # false inside a call whose programs are connected to nothing

    def of(self, equation: Equation) -> "Site":
        return self._replace(
            scopes=self.scopes + jaxprs.scopes(equation),
            backward_passes=self.backward_passes + jaxprs.backward_passes(equation),
        )


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """An equation, at one of the places where its program is called."""

    equation: Equation
    name: str
    operands: list[Value]
    caller: "Call"
    results: list[Value] = dataclasses.field(default_factory=list)
    calls: Sequence[Any] = ()  # a `Call` for each of its programs
    after: "Node | None" = None  # if it has effects, the last node before it that has some
    notes: dict = dataclasses.field(default_factory=dict)  # for an analysis to remember its work

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def kind(self) -> str | None:
        return jaxprs.call_kind(self.equation)

    @property
    def site(self) -> Site:
        return self.caller.site.of(self.equation)

    @property
    def has_effects(self) -> bool:
        return jaxprs.has_effects(self.equation)

    @property
    def is_backward(self) -> bool:
        """Whether it belongs to the backward pass of a gradient."""
        return bool(self.caller.site.backward_passes or jaxprs.backward_passes(self.equation))

    @property
    def source_line(self) -> str:
        """The user's line that made the node.

        Inside one of JAX's own functions, it is the line of that call.
        """
        lines = map(jaxprs.source_line, (self.equation, *reversed(self.caller.inlined_in)))
        return next(filter(None, lines), "an unknown line")

    def in_its_place(self) -> contextlib.AbstractContextManager:
        return jaxprs.in_place_of(self.equation, self.caller.inlined_in)

    def run(self, operands: Sequence[Any]) -> list[Any]:
        with self.in_its_place():
            return jaxprs.bind(self.equation, operands)


class Call:
    """One call of a program. Where `inlines` gives a program, that stands in for its equation.

    Attributes:
        nodes: Its equations in their order, with those of the calls that are inlined.
        inputs: One that is passed in unchanged, as to a checkpoint, is the caller's own value.
        values: Each of the program's own variables.
        own: The nodes of the program's own equations, by their positions.
        inner: The calls that each of those equations makes, inlined or not, by its position.
    """

    splits_barriers = False  # whether each operand of a barrier gets one of its own

    def __init__(
        self,
        program: Program,
        inputs: Sequence[Value] | None = None,
        site: Site = Site(),  # noqa: B008
        inlines: Callable[[Equation], Program | None] = jaxprs.plain_program,
        inlined_in: tuple[Equation, ...] = (),
    ) -> None:
        jaxpr = jaxprs.bare(program)
        self.program, self.site, self.inlined_in, self._inlines = program, site, inlined_in, inlines
        self.inputs = [Value(x.aval) for x in jaxpr.invars] if inputs is None else list(inputs)
        constants = jaxprs.constants(program).items()
        self.values: dict[Atom, Value] = {var: Value(var.aval, constant=x) for var, x in constants}
        self.values.update(zip(jaxpr.invars, self.inputs))
        self.nodes: list[Node] = []
        self.own: dict[int, Node] = {}
        self.inner: dict[int, Sequence[Any]] = {}
        for position, equation in enumerate(jaxpr.eqns):
            self.values.update(zip(equation.outvars, self._add(position, equation)))
        self.outputs = self._read(jaxpr.outvars)
        self.effects = [x for x in self.nodes if x.has_effects] if jaxpr.effects else []
        for earlier, later in zip(self.effects, self.effects[1:]):
            later.after = earlier

    def _read(self, atoms: Sequence[Atom]) -> list[Value]:
        return [
            Value(x.aval, constant=x.val) if jaxprs.is_literal(x) else self.values[x] for x in atoms
        ]

    def _add(self, position: int, equation: Equation) -> list[Value]:
        name, operands = jaxprs.name(equation), self._read(equation.invars)
        if (program := self._inlines(equation)) is not None:
            inputs = operands[len(operands) - len(jaxprs.bare(program).invars) :]
            site, callers = self.site.of(equation), (*self.inlined_in, equation)
            call = type(self)(program, inputs, site, self._inlines, callers)
            self.inner[position] = [call]
            self.nodes += call.nodes
            return call.outputs
        if name == "optimization_barrier" and self.splits_barriers:
            nodes = [Node(equation, name, [x], self) for x in operands]
            for node in nodes:
                node.results = [Value(node.operands[0].aval, node.operands, node, name)]
            self.nodes += nodes
            return [node.results[0] for node in nodes]
        node = self.own[position] = Node(equation, name, operands, self)
        self.nodes.append(node)
        sources: Sequence[Sequence[Value]] = [operands] * len(equation.outvars)
        if name == "optimization_barrier":
            sources = [[x] for x in operands]
        elif programs := jaxprs.inner_programs(equation):
            node.calls, options = self._enter(node, programs)
            self.inner[position] = node.calls
            if node.kind:
                sources, name = options, ""
        node.results = [
            Value(x.aval, each, node, name or None) for x, each in zip(equation.outvars, sources)
        ]
        return node.results

    def _enter(self, node: Node, programs: Sequence[Program]) -> tuple[list["Call"], list[Any]]:
        """The calls that `node` makes, and for each of its results the values that it may be."""
        site = node.site._replace(trips=self.site.trips * jaxprs.trips(node.equation))
        kind, operands = node.kind, node.operands

        def call(program: Program, shared: Sequence[Value], passed: Sequence[Value]) -> Call:
            variables = jaxprs.bare(program).invars[len(shared) :]
            inputs = [*shared, *(Value(var.aval, [x]) for var, x in zip(variables, passed))]
            return type(self)(program, inputs, site, self._inlines)

        def closed(carries: Sequence[Value], body: Call) -> list[list[Value]]:
            for carry, following in zip(carries, body.outputs):
                carry.sources = [*carry.sources, following]
            return [[x] for x in carries]

        if kind is None:
            site = site._replace(entered=False)
            return [type(self)(x, None, site, self._inlines) for x in programs], []
        if kind == "scan":
            constants, count = jaxprs.scan_parts(node.equation)
            body = call(programs[0], operands[:constants], operands[constants:])
            carries = closed(body.inputs[constants : constants + count], body)
            return [body], carries + [[x] for x in body.outputs[count:]]
        if kind == "while":
            of_test, of_body = jaxprs.while_parts(node.equation)
            body = call(programs[1], [], operands[of_test:])
            carried = body.inputs[of_body:]
            test = call(programs[0], [], [*operands[:of_test], *carried])
            return [test, body], closed(carried, body)
        if kind in ("checkpoint", "custom_jvp", "custom_vjp"):
            calls = [call(programs[0], operands, [])]
        else:
            calls = [call(x, [], operands[kind == "cond" :]) for x in programs]
        return calls, list(zip(*(x.outputs for x in calls)))

    def walk(self) -> Iterator[Node]:
        """Its nodes and those of all inner calls, each after those that it calls."""
        for node in self.nodes:
            for call in node.calls:
                yield from call.walk()
            yield node

    def all_values(self) -> Iterator[Value]:
        """The results of all nodes, and the inputs of inner calls, in the order of a run."""
        for node in self.nodes:
            for call in node.calls:
                yield from call.inputs
                yield from call.all_values()
            yield from node.results

    @functools.cached_property
    def readers(self) -> dict[Value, list[Node]]:
        """For each value, those of `nodes` that read it, and that a result or an effect needs."""
        needed = set(self.outputs)
        found: dict[Value, list[Node]] = collections.defaultdict(list)
        for node in reversed(self.nodes):
            if node.has_effects or not needed.isdisjoint(node.results):
                needed.update(node.operands)
                for operand in dict.fromkeys(node.operands):
                    found[operand].insert(0, node)
        return found
