"""Rebuilding a call, a loop or a custom derivative around other programs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax.custom_derivatives import SymbolicZero

from optax_mp._programs import jaxprs
from optax_mp._programs.jaxprs import Equation

Moving = tuple[int, ...]  # the positions of the operands that a derivative is taken by
# The body of one of these may close over values of the function around it.
CLOSURES = "scan", "checkpoint"
# A rewrite goes into these. It would have to follow a custom derivative into its rules.
ENTERED = "call", "checkpoint", "scan", "while", "cond", "shard_map"


def rebuilt(
    equation: Equation, operands: Sequence[Any], functions: Sequence[Callable], **changes: Any
) -> list[Any]:
    """The equation's results, with a function in place of each of its programs."""
    kind, given = jaxprs.call_kind(equation), equation.params
    if kind == "checkpoint":
        options = jaxprs.checkpoint_options(equation) | changes
        return jax.checkpoint(functions[0], **options)(*operands)
    if kind == "scan":
        constants, count = jaxprs.scan_parts(equation)

        def body(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
            results = functions[0](*operands[:constants], *carry, *rows)
            return results[:count], results[count:]

        start, stacks = operands[constants : constants + count], operands[constants + count :]
        options = {name: given[name] for name in ("length", "reverse", "unroll")}
        carry, stacked = jax.lax.scan(body, list(start), list(stacks), **options)
        return [*carry, *stacked]
    if kind == "shard_map":
        mapped = jax.shard_map(
            lambda *operands: tuple(functions[0](*operands)),
            mesh=given["mesh"],
            in_specs=tuple(given["in_specs"]),
            out_specs=tuple(given["out_specs"]),
            axis_names=given["newly_manual_axes"],
            check_vma=given["check_vma"],
        )
        return list(mapped(*operands))
    programs = map(jaxprs.traced_like, jaxprs.inner_programs(equation), functions)
    return jaxprs.with_programs(equation, operands, list(programs))


def _of_some(equation: Equation, operands: Sequence[Any], moving: Moving) -> Callable:
    """The equation as a function of only the operands that are differentiated.

    JAX refuses a derivative by an array that the function closed over, and Equinox by one that its
    rule doesn't expect. So a rule is asked for no more than the caller asks.
    """

    def function(*chosen: Any) -> list[Any]:
        replaced = dict(zip(moving, chosen))
        return jaxprs.bind(equation, [replaced.get(i, x) for i, x in enumerate(operands)])

    return function


def own_jvp(equation: Equation, moving: Moving, primals: Sequence, tangents: Sequence) -> Any:
    """The results and their tangents, by the user's rule."""
    chosen = [primals[index] for index in moving]
    return jax.jvp(_of_some(equation, primals, moving), chosen, list(tangents))


def own_vjp(equation: Equation, moving: Moving, primals: Sequence) -> Any:
    """The results and their pull-back, by the user's rule."""
    return jax.vjp(_of_some(equation, primals, moving), *(primals[index] for index in moving))


class Derivatives(Protocol):
    """A function and its rules. Tangents and gradients are those of the moving operands."""

    def primal(self, *operands: Any) -> list[Any]: ...

    def jvp(self, moving: Moving, primals: Sequence, tangents: Sequence) -> tuple[Any, Any]: ...

    def forward(self, moving: Moving, primals: Sequence) -> tuple[Any, Any, Any]:
        """The results, and for `backward` some arrays and a hashable note."""

    def backward(self, moving: Moving, saved: Any, note: Any, cotangents: list) -> Sequence: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Residuals:
    saved: Any
    note: Any = dataclasses.field(metadata={"static": True})
    moving: Moving = dataclasses.field(metadata={"static": True})


def with_derivatives(equation: Equation, rules: Derivatives, operands: Sequence[Any]) -> list[Any]:
    """A `custom_jvp` or a `custom_vjp`, as the equation is, with other rules."""

    def jvp(primals: tuple, tangents: tuple) -> Any:
        moving = tuple(i for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero))
        return rules.jvp(moving, primals, [tangents[index] for index in moving])

    def forward(*primals: Any) -> tuple[list, _Residuals]:
        moving = tuple(index for index, x in enumerate(primals) if x.perturbed)
        results, saved, note = rules.forward(moving, [x.value for x in primals])
        return results, _Residuals(saved, note, moving)

    def backward(residuals: _Residuals, cotangents: list) -> tuple:
        arrays = [jaxprs.zeros_like(x) if isinstance(x, SymbolicZero) else x for x in cotangents]
        gradients = rules.backward(residuals.moving, residuals.saved, residuals.note, arrays)
        return tuple(map(dict(zip(residuals.moving, gradients)).get, range(len(operands))))

    function: Any
    if jaxprs.call_kind(equation) == "custom_jvp":
        function = jax.custom_jvp(rules.primal)
        function.defjvp(jvp, symbolic_zeros=True)
    else:
        function = jax.custom_vjp(rules.primal)
        function.defvjp(forward, backward, symbolic_zeros=True)
    return function(*map(jax.numpy.asarray, operands))
