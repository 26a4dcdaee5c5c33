"""Runs a float32 program again, with its products in 16 bits.

A value is *narrow* if it has 16 bits where the program has float32. Products and 16-bit arguments
make narrow values. Moving data keeps them narrow, and everything else gets float32 back.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_mp._autocast import jaxprs
from optax_mp._autocast.arguments import trace
from optax_mp._autocast.jaxprs import Equation, Program
from optax_mp._autocast.products import KEPT_SCOPE, Policy
from optax_mp._numerics.rounding import straight_through

# These move elements, each to one place, and compute nothing. A lookup is not among them: it may
# read a row many times, and its derivative must sum those in float32.
_MOVES = {
    *("reshape", "transpose", "squeeze", "rev", "slice", "split"),
    *("copy", "name", "stop_gradient", "sharding_constraint", "reshard"),
}


def _is_narrow(value: Any, atom: Any) -> bool:
    return (
        getattr(atom.aval, "dtype", None) == jnp.float32 and jax.typeof(value).dtype.itemsize == 2
    )


def _as_traced(value: Any, atom: Any) -> Any:
    return lax.convert_element_type(value, jnp.float32) if _is_narrow(value, atom) else value


class _Values:
    def __init__(self, values: dict[Any, Any]) -> None:
        self.values = values
        self.widened: dict[Any, Any] = {}

    def stored(self, atom: Any) -> Any:
        return atom.val if jaxprs.is_literal(atom) else self.values[atom]

    def as_traced(self, atom: Any) -> Any:
        """Each value is widened once, so that its readers' gradients are summed in float32."""
        if jaxprs.is_literal(atom):
            return atom.val
        if atom not in self.widened:
            self.widened[atom] = _as_traced(self.values[atom], atom)
        return self.widened[atom]

    def read(self, atoms: Sequence[Any], may_be_narrow: Sequence[bool]) -> list[Any]:
        return [
            self.stored(x) if may else self.as_traced(x) for x, may in zip(atoms, may_be_narrow)
        ]


def _look_up(equation: Equation, values: _Values) -> jax.Array:
    """A gather with float32's derivative. A TPU would copy a whole table to read it in float32."""
    (wide,) = jaxprs.bind(equation, list(map(values.as_traced, equation.invars)))
    fill = equation.params["fill_value"]
    if fill is not None and not math.isnan(fill):  # it may not fit 16 bits
        return wide
    (narrow,) = jaxprs.bind(equation, list(map(values.stored, equation.invars)))
    return straight_through(wide, narrow.astype(wide.dtype))


