"""Runs a float32 program again, as its plan says."""

import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_mp._autocast import (
    activations,
    attention,
    derivatives,
    float8,
    labels,
    matmuls,
    plan,
    rules,
    stems,
    survey,
)
from optax_mp._autocast.patterns import Patterns
from optax_mp._autocast.plan import Decision, Inner, Plan
from optax_mp._autocast.recompute import Saving
from optax_mp._autocast.rules import Policy
from optax_mp._autocast.survey import Survey
from optax_mp._autocast.values import Values, cast, dtype_if_16_bits
from optax_mp._core import platforms
from optax_mp._numerics.rounding import straight_through
from optax_mp._programs import calls, jaxprs
from optax_mp._programs.jaxprs import Atom, Equation, Program
from optax_mp._programs.precision import kept_attentions, lowered_to, wanted_multiple
from optax_mp._programs.tracing import Traced, tracing

# JAX knows a compiled program by its identity. With the same rewritten program each time, a `jit`
# or a `scan` under an autocast that is called eagerly compiles once.
_REWRITTEN: weakref.WeakKeyDictionary[Program, dict[tuple, Program]] = weakref.WeakKeyDictionary()
# True while `rounding_report` traces its reference, for the autocasts inside the function.
rounds_nothing = jax.make_user_context(False)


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
    def tracing(self, fn: Callable, args: tuple, kwargs: dict) -> Iterator[tuple[Traced, Survey]]:
        """The float32 program of the call, and its graph."""
        dtype = self.policy.arithmetic.dtype
        rounds = dtype != jnp.float32 and not rounds_nothing.value
        multiple = float8.MULTIPLE if self.policy.arithmetic.in_float8 else 1
        with contextlib.ExitStack() as stack:

            def trace(kept: frozenset[str]) -> tuple[Traced, Survey]:
                stack.close()
                with (
                    lowered_to(dtype if rounds else None),
                    kept_attentions(kept),
                    wanted_multiple(multiple),
                ):
                    traced = stack.enter_context(tracing(fn, args, kwargs, upcast=True))
                    traced = attention.fused(traced, self.policy) if rounds else traced
                return traced, survey.of_function(traced)

            traced, call = trace(frozenset())
            # Only the whole program has the scopes and the arguments that `keep` is matched with.
            if kept := attention.fused_but_kept(call, self.policy.keep):
                traced, call = trace(kept)
            centred = attention.with_masked_keys_centred(traced, call) if rounds else traced
            yield centred, call if centred is traced else survey.of_function(centred)

    def results(self, traced: Traced, call: Survey | None = None) -> list[Any]:
        planned = plan.for_function(call or survey.of_function(traced), traced.inputs, self.policy)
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
            step = _Step(self, equation, values, steps.get(position), held)
            with jaxprs.in_place_of(equation):
                results = _HANDLERS[_kind(step)](step)
                if position in ending:
                    results = [activations.recomputed(ending[position], program, values, *results)]
                values.write(equation.outvars, results)
        return values

    def run(
        self,
        program: Program,
        planned: Plan,
        inputs: Sequence[Any],
        may_be_compact: Sequence[bool] = (),
        outer: Values | None = None,
    ) -> list[Any]:
        """The results have their traced dtypes, but for those that `may_be_compact`."""
        values = self.evaluate(program, planned, inputs, outer)
        results = jaxprs.bare(program).outvars
        return _read(values, results, may_be_compact or [False] * len(results))

    def lowered(self, equation: Equation, operands: list[Any], decision: Decision) -> jax.Array:
        """`rounding_report` overrides this, to watch the matmuls and to switch them."""
        return matmuls.lowered(equation, operands, decision, self.policy.arithmetic)

    def rewritten(
        self, program: Program, planned: Plan, dtypes: tuple, results: tuple, saving: Saving | None
    ) -> Program:
        """`program` as planned, for inputs of other `dtypes`. `results` is as for `_read`."""

        def run(*inputs: Any) -> list[Any]:
            return self.run(program, planned, inputs, results)

        known = {} if self.policy.named else _REWRITTEN.setdefault(program, {})
        key = self.policy.arithmetic, planned, dtypes, results, saving
        if key not in known:
            # In a scan, XLA can't merge the two passes anyway.
            fn = run if saving is None else jax.checkpoint(run, prevent_cse=False, policy=saving)
            known[key] = jaxprs.traced_like(program, fn, dtypes)
        return known[key]


def _read(values: Values, atoms: Sequence[Atom], wanted_dtypes: Sequence[Any]) -> list[Any]:
    """Each wanted dtype is True for the value's own, False for its traced one, or a dtype."""

    def read(atom: Atom, wanted: Any) -> Any:
        if isinstance(wanted, bool):
            return values.compact(atom) if wanted else values.as_traced(atom)
        return cast(values.compact(atom), wanted)

    return list(map(read, atoms, wanted_dtypes))


class _Step(NamedTuple):
    """One equation, with all that its handler needs."""

    interpreter: Interpreter
    equation: Equation
    values: Values
    planned: Any  # a Decision, an Inner, or None
    held: dict[Atom, Any]

    def as_traced(self) -> list[Any]:
        return list(map(self.values.as_traced, self.equation.invars))

    def compact(self) -> list[Any]:
        return list(map(self.values.compact, self.equation.invars))

    def loop_dtypes(self, results: Sequence[Atom]) -> tuple:
        """What goes round a loop, or comes out of each branch, must have one dtype."""
        return tuple(self.held.get(x, False) for x in results)

    def enter(
        self, operand_dtypes: Sequence[Any], *inside: tuple[Sequence[int], tuple]
    ) -> list[Any]:
        """For each program, `inside` has its operands' positions and its results' dtypes."""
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


