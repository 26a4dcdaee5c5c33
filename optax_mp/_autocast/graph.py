"""A program and all its inner programs as one graph of values.

A program that is called twice appears twice, and a loop is a cycle. So a question such as "does
this result reach a softmax?" is a plain search, whatever `jit`s and `scan`s lie in between.
"""

import dataclasses
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from optax_mp._autocast import origins, primitives
from optax_mp._autocast.origins import COMPUTED, Origin, Source
from optax_mp._core import jaxprs
from optax_mp._core.jaxprs import Atom, Equation, Program
from optax_mp._tracing.arguments import Traced

# The autocast leaves its decisions in a program as named scopes that start with this.
MARK = "autocast:"


# Around the form of a matmul that only a CPU runs, and that no count includes.
CPU_FORM = "autocast's form for a CPU"


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An equation's result, or with no equation: an input, or else any one of its `sources`."""

    origin: Origin
    aval: Any
    equation: Equation = None
    sources: list["Value"] = dataclasses.field(default_factory=list)
    name: str | None = None  # of the equation's primitive
    constant: Any = None  # the value of a literal, or of an array that is closed over

    @property
    def is_variable(self) -> bool:
        return self.origin.source is Source.VARIABLE

    def viewed(self, through: Collection[str] = primitives.VIEWS) -> "Value":
        """The value that this one is a view of, or else itself."""
        value = self
        while value.name in through or (value.equation is None and len(value.sources) == 1):
            value = value.sources[0]
        return value


def _constant(x: Any, aval: Any) -> Value:
    return Value(origins.of_constant(x, aval), aval, constant=x)


def _any_of(options: Sequence[Value]) -> Value:
    return Value(origins.of_any([x.origin for x in options]), options[0].aval, None, list(options))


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
    number: str  # such as "#7", for the eighth matmul of the function that reads no weight


@dataclasses.dataclass(eq=False)
class Matmul:
    """A matmul or a convolution, at one of the places where its program is called."""

    result: Value
    site: Site
    number: int | None = None

    @property
    def operands(self) -> list[Value]:
        return self.result.sources[:2]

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
        arguments = filter(None, (x.origin.argument for x in reversed(self.operands)))
        weight, other, *_ = *(x.path for x in sorted(arguments, key=lambda x: x.rank)), "", ""
        scope = "/".join(x for x in self.site.scopes if not x.startswith(MARK))
        # Without its folders, so that a pattern means the same on every machine.
        line = re.sub(r"(:\d+)(:\d+)? \(.*", r"\1", jaxprs.source_line(self.equation))
        number = "" if self.number is None else f"#{self.number}"
        return Names(weight, scope, os.path.basename(line), other, number)


class Choice(NamedTuple):
    equation: Equation
    compared: list[Value]


def _results(equation: Equation, operands: list[Value]) -> list[Value]:
    name, sources = jaxprs.name(equation), [x.origin for x in operands]
    return [
        Value(
            origins.of_result(equation, sources, jaxprs.dtype_of(x)),
            x.aval,
            equation,
            operands,
            name,
        )
        for x in equation.outvars
    ]


