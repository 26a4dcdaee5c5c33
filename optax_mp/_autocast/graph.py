"""A program and all its inner programs as one graph of values.

A program that is called twice appears twice, and a loop is a cycle. So a question such as "does
this result reach a softmax?" is a plain search, whatever `jit`s and `scan`s lie in between.
"""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from optax_mp._core import jaxprs
from optax_mp._core.jaxprs import Atom, Equation, Program

# The autocast leaves its decisions in a program as named scopes that start with this.
MARK = "autocast:"


class Origin(NamedTuple):
    """What a value has to do with the arguments of the user's function."""

    depends_on_arguments: bool
    path: str | None = None  # of the argument, if the value is a view of one
    rank: int = 0  # of two arguments, the one with the lower rank is more likely a weight


CONSTANT, COMPUTED = Origin(False), Origin(True)


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An equation's result, or with no equation: an input, or else any one of its `sources`."""

    origin: Origin
    equation: Equation | None = None
    sources: list["Value"] = dataclasses.field(default_factory=list)


def _combined(values: Iterable[Value]) -> Origin:
    return COMPUTED if any(x.origin.depends_on_arguments for x in values) else CONSTANT


def upstream(start: Iterable[Value], step: Callable[[Value], Iterable[Value]]) -> set[Value]:
    """`start`, and all that is reached from it by going `step` after `step`."""
    found = set(start)
    waiting = list(found)
    while waiting:
        new = set(step(waiting.pop())) - found
        found |= new
        waiting.extend(new)
    return found


class Site(NamedTuple):
    """What lies around an equation."""

    scopes: tuple[str, ...] = ()
    trips: int = 1
    backward_passes: int = 0
    entered: bool = True  # false inside a call that the autocast can't enter

    def of(self, equation: Equation) -> "Site":
        return self._replace(
            scopes=self.scopes + jaxprs.scopes(equation),
            backward_passes=self.backward_passes + jaxprs.backward_passes(equation),
        )


class Names(NamedTuple):
    """What `keep` and `lower` search. A name that a matmul lacks is empty."""

    weight: str
    scope: str
    line: str
    other_argument: str  # when both operands are arguments, the one that is less likely the weight


@dataclasses.dataclass(eq=False)
class Matmul:
    """A matmul or a convolution, at one of the places where its program is called."""

    result: Value
    site: Site

    @property
    def equation(self) -> Equation:
        return self.result.equation

    @property
    def operations(self) -> int:
        return self.site.trips * jaxprs.sides(self.equation).operations

    @property
    def marks(self) -> list[str]:
        return [x.removeprefix(MARK) for x in self.site.scopes if x.startswith(MARK)]

    def names(self) -> Names:
        left, right = (x.origin for x in self.result.sources[:2])
        arguments = sorted((x for x in (right, left) if x.path), key=lambda x: x.rank)
        weight, other, *_ = *(x.path or "" for x in arguments), "", ""
        scope = "/".join(x for x in self.site.scopes if not x.startswith(MARK))
        # Without its folders, so that a pattern means the same on every machine.
        line = re.sub(r"(:\d+)(:\d+)? \(.*", r"\1", jaxprs.source_line(self.equation))
        return Names(weight, scope, os.path.basename(line), other)


