"""Runs a float32 program again, as its plan says."""

import contextlib
import dataclasses
import enum
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_mp._autocast import (
    activations,
    attention,
    derivatives,
    float8,
    labels,
    matmul_graph,
    matmuls,
    plan,
    rules,
    stems,
)
from optax_mp._autocast.matmul_graph import MatmulGraph
from optax_mp._autocast.patterns import Patterns
from optax_mp._autocast.plan import Decision, Inner, Plan
from optax_mp._autocast.recompute import Saving
from optax_mp._autocast.rules import Policy
from optax_mp._autocast.values import Values, cast, dtype_if_16_bits
from optax_mp._core import platforms
from optax_mp._numerics.rounding import straight_through
from optax_mp._programs import calls, jaxprs
from optax_mp._programs.jaxprs import Atom, Equation, Program
from optax_mp._programs.precision import downcast_to, kept_attentions, wanted_multiple
from optax_mp._programs.tracing import Traced, tracing

# JAX knows a compiled program by its identity. With the same rewritten program each time, a `jit`
# or a `scan` under an autocast that is called eagerly compiles once.
_REWRITTEN: weakref.WeakKeyDictionary[Program, dict[tuple, Program]] = weakref.WeakKeyDictionary()
# True while `rounding_report` traces its reference, for the autocasts inside the function.
rounds_nothing = jax.make_user_context(False)


class Width(enum.Enum):
    """In which dtype a value is read, where no dtype is named."""

    STORED = enum.auto()  # as it lies, which may be in 16 bits
    TRACED = enum.auto()  # as in the float32 program


Wanted = Width | np.dtype


def keeping_all(policy: Policy) -> Policy:
    everything = Patterns("keep", function=lambda _: True)
    return policy._replace(keep=everything, preserve_dtypes=False)


