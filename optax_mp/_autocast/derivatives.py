"""Functions with a custom derivative: the user's rule is kept, and runs under the autocast too."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from optax_mp._autocast import plan
from optax_mp._autocast.origins import Origin
from optax_mp._autocast.plan import Inner, Plan
from optax_mp._programs import calls, jaxprs
from optax_mp._programs.calls import Moving
from optax_mp._programs.jaxprs import Equation, Program
from optax_mp._programs.tracing import trace_pure

Origins = tuple[Origin, ...]


class Autocast(NamedTuple):
    """The `calls.Derivatives` of an equation."""

    equation: Equation
    planned: Inner
    run: Callable[[Program, Plan, Sequence], list]

    def _run_rule(self, rule: Callable, *args: Any, **changes: Any) -> tuple[Any, Origins]:
        """The rule's result, and the origins of its arrays."""
        traced = trace_pure(rule, args)
        surroundings = self.planned.surroundings
        assert surroundings is not None
        planned, origins = plan.for_rule(traced.program, surroundings._replace(**changes))
        return traced.finish(self.run(traced.program, planned, traced.inputs)), origins

    def primal(self, *operands: Any) -> list[Any]:
        return self.run(jaxprs.inner_programs(self.equation)[0], self.planned.plans[0], operands)

    def jvp(self, moving: Moving, primals: Sequence, tangents: Sequence) -> tuple[Any, Any]:
        rule = functools.partial(calls.own_jvp, self.equation, moving)
        return self._run_rule(rule, primals, tangents)[0]

    def forward(self, moving: Moving, primals: Sequence) -> tuple[Any, Any, Origins]:
        rule = functools.partial(calls.own_vjp, self.equation, moving)
        (results, pull_back), origins = self._run_rule(rule, primals)
        return results, pull_back, origins[len(results) :]

    def backward(self, moving: Moving, saved: Any, note: Origins, cotangents: list) -> Sequence:
        def rule(pull_back: Callable, cotangents: list) -> Any:
            return pull_back(cotangents)

        return self._run_rule(rule, saved, cotangents, operands=note, uses=())[0]
