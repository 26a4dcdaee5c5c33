"""Functions with a custom derivative: the user's rule is kept, and runs under the autocast too."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.custom_derivatives import SymbolicZero

from optax_mp._autocast import plan
from optax_mp._autocast.origins import Origin
from optax_mp._autocast.plan import Plan, Surroundings
from optax_mp._core import jaxprs
from optax_mp._core.jaxprs import Program
from optax_mp._tracing.arguments import trace_pure


class CustomCall(NamedTuple):
    original: Callable[[list], list]  # the call as it was traced, with the user's rule
    primal: Callable[..., list]  # its function alone, under the autocast
    surroundings: Surroundings
    run: Callable[[Program, Plan, list], list]

    def of_some(self, operands: Sequence[Any], moving: Sequence[bool]) -> tuple[Callable, tuple]:
        """`original` as a function of the `moving` operands, and those.

        JAX refuses a derivative by an array that the function closed over, and Equinox by one that
        its rule doesn't expect. So the rule is asked for no more than the caller asks.
        """

        def call(*chosen: Any) -> list:
            given = iter(chosen)
            return self.original([next(given) if on else x for x, on in zip(operands, moving)])

        return call, tuple(x for x, on in zip(operands, moving) if on)

    def run_rule(self, rule: Callable, *args: Any) -> tuple[Any, tuple[Origin, ...]]:
        """The rule's result, and the origins of its arrays."""
        traced = trace_pure(rule, args)
        planned, origins = plan.for_rule(traced.program, self.surroundings)
        return traced.finish(self.run(traced.program, planned, traced.inputs)), origins


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, SymbolicZero)


def with_custom_jvp(call: CustomCall, operands: list[Any]) -> list[Any]:
    def jvp(primals: tuple, tangents: tuple) -> Any:
        moving = [not _is_zero(x) for x in tangents]

        def rule(primals: tuple, tangents: tuple) -> Any:
            return jax.jvp(*call.of_some(primals, moving), tangents)

        return call.run_rule(rule, primals, tuple(x for x in tangents if not _is_zero(x)))[0]

    function = jax.custom_jvp(call.primal)
    function.defjvp(jvp, symbolic_zeros=True)
    return function(*operands)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Residuals:
    pull_back: Any
    moving: tuple[bool, ...] = dataclasses.field(metadata={"static": True})
    origins: tuple[Origin, ...] = dataclasses.field(metadata={"static": True})


def with_custom_vjp(call: CustomCall, operands: list[Any]) -> list[Any]:
    def forward(*primals: Any) -> tuple[list, _Residuals]:
        moving = tuple(x.perturbed for x in primals)

        def rule(primals: list) -> Any:
            function, chosen = call.of_some(primals, moving)
            return jax.vjp(function, *chosen)

        (results, pull_back), origins = call.run_rule(rule, [x.value for x in primals])
        return results, _Residuals(pull_back, moving, origins[len(results) :])

    def backward(residuals: _Residuals, cotangents: list) -> tuple:
        cotangents = [jaxprs.zeros_like(x) if _is_zero(x) else x for x in cotangents]
        surroundings = call.surroundings._replace(operands=residuals.origins, uses=())
        gradients, _ = call._replace(surroundings=surroundings).run_rule(
            lambda pull_back, cotangents: pull_back(cotangents), residuals.pull_back, cotangents
        )
        given = iter(gradients)
        return tuple(next(given) if on else None for on in residuals.moving)

    function = jax.custom_vjp(call.primal)
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function(*operands)
