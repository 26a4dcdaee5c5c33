"""Climbing the ladder of forms: an estimate says which are worth compiling."""

import functools
import math
from typing import Any, NamedTuple

import jax

from optax_mp._core.progress import Progress
from optax_mp._core.warn import quietly, warn
from optax_mp._programs import costs, liveness
from optax_mp._programs.graph import Call
from optax_mp._programs.tracing import is_array, tracing
from optax_mp._train_step import budgets, checkpoints, memory
from optax_mp._train_step.arguments import Signature
from optax_mp._train_step.budgets import Budget
from optax_mp._train_step.forms import Forms, Remedies
from optax_mp._train_step.plans import StepPlan, named

_SAFETY = 0.9  # no form that fits may be passed over, so the estimate must stay low
_LEAST_SEEN = 1 / 3  # of what a remedy saves, the estimate sees at least this part
_Form = tuple[Remedies, jax.stages.Compiled]


class Chosen(NamedTuple):
    plan: StepPlan
    compiled: jax.stages.Compiled  # of the donated arrays and the others
    guard: memory.Guard


class Search:
    def __init__(self, forms: Forms, signature: Signature, budget: Budget) -> None:
        self._forms, self._signature, self._budget = forms, signature, budget
        self._progress = Progress("train_step")
        self._warnings: dict[Remedies, list[str]] = {}
        self._peaks: dict[Remedies, float] = {}
        self._beyond_the_pinned_pool: list[float] = []  # what forms need that fit the device
        self._traced = functools.cache(self._trace)
        self._estimate = functools.cache(self._estimated)

    def _trace(self, remedies: Remedies) -> Any:
        signature, step = self._signature, self._forms.step(remedies)
        carried, others = signature.types[: signature.carried], signature.types[signature.carried :]

        def flat(carried: tuple, others: tuple) -> tuple:
            params, state, value = step(*signature.tree([*carried, *others]))
            results = tuple(filter(is_array, jax.tree.leaves((params, state))))
            if [(x.shape, x.dtype) for x in results] != [(x.shape, x.dtype) for x in carried]:
                raise TypeError(
                    "The optimizer changes the shapes or dtypes of its state, as optax's own do "
                    "with 16-bit weights. Put it inside mixed_precision."
                )
            return results, value

        self._progress.show(f"tracing {named(remedies)}")
        placed = tuple(x.sharding for x in carried), None
        with quietly() as self._warnings[remedies]:
            return jax.jit(flat, donate_argnums=0, out_shardings=placed).trace(carried, others)

    def _estimated(self, remedies: Remedies) -> float:
        temporaries = liveness.temporary_bytes(Call(self._traced(remedies).jaxpr))
        return self._signature.resident_bytes + _SAFETY * temporaries

    def _may_fit(self, remedies: Remedies) -> bool:
        estimate, limit = self._estimate(remedies), self._budget.bytes
        shortfalls = {x: peak - limit for x, peak in self._peaks.items() if peak < math.inf}
        return estimate <= limit and all(
            estimate <= self._estimate(x) - _LEAST_SEEN * excess for x, excess in shortfalls.items()
        )

    def _compiled(self, remedies: Remedies) -> jax.stages.Compiled | None:
        """None if it doesn't fit."""
        traced, compiled, peak, pinned = self._traced(remedies), None, math.inf, 0.0
        self._progress.show(f"compiling {named(remedies)}")
        try:
            compiled = traced.lower().compile()
            peak, pinned = costs.peak_bytes(compiled), memory.Needs.of(compiled).pinned
        except jax.errors.JaxRuntimeError as error:  # a TPU's compiler refuses what is too large
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
        peak, pinned = budgets.agreed(peak, max), budgets.agreed(pinned, max)
        if pinned > self._budget.pinned_bytes:
            self._beyond_the_pinned_pool += [pinned] * (peak <= self._budget.bytes)
            peak = math.inf
        self._peaks[remedies] = peak
        return compiled if peak <= self._budget.bytes and peak < math.inf else None

    def _loss(self) -> Call:
        params, _, batch, keywords = self._signature.tree(self._signature.types)
        own = {name: keywords[name] for name in self._forms.loss_keywords}
        with quietly(), tracing(self._forms.loss, (params, *batch), own, upcast=True) as traced:
            return Call(traced.program)

    def _pruned(self, remedies: Remedies, compiled: Any, ladder: list[Remedies]) -> _Form:
        """Without each remedy that the compiler shows to be needless, the slowest first."""
        for name in reversed(remedies):
            fewer = tuple(x for x in remedies if x != name)
            is_open = fewer in ladder and fewer not in self._peaks
            may_fit = is_open and self._estimate(fewer) <= self._budget.bytes
            if may_fit and (smaller := self._compiled(fewer)):
                remedies, compiled = fewer, smaller
        return remedies, compiled

    def _first_that_fits(self, ladder: list[Remedies]) -> _Form:
        for remedies in filter(self._may_fit, ladder):
            if compiled := self._compiled(remedies):
                return remedies, compiled
        # The estimate may have been wrong, and the error needs a figure.
        for remedies in dict.fromkeys([min(ladder, key=self._estimate), ladder[-1]]):
            if remedies not in self._peaks and (compiled := self._compiled(remedies)):
                return self._pruned(remedies, compiled, ladder)
        if self._beyond_the_pinned_pool:
            remedy = memory.pinned_remedy(
                min(self._beyond_the_pinned_pool), self._budget.pinned_bytes
            )
            raise ValueError(f"Only a step that offloads fits the device. {remedy}")
        raise self._budget.refusal(self._signature, min(self._peaks.values()))

    def run(self) -> Chosen:
        signature, limit = self._signature, self._budget.bytes
        if signature.resident_bytes > limit:
            raise self._budget.refusal(signature, None)
        with self._progress:
            self._traced(())  # a user's mistakes show best in the plain step
            loss = self._loss()
            has_a_host = all(x.platform != "cpu" for x in signature.devices)
            remedies, compiled = self._first_that_fits(self._forms.ladder(loss, has_a_host))
        for message in dict.fromkeys(self._warnings[remedies]):
            warn(message)
        scans = dict.fromkeys(x.source_line for x in loss.walk() if checkpoints.lacks_one(x))
        peak, code = int(self._peaks[remedies]), self._forms.code(remedies, list(scans))
        plan = StepPlan(remedies, peak, signature.resident_bytes, limit, self._peaks, code)
        return Chosen(plan, compiled, memory.Guard(memory.Needs.of(compiled), signature))