@dataclasses.dataclass(frozen=True)
class Interpreter:
    policy: Policy

    def __call__(self, fn: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        interpreter = Interpreter(keeping_all(self.policy)) if rounds_nothing.value else self
        with self.tracing(fn, args, kwargs) as (traced, call):
            return traced.finish(interpreter.results(traced, call))

    @contextlib.contextmanager
    def tracing(
        self, fn: Callable, args: tuple, kwargs: dict
    ) -> Iterator[tuple[Traced, MatmulGraph]]:
        """The float32 program of the call, and its graph."""
        dtype = self.policy.arithmetic.dtype
        rounds = dtype != jnp.float32 and not rounds_nothing.value
        multiple = float8.MULTIPLE if self.policy.arithmetic.in_float8 else 1
        with contextlib.ExitStack() as stack:

            def trace(kept: frozenset[str]) -> tuple[Traced, MatmulGraph]:
                stack.close()
                with (
                    downcast_to(dtype if rounds else None),
                    kept_attentions(kept),
                    wanted_multiple(multiple),
                ):
                    traced = stack.enter_context(tracing(fn, args, kwargs, upcast=True))
                    traced = attention.fused(traced, self.policy) if rounds else traced
                return traced, matmul_graph.of_function(traced)

            traced, call = trace(frozenset())
            # Only the whole program has the scopes and the arguments that `keep` is matched with.
            if kept := attention.fused_but_kept(call, self.policy.keep):
                traced, call = trace(kept)
            centred = attention.with_masked_keys_centred(traced, call) if rounds else traced
            yield centred, call if centred is traced else matmul_graph.of_function(centred)

    def results(self, traced: Traced, call: MatmulGraph | None = None) -> list[Any]:
        planned = plan.for_function(
            call or matmul_graph.of_function(traced), traced.inputs, self.policy
        )
        values = self.evaluate(traced.program, planned, traced.inputs)
        held = {id(var) for var, _ in planned.held}
        return [
            values.stored(x) if id(x) in held else values.as_traced(x)
            for x in jaxprs.bare(traced.program).outvars
        ]

    def evaluate(
        self, program: Program, planned: Plan, inputs: Sequence[Any], outer: Values | None = None
    ) -> Values:
        values, steps, held = (
            Values(program, inputs, outer),
            dict(planned.steps),
            dict(planned.held),
        )
        ending = {x.positions[-1]: x for x in planned.activations}
        for position, equation in enumerate(jaxprs.equations(program)):
            visit = _Visit(self, equation, values, steps.get(position), held)
            with jaxprs.in_place_of(equation):
                results = _HANDLERS[_kind(visit)](visit)
                if position in ending:
                    results = [activations.recomputed(ending[position], program, values, *results)]
                values.write(equation.outvars, results)
        return values

    def run(
        self,
        program: Program,
        planned: Plan,
        inputs: Sequence[Any],
        result_dtypes: Sequence[Wanted] = (),
        outer: Values | None = None,
    ) -> list[Any]:
        """Runs `program` as planned. By default its results have their traced dtypes."""
        values = self.evaluate(program, planned, inputs, outer)
        results = jaxprs.bare(program).outvars
        return _read(values, results, result_dtypes or [Width.TRACED] * len(results))

    def downcast(self, equation: Equation, operands: list[Any], decision: Decision) -> jax.Array:
        """Runs a matmul in 16 bits.

        `rounding_report` overrides this, to watch the matmuls and to switch them.
        """
        return matmuls.downcast(equation, operands, decision, self.policy.arithmetic)

    def rewritten(
        self, program: Program, planned: Plan, dtypes: tuple, results: tuple, saving: Saving | None
    ) -> Program:
        """`program` as planned, for inputs of other `dtypes`. `results` has those it returns."""

        def run(*inputs: Any) -> list[Any]:
            return self.run(program, planned, inputs, results)

        known = {} if self.policy.named else _REWRITTEN.setdefault(program, {})
        key = self.policy.arithmetic, planned, dtypes, results, saving
        if key not in known:
            # In a scan, XLA can't merge the two passes anyway.
            fn = run if saving is None else jax.checkpoint(run, prevent_cse=False, policy=saving)
            known[key] = jaxprs.traced_like(program, fn, dtypes)
        return known[key]


class _InnerCall(NamedTuple):
    """How an equation calls one of its programs."""

    operands: Sequence[int]  # the positions of the equation's operands that the program takes
    results: tuple[Wanted, ...]


def _read(values: Values, atoms: Sequence[Atom], dtypes: Sequence[Wanted]) -> list[Any]:
    def read(atom: Atom, wanted: Wanted) -> Any:
        if wanted is Width.TRACED:
            return values.as_traced(atom)
        stored = values.compact(atom)
        return stored if wanted is Width.STORED else cast(stored, wanted)

    return list(map(read, atoms, dtypes))


class _Visit(NamedTuple):
    """One equation of the program, with all that its handler needs."""

    interpreter: Interpreter
    equation: Equation
    values: Values
    planned: Any  # a Decision, an Inner, or None
    held: dict[Atom, Any]

    def as_traced(self) -> list[Any]:
        return list(map(self.values.as_traced, self.equation.invars))

    def compact(self) -> list[Any]:
        return list(map(self.values.compact, self.equation.invars))

    def loop_dtypes(self, results: Sequence[Atom]) -> tuple[Wanted, ...]:
        """What goes round a loop, or comes out of each branch, must have one dtype."""
        return tuple(self.held.get(x, Width.TRACED) for x in results)

    def enter(self, operand_dtypes: Sequence[Wanted], *inside: _InnerCall) -> list[Any]:
        """Runs the equation with each of its programs rewritten."""
        atoms = self.equation.invars
        operands = _read(self.values, atoms, operand_dtypes)
        dtypes = list(map(dtype_if_16_bits, operands, atoms))
        programs = [
            self.interpreter.rewritten(
                program, planned, tuple(dtypes[i] for i in taken), results, self.planned.saving
            )
            for program, planned, (taken, results) in zip(
                jaxprs.inner_programs(self.equation), self.planned.plans, inside
            )
        ]
        return jaxprs.with_programs(self.equation, operands, programs)


def _as_traced(visit: _Visit) -> list[Any]:
    return jaxprs.bind(visit.equation, visit.as_traced())


def _move(visit: _Visit) -> list[Any]:
    return jaxprs.bind(visit.equation, visit.compact())


def _replace_elements(visit: _Visit) -> list[Any]:
    """Updates an array that `preserve_dtypes` holds in 16 bits, and rounds only the new part."""
    dtype, atoms = visit.held[visit.equation.outvars[0]], visit.equation.invars
    wanted_dtypes = [dtype if jaxprs.dtype_of(x) == jnp.float32 else Width.STORED for x in atoms]
    operands = _read(visit.values, atoms, wanted_dtypes)
    if jaxprs.name(visit.equation) == "convert_element_type":
        return operands
    return jaxprs.bind(visit.equation, operands)


def _look_up(visit: _Visit) -> list[Any]:
    """A gather with float32's derivative. A TPU would copy a whole table to read it in float32."""
    if labels.picks_one_of_each_row(visit.equation):
        return [labels.picked(visit.equation, *visit.as_traced())]
    equation, (exact,) = visit.equation, _as_traced(visit)
    operands = list(map(visit.values.stored, equation.invars))
    fill = equation.params["fill_value"]
    fill_fits = fill is None or math.isnan(fill)
    if dtype_if_16_bits(operands[0], equation.invars[0]) is None or not fill_fits:
        return [exact]
    (rows,) = jaxprs.bind(equation, operands)
    return [straight_through(exact, rows.astype(exact.dtype))]


def _matmul(visit: _Visit) -> list[Any]:
    equation, (rule, is_marked, *_) = visit.equation, visit.planned
    if is_marked and rule in rules.UNCHANGED:
        return _as_traced(visit)
    with jax.named_scope(matmul_graph.MARK + rule):
        if rule in rules.UNCHANGED:
            return _as_traced(visit)
        if rule is rules.Rule.STEM and platforms.traced_for(visit.compact()) == "gpu":
            result = stems.run(equation, *visit.compact())
        elif rule in rules.IN_FLOAT32:
            result = matmuls.in_float32(equation, visit.as_traced())
        else:
            result = visit.interpreter.downcast(equation, visit.compact(), visit.planned)
    asked_for = jaxprs.dtype_of(equation.outvars[0])
    return [result if asked_for == jnp.float32 else result.astype(asked_for)]


def _stored(count: int) -> tuple[Wanted, ...]:
    return (Width.STORED,) * count


def _call(visit: _Visit) -> list[Any]:
    operands, results = len(visit.equation.invars), len(visit.equation.outvars)
    return visit.enter(_stored(operands), _InnerCall(range(operands), _stored(results)))


def _scan(visit: _Visit) -> list[Any]:
    operands, results = len(visit.equation.invars), len(visit.equation.outvars)
    constants, carries = jaxprs.scan_parts(visit.equation)
    carried = visit.loop_dtypes(visit.equation.outvars[:carries])
    # A constant enters in float32, as its gradient is a sum over the steps.
    of_constants = (Width.TRACED,) * constants
    body = _InnerCall(range(operands), carried + _stored(results - carries))
    return visit.enter(of_constants + carried + _stored(operands - constants - carries), body)


def _while(visit: _Visit) -> list[Any]:
    of_test, of_body = jaxprs.while_parts(visit.equation)
    positions = list(range(len(visit.equation.invars)))
    carried = visit.loop_dtypes(visit.equation.outvars)
    test = _InnerCall(positions[:of_test] + positions[of_test + of_body :], (Width.TRACED,))
    body = _InnerCall(positions[of_test:], carried)
    return visit.enter(_stored(of_test + of_body) + carried, test, body)


def _cond(visit: _Visit) -> list[Any]:
    operands = len(visit.equation.invars)
    branch = _InnerCall(range(1, operands), visit.loop_dtypes(visit.equation.outvars))
    return visit.enter(_stored(operands), *[branch] * len(visit.planned.plans))


def _shard_map(visit: _Visit) -> list[Any]:
    (program,), (planned,) = jaxprs.inner_programs(visit.equation), visit.planned.plans
    wanted_dtypes = visit.loop_dtypes(visit.equation.outvars)

    def body(*inputs: Any) -> list[Any]:
        return visit.interpreter.run(program, planned, inputs, wanted_dtypes)

    return calls.rebuilt(visit.equation, visit.compact(), [body])


def _custom(visit: _Visit) -> list[Any]:
    run = functools.partial(visit.interpreter.run, outer=visit.values)
    own_rules = derivatives.Autocast(visit.equation, visit.planned, run)
    results = calls.with_derivatives(visit.equation, own_rules, visit.as_traced())
    wanted_dtypes = visit.loop_dtypes(visit.equation.outvars)
    return [
        x if wanted is Width.TRACED else x.astype(wanted)
        for x, wanted in zip(results, wanted_dtypes)
    ]


_HANDLERS: dict[str | None, Callable[[_Visit], list[Any]]] = {
    "matmul": _matmul,
    "move": _move,
    "gather": _look_up,
    "replace": _replace_elements,
    "call": _call,
    "checkpoint": _call,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
    "custom_jvp": _custom,
    "custom_vjp": _custom,
    None: _as_traced,  # so a primitive that we don't know is never wrong, only slower
}
_KINDS = dict.fromkeys(jaxprs.MOVES, "move") | {"gather": "gather"}


def _kind(visit: _Visit) -> str | None:
    if isinstance(visit.planned, Decision):
        return "matmul"
    if isinstance(visit.planned, Inner):
        return jaxprs.call_kind(visit.equation)
    if visit.held and any(x in visit.held for x in visit.equation.outvars[:1]):
        return "replace"
    return _KINDS.get(jaxprs.name(visit.equation))