@dataclasses.dataclass
class Interpreter:
    """For one call. A program that is met several times, such as a layer's, is rewritten once."""

    policy: Policy

    def __post_init__(self) -> None:
        self._has_products = functools.cache(self._look_for_products)
        self._rewritten = functools.cache(self._rewrite)

    def call(self, fn: Callable, *args: Any, **kwargs: Any) -> Any:
        traced = trace(fn, args, kwargs, widen=True)
        return traced.finish(self._run(traced.program, (), *traced.inputs))

    def _look_for_products(self, program: Program) -> bool:
        return any(map(self._matters, jaxprs.bare(program).eqns))

    def _matters(self, equation: Equation) -> bool:
        is_product = equation.primitive.name in jaxprs.PRODUCTS
        found = is_product or any(map(self._has_products, jaxprs.inner_programs(equation)))
        return found and KEPT_SCOPE not in jaxprs.scopes(equation)

    def _run(self, program: Program, narrow_results: Sequence[bool], *inputs: Any) -> list[Any]:
        """The results have their traced dtypes, but for those that `narrow_results` allows."""
        jaxpr = jaxprs.bare(program)
        values = _Values(jaxprs.constants(program) | dict(zip(jaxpr.invars, inputs)))
        for equation in jaxpr.eqns:
            with jaxprs.in_place_of(equation):
                values.values.update(zip(equation.outvars, self._evaluate(equation, values)))
        return values.read(jaxpr.outvars, narrow_results or [False] * len(jaxpr.outvars))

    def _evaluate(self, equation: Equation, values: _Values) -> list[Any]:
        name, atoms = equation.primitive.name, equation.invars
        if name in _MOVES:
            return jaxprs.bind(equation, list(map(values.stored, atoms)))
        if name == "gather" and _is_narrow(values.stored(atoms[0]), atoms[0]):
            return [_look_up(equation, values)]
        if self._matters(equation):
            if name in jaxprs.PRODUCTS and self.policy.lowers(equation):
                return [self.policy.product(equation, *map(values.stored, atoms))]
            if name in jaxprs.PROGRAMS:
                return self._enter(equation, values)
            if name == "shard_map":
                body = functools.partial(self._run, equation.params["jaxpr"], ())
                return jaxprs.shard_mapped(equation, body)(*map(values.stored, atoms))
            if name in ("custom_jvp_call", "custom_vjp_call"):
                return self._with_its_rule(equation, list(map(values.as_traced, atoms)))
        return jaxprs.bind(equation, list(map(values.as_traced, atoms)))

    def _rewrite(self, program: Program, dtypes: tuple, narrow_results: tuple) -> Program:
        dtypes = dtypes or (None,) * len(jaxprs.bare(program).invars)
        return jaxprs.traced_like(
            program, functools.partial(self._run, program, narrow_results), dtypes
        )

    def _enter(self, equation: Equation, values: _Values) -> list[Any]:
        name, atoms = equation.primitive.name, equation.invars
        if name in ("while", "cond"):
            # What goes round, or comes out of each branch, keeps its type.
            given = {key: equation.params[key] for key in jaxprs.PROGRAMS[name]}
            programs = jax.tree.map(lambda program: self._rewritten(program, (), ()), given)
            return jaxprs.bind(equation, list(map(values.as_traced, atoms)), **programs)
        program = equation.params["jaxpr"]
        inner = jaxprs.bare(program)

        def may_be_narrow(outside: Sequence[Any], inside: Sequence[Any]) -> tuple[bool, ...]:
            # Of a scan's, only the stacked ones. Its constants' gradients are sums over its steps.
            return tuple(
                name != "scan" or x.aval.ndim > y.aval.ndim for x, y in zip(outside, inside)
            )

        operands = values.read(atoms, may_be_narrow(atoms, inner.invars))
        dtypes = tuple(x.dtype if _is_narrow(x, atom) else None for x, atom in zip(operands, atoms))
        results = may_be_narrow(equation.outvars, inner.outvars)
        return jaxprs.bind(equation, operands, jaxpr=self._rewritten(program, dtypes, results))

    def _with_its_rule(self, equation: Equation, operands: list[Any]) -> list[Any]:
        """A function with a custom derivative, whose rule runs under the same policy."""

        def original(*operands: Any) -> list[Any]:
            return jaxprs.bind(equation, operands)

        def primal(*operands: Any) -> list[Any]:
            return self._run(equation.params["call_jaxpr"], (), *operands)

        # The rules run later, perhaps in another trace, so they get an interpreter of their own.
        def under_policy(fn: Callable, *args: Any) -> Any:
            traced = trace(fn, args, {}, widen=False)
            return traced.finish(Interpreter(self.policy)._run(traced.program, (), *traced.inputs))

        if equation.primitive.name == "custom_jvp_call":
            with_jvp = jax.custom_jvp(primal)
            with_jvp.defjvp(functools.partial(under_policy, functools.partial(jax.jvp, original)))
            return with_jvp(*operands)
        with_vjp = jax.custom_vjp(primal)
        with_vjp.defvjp(
            functools.partial(under_policy, functools.partial(jax.vjp, original)),
            functools.partial(under_policy, lambda pull_back, cotangents: pull_back(cotangents)),
        )
        return with_vjp(*operands)