def _as_traced(step: _Step) -> list[Any]:
    return jaxprs.bind(step.equation, step.as_traced())


def _move(step: _Step) -> list[Any]:
    return jaxprs.bind(step.equation, step.compact())


def _replace_elements(step: _Step) -> list[Any]:
    """For `preserve_dtypes`. The new elements are rounded, and the others never leave 16 bits."""
    dtype, atoms = step.held[step.equation.outvars[0]], step.equation.invars
    wanted_dtypes = [dtype if jaxprs.dtype_of(x) == jnp.float32 else True for x in atoms]
    operands = _read(step.values, atoms, wanted_dtypes)
    if jaxprs.name(step.equation) == "convert_element_type":
        return operands
    return jaxprs.bind(step.equation, operands)


def _look_up(step: _Step) -> list[Any]:
    """A gather with float32's derivative. A TPU would copy a whole table to read it in float32."""
    if labels.picks_one_of_each_row(step.equation):
        return [labels.picked(step.equation, *step.as_traced())]
    equation, (exact,) = step.equation, _as_traced(step)
    operands = list(map(step.values.stored, equation.invars))
    fill = equation.params["fill_value"]
    fill_fits = fill is None or math.isnan(fill)
    if dtype_if_16_bits(operands[0], equation.invars[0]) is None or not fill_fits:
        return [exact]
    (rows,) = jaxprs.bind(equation, operands)
    return [straight_through(exact, rows.astype(exact.dtype))]


def _matmul(step: _Step) -> list[Any]:
    equation, (rule, is_marked, *_) = step.equation, step.planned
    if is_marked and rule in rules.UNCHANGED:
        return _as_traced(step)
    with jax.named_scope(survey.MARK + rule):
        if rule in rules.UNCHANGED:
            return _as_traced(step)
        if rule is rules.Rule.STEM and platforms.traced_for(step.compact()) == "gpu":
            result = stems.run(equation, *step.compact())
        elif rule in rules.IN_FLOAT32:
            result = matmuls.in_float32(equation, step.as_traced())
        else:
            result = step.interpreter.lowered(equation, step.compact(), step.planned)
    asked_for = jaxprs.dtype_of(equation.outvars[0])
    return [result if asked_for == jnp.float32 else result.astype(asked_for)]


def _call(step: _Step) -> list[Any]:
    operands, results = len(step.equation.invars), len(step.equation.outvars)
    return step.enter([True] * operands, (range(operands), (True,) * results))


def _scan(step: _Step) -> list[Any]:
    operands, results = len(step.equation.invars), len(step.equation.outvars)
    constants, carries = jaxprs.scan_parts(step.equation)
    carried = step.loop_dtypes(step.equation.outvars[:carries])
    # A constant enters in float32, as its gradient is a sum over the steps.
    wanted_dtypes = [False] * constants + list(carried) + [True] * (operands - constants - carries)
    return step.enter(wanted_dtypes, (range(operands), carried + (True,) * (results - carries)))


def _while(step: _Step) -> list[Any]:
    of_test, of_body = jaxprs.while_parts(step.equation)
    positions = list(range(len(step.equation.invars)))
    carried = step.loop_dtypes(step.equation.outvars)
    test = positions[:of_test] + positions[of_test + of_body :], (False,)
    body = positions[of_test:], carried
    return step.enter([True] * (of_test + of_body) + list(carried), test, body)


def _cond(step: _Step) -> list[Any]:
    operands = len(step.equation.invars)
    branch = range(1, operands), step.loop_dtypes(step.equation.outvars)
    return step.enter([True] * operands, *[branch] * len(step.planned.plans))


def _shard_map(step: _Step) -> list[Any]:
    (program,), (planned,) = jaxprs.inner_programs(step.equation), step.planned.plans
    wanted_dtypes = step.loop_dtypes(step.equation.outvars)

    def body(*inputs: Any) -> list[Any]:
        return step.interpreter.run(program, planned, inputs, wanted_dtypes)

    return calls.rebuilt(step.equation, step.compact(), [body])


def _custom(step: _Step) -> list[Any]:
    run = functools.partial(step.interpreter.run, outer=step.values)
    own_rules = derivatives.Autocast(step.equation, step.planned, run)
    results = calls.with_derivatives(step.equation, own_rules, step.as_traced())
    wanted_dtypes = step.loop_dtypes(step.equation.outvars)
    return [x if wanted is False else x.astype(wanted) for x, wanted in zip(results, wanted_dtypes)]


_HANDLERS: dict[str | None, Callable[[_Step], list[Any]]] = {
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


def _kind(step: _Step) -> str | None:
    if isinstance(step.planned, Decision):
        return "matmul"
    if isinstance(step.planned, Inner):
        return jaxprs.call_kind(step.equation)
    if step.held and any(x in step.held for x in step.equation.outvars[:1]):
        return "replace"
    return _KINDS.get(jaxprs.name(step.equation))