class Call:
    """One call of a program.

    Attributes:
        values: Each variable's value. One that is passed in or out is shared with the caller.
        own_matmuls: By the position of their equations.
        inner: The calls that each equation makes, by its position.
        matmuls: All of them, those of inner calls too.
        choices: All of them, in the same way.
        ill_conditioned: All the operands of such primitives, in the same way.
    """

    def __init__(self, program: Program, inputs: Sequence[Value], site: Site) -> None:
        jaxpr = jaxprs.bare(program)
        self.program, self.inputs, self.site = program, inputs, site
        constants = jaxprs.constants(program).items()
        self.values: dict[Atom, Value] = {var: _constant(x, var.aval) for var, x in constants}
        self.values.update(zip(jaxpr.invars, inputs))
        self.own_matmuls: dict[int, Matmul] = {}
        self.inner: dict[int, list[Call]] = {}
        self.matmuls: list[Matmul] = []
        self.choices: list[Choice] = []
        self.ill_conditioned: list[Value] = []
        for position, equation in enumerate(jaxpr.eqns):
            self.values.update(zip(equation.outvars, self._add(position, equation)))
        self.outputs = self._read(jaxpr.outvars)

    def in_order(self) -> Iterator[Value]:
        """The results of all equations, with those of inner calls."""
        for position, equation in enumerate(jaxprs.equations(self.program)):
            for call in self.inner.get(position, ()):
                yield from call.inputs
                yield from call.in_order()
            yield from (self.values[x] for x in equation.outvars)

    def _read(self, atoms: Sequence[Atom]) -> list[Value]:
        return [_constant(x.val, x.aval) if jaxprs.is_literal(x) else self.values[x] for x in atoms]

    def _add(self, position: int, equation: Equation) -> list[Value]:
        name, operands = jaxprs.name(equation), self._read(equation.invars)
        if primitives.is_ill_conditioned(equation):
            self.ill_conditioned += operands
        if programs := jaxprs.inner_programs(equation):
            return self._add_calls(position, equation, programs, operands)
        if name == "optimization_barrier":  # `cast` leaves one
            return [Value(x.origin, x.aval, equation, [x], "copy") for x in operands]
        results = _results(equation, operands)
        if name in primitives.CHOICES:
            self.choices.append(Choice(equation, self._read(primitives.compared(equation))))
        if name in jaxprs.MATMULS and CPU_FORM not in (site := self.site.of(equation)).scopes:
            self.own_matmuls[position] = Matmul(results[0], site)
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
            self.choices += call.choices
            self.ill_conditioned += call.ill_conditioned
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
    return calls, list(map(_any_of, zip(*(call.outputs for call in calls))))


def _loop(initial: list[Value], body_of: Callable[[list[Value]], Call]) -> tuple[Call, list[Value]]:
    """The body and its carries. One that starts as a constant may turn variable."""
    options = [[x] for x in initial]
    while True:
        carries = [_any_of(x) for x in options]
        body = body_of(carries)
        following = list(zip(carries, body.outputs))
        if all(new.origin.source <= carry.origin.source for carry, new in following):
            break
        options = [[*old, new] for old, (_, new) in zip(options, following)]
    for (carry, new), first in zip(following, initial):
        carry.sources = [first, new]
    return body, carries


def _wire_scan(
    equation: Equation, programs: Sequence[Program], operands: list[Value], site: Site
) -> Wired:
    constants, count = jaxprs.scan_parts(equation)
    before, after = operands[:constants], operands[constants + count :]
    rows = zip(after, jaxprs.bare(programs[0]).invars[constants + count :])
    after = [Value(x.origin, row.aval, None, [x]) for x, row in rows]
    body, carries = _loop(
        operands[constants : constants + count],
        lambda carries: Call(programs[0], [*before, *carries, *after], site),
    )
    stacks = zip(body.outputs[count:], equation.outvars[count:])
    return [body], carries + [Value(x.origin, stack.aval, None, [x]) for x, stack in stacks]


def _wire_while(
    equation: Equation, programs: Sequence[Program], operands: list[Value], site: Site
) -> Wired:
    of_test, of_body = jaxprs.while_parts(equation)
    body, carries = _loop(
        operands[of_test + of_body :],
        lambda carries: Call(programs[1], operands[of_test : of_test + of_body] + carries, site),
    )
    return [Call(programs[0], operands[:of_test] + carries, site), body], carries


def _wire_unknown(
    equation: Equation, programs: Sequence[Program], operands: list[Value], site: Site
) -> Wired:
    """Its programs are listed for the report, but connected to nothing."""
    closed = site._replace(entered=False)
    calls = [
        Call(x, [Value(COMPUTED, var.aval) for var in jaxprs.bare(x).invars], closed)
        for x in programs
    ]
    return calls, _results(equation, operands)


_WIRINGS = {"cond": _wire_cond, "scan": _wire_scan, "while": _wire_while, None: _wire_unknown}


def of_function(traced: Traced) -> Call:
    variables = zip(traced.inputs, traced.names, jaxprs.bare(traced.program).invars)
    inputs = [Value(origins.of_argument(x, *name), var.aval) for x, name, var in variables]
    call = Call(traced.program, inputs, Site())
    weightless = (x for x in call.matmuls if not any(y.origin.argument for y in x.operands))
    for number, matmul in enumerate(weightless):
        matmul.number = number
    return call