class Call:
    """One call of a program.

    Attributes:
        values: Each variable's value. One that is passed in or out is shared with the caller.
        own_matmuls: By the position of their equations.
        inner: The calls that each equation makes, by its position.
        matmuls: All of them, those of inner calls too.
        compared: All the values by which a choice is made, those of inner calls too.
    """

    def __init__(self, program: Program, inputs: Sequence[Value], site: Site) -> None:
        jaxpr = jaxprs.bare(program)
        self.program, self.inputs, self.site = program, inputs, site
        self.values: dict[Atom, Value] = {var: Value(CONSTANT) for var in jaxpr.constvars}
        self.values.update(zip(jaxpr.invars, inputs))
        self.own_matmuls: dict[int, Matmul] = {}
        self.inner: dict[int, list[Call]] = {}
        self.matmuls: list[Matmul] = []
        self.compared: list[Value] = []
        for position, equation in enumerate(jaxpr.eqns):
            self.values.update(zip(equation.outvars, self._add(position, equation)))
        self.outputs = self._read(jaxpr.outvars)

    def _read(self, atoms: Sequence[Atom]) -> list[Value]:
        return [Value(CONSTANT) if jaxprs.is_literal(x) else self.values[x] for x in atoms]

    def _add(self, position: int, equation: Equation) -> list[Value]:
        name, operands = jaxprs.name(equation), self._read(equation.invars)
        if programs := jaxprs.inner_programs(equation):
            return self._add_calls(position, equation, programs, operands)
        if name == "optimization_barrier":  # `cast` leaves one
            return [Value(x.origin, equation, [x]) for x in operands]
        origin = _combined(operands)
        if name in jaxprs.VIEWS and operands[0].origin.path:
            origin = operands[0].origin
        results = [Value(origin, equation, operands) for _ in equation.outvars]
        if name in jaxprs.CHOICES:
            self.compared += self._read(jaxprs.compared(equation))
        if name in jaxprs.MATMULS:
            self.own_matmuls[position] = Matmul(results[0], self.site.of(equation))
            self.matmuls.append(self.own_matmuls[position])
        return results

    def _add_calls(
        self, position: int, equation: Equation, programs: Sequence[Program], operands: list[Value]
    ) -> list[Value]:
        site = self.site.of(equation)._replace(trips=self.site.trips * jaxprs.trips(equation))
        wire = _WIRINGS.get(jaxprs.call_kind(equation), _wire_call)
        self.inner[position], results = wire(equation, programs, operands, site)
        for call in self.inner[position]:
            self.matmuls += call.matmuls
            self.compared += call.compared
        return results


Wired = tuple[list[Call], list[Value]]  # the calls that an equation makes, and its results


def _wire_call(
    _: Equation, programs: Sequence[Program], operands: list[Value], site: Site
) -> Wired:
    call = Call(programs[0], operands, site)
    return [call], call.outputs


def _wire_cond(
    _: Equation, programs: Sequence[Program], operands: list[Value], site: Site
) -> Wired:
    calls = [Call(branch, operands[1:], site) for branch in programs]
    options = zip(*(call.outputs for call in calls))
    return calls, [Value(_combined([operands[0], *x]), sources=list(x)) for x in options]


def _carries(initial: list[Value], operands: list[Value]) -> list[Value]:
    return [Value(_combined(operands), sources=[x]) for x in initial]


def _close_loop(carries: list[Value], body: Call) -> None:
    for carry, following in zip(carries, body.outputs):
        carry.sources.append(following)


def _wire_scan(
    equation: Equation, programs: Sequence[Program], operands: list[Value], site: Site
) -> Wired:
    constants, count = jaxprs.scan_parts(equation)
    carries = _carries(operands[constants : constants + count], operands)
    inputs = [*operands[:constants], *carries, *operands[constants + count :]]
    body = Call(programs[0], inputs, site)
    _close_loop(carries, body)
    return [body], carries + body.outputs[count:]


def _wire_while(
    equation: Equation, programs: Sequence[Program], operands: list[Value], site: Site
) -> Wired:
    of_test, of_body = jaxprs.while_parts(equation)
    carries = _carries(operands[of_test + of_body :], operands)
    test = Call(programs[0], operands[:of_test] + carries, site)
    body = Call(programs[1], operands[of_test : of_test + of_body] + carries, site)
    _close_loop(carries, body)
    return [test, body], carries


def _wire_unknown(
    equation: Equation, programs: Sequence[Program], operands: list[Value], site: Site
) -> Wired:
    """Its programs are listed for the report, but connected to nothing."""
    closed = site._replace(entered=False)
    calls = [Call(x, [Value(COMPUTED) for _ in jaxprs.bare(x).invars], closed) for x in programs]
    return calls, [Value(_combined(operands), equation, operands) for _ in equation.outvars]


_WIRINGS = {"cond": _wire_cond, "scan": _wire_scan, "while": _wire_while, None: _wire_unknown}
