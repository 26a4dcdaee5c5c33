"""Finding the fastest strategy that fits.

A cheap estimate says which candidates are worth compiling.
"""

import functools
import math
from typing import Any, NamedTuple, NoReturn

import jax

from optax_mp._core.progress import Progress
from optax_mp._core.trees import by_path
from optax_mp._core.warn import quietly, warn
from optax_mp._programs import costs, liveness
from optax_mp._programs.graph import Call
from optax_mp._programs.tracing import is_array, tracing
from optax_mp._saving.choosing import Choice
from optax_mp._train_step import budgets, checkpoints, memory, plans
from optax_mp._train_step.arguments import Signature
from optax_mp._train_step.budgets import Budget
from optax_mp._train_step.plans import StepPlan, named
from optax_mp._train_step.strategies import Remedies, StepBuilder, Strategy, has_large_matmuls

_SAFETY = 0.9  # no strategy that fits may be passed over, so the estimate must stay low
_LEAST_SEEN = 1 / 3  # of what a remedy saves, the estimate sees at least this part
_TRIES_TO_SAVE = 3
_SMALLER_BLOCKS, _SMALLEST_BLOCK = 8, 2**14


class Chosen(NamedTuple):
    plan: StepPlan
    guard: memory.Guard


class _Compiled(NamedTuple):
    strategy: Strategy
    program: jax.stages.Compiled | None  # None if the compiler or the pinned pool refuses it
    peak: float


class Search:
    """One search, for one size of block.

    `earlier_peak` is the least that a search with larger blocks has found.
    """

    def __init__(
        self,
        builder: StepBuilder,
        signature: Signature,
        budget: Budget,
        earlier_peak: float = math.inf,
    ) -> None:
        self._earlier_peak = earlier_peak
        self._builder, self._signature, self._budget = builder, signature, budget
        self._progress = Progress("train_step")
        self._warnings: dict[Strategy, list[str]] = {}
        self._choices: dict[Strategy, Choice] = {}
        self._peaks: dict[Remedies, float] = {}  # with nothing more saved
        self._beyond_the_pinned_pool: list[float] = []  # what strategies need that fit the device
        self._has_checkpoints = False
        self._traced = functools.cache(self._trace)
        self._estimate = functools.cache(self._estimated)

    def _may_save(self, remedies: Remedies) -> bool:
        """Whether to spend spare memory on saved matmuls.

        A step that needs the slower remedies has none to spare.
        """
        is_checkpointed = self._has_checkpoints or "checkpoint" in remedies
        has_a_limit = self._budget.bytes < math.inf
        return is_checkpointed and has_a_limit and {"checkpoint", "blockwise"}.issuperset(remedies)

    def _least(self, remedies: Remedies) -> Strategy:
        return Strategy(remedies, 0 if self._may_save(remedies) else None)

    def _trace(self, strategy: Strategy) -> Any:
        signature = self._signature
        step = self._builder.step(strategy, functools.partial(self._choices.__setitem__, strategy))
        carried, others = signature.types[: signature.carried], signature.types[signature.carried :]

        def flat(carried: tuple, others: tuple) -> tuple:
            given = signature.tree([*carried, *others])
            params, state, changes, value = step(*given)
            results = tuple(filter(is_array, jax.tree.leaves((params, state))))
            if [(x.shape, x.dtype) for x in results] != [(x.shape, x.dtype) for x in carried]:
                raise TypeError(
                    "The optimizer changes the shapes or dtypes of its state, as optax's own do "
                    "with 16-bit weights. Put it inside mixed_precision."
                )
            of_the_model = (path for path, x in by_path(given.model_state).items() if is_array(x))
            return results, tuple(map(changes.get, of_the_model)), value

        self._progress.show(f"tracing {named(strategy.remedies)}")
        returned = carried, others[: signature.of_the_model]
        placed = *(tuple(x.sharding for x in each) for each in returned), None
        with quietly() as self._warnings[strategy]:
            options = self._builder.compiler_options(strategy)
            jitted = jax.jit(flat, donate_argnums=0, out_shardings=placed, compiler_options=options)
            return jitted.trace(carried, others)

    def _estimated(self, remedies: Remedies) -> float:
        temporaries = liveness.temporary_bytes(Call(self._traced(self._least(remedies)).jaxpr))
        return self._signature.resident_bytes + _SAFETY * temporaries

    def _may_fit(self, remedies: Remedies) -> bool:
        estimate, limit = self._estimate(remedies), self._budget.bytes
        shortfalls = {x: peak - limit for x, peak in self._peaks.items() if peak < math.inf}
        return estimate <= limit and all(
            estimate <= self._estimate(x) - _LEAST_SEEN * excess for x, excess in shortfalls.items()
        )

    def _compiled(self, strategy: Strategy) -> _Compiled:
        traced, program, peak, pinned = self._traced(strategy), None, math.inf, 0.0
        self._progress.show(f"compiling {named(strategy.remedies)}")
        try:
            program = traced.lower().compile()
            peak, pinned = costs.peak_bytes(program), memory.Needs.of(program).pinned
        except jax.errors.JaxRuntimeError as error:  # a TPU's compiler refuses what is too large
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
        peak, pinned = budgets.agreed(peak, max), budgets.agreed(pinned, max)
        if pinned > self._budget.pinned_bytes:
            self._beyond_the_pinned_pool += [pinned] * (peak <= self._budget.bytes)
            peak = math.inf
        return _Compiled(strategy, program if peak < math.inf else None, peak)

    def _saving_all(self, remedies: Remedies) -> _Compiled | None:
        """The step that saves every matmul, if that fits.

        Where there seems to be room, it is compiled first, and mostly alone.
        """
        self._traced(least := self._least(remedies))
        added = sum(x.bytes for x in self._choices[least].recomputed)
        if not added or self._estimate(remedies) + added > self._budget.bytes_for_speed:
            return None
        found = self._compiled(Strategy(remedies, math.inf))
        return found if found.peak <= self._budget.bytes_for_speed else None

    def _saving_some(self, least: _Compiled) -> _Compiled:
        limit, candidates = self._budget.bytes_for_speed, self._choices[least.strategy].recomputed
        room = limit - least.peak
        for _ in range(_TRIES_TO_SAVE):
            if all(x.bytes > room for x in candidates):
                break
            found = self._compiled(
                strategy := least.strategy._replace(saved_bytes=math.floor(room))
            )
            if found.peak <= limit:
                return found
            # The compiler may have kept a second copy of what was saved, or a wider one.
            added = self._choices[strategy].added_bytes
            room = max(added - (found.peak - limit), added / 2)
        return least

    def _fitting(self, remedies: Remedies) -> _Compiled | None:
        may_save = self._may_save(remedies)
        if may_save and (found := self._saving_all(remedies)):
            return found
        least = self._compiled(self._least(remedies))
        self._peaks[remedies] = least.peak
        if least.program is None or least.peak > self._budget.bytes:
            return None
        return self._saving_some(least) if may_save else least

    def _loss(self) -> Call:
        params, _, of_the_model, batch, keywords = self._signature.tree(self._signature.types)
        own = {name: keywords[name] for name in self._builder.loss_keywords}
        loop = self._signature.loop
        loss = loop.loss(self._builder.loss, self._builder.has_aux)
        args = (params, of_the_model, *batch) if loop.is_mutable else (params, *batch)
        with quietly(), tracing(loss, args, own, upcast=True) as traced:
            return Call(traced.program)

    def _pruned(self, found: _Compiled, candidates: list[Remedies]) -> _Compiled:
        """The step without each remedy that the compiler shows to be needless, trying the slowest
        first.
        """
        for name in reversed(found.strategy.remedies):
            fewer = tuple(x for x in found.strategy.remedies if x != name)
            is_open = fewer in candidates and fewer not in self._peaks
            if is_open and self._estimate(fewer) <= self._budget.bytes:
                found = self._fitting(fewer) or found
        return found

    def _first_that_fits(self, candidates: list[Remedies]) -> _Compiled | None:
        for remedies in filter(self._may_fit, candidates):
            if found := self._fitting(remedies):
                return found
        # The estimate may have been wrong, and the error needs a figure.
        for remedies in dict.fromkeys([min(candidates, key=self._estimate), candidates[-1]]):
            if remedies not in self._peaks and (found := self._fitting(remedies)):
                return self._pruned(found, candidates)
        return None

    def _with_smaller_blocks(self, loss: Call) -> "Search | None":
        """A search that may succeed where this one has failed."""
        builder = self._builder._replace(block_bytes=self._builder.block_bytes // _SMALLER_BLOCKS)
        least = min(self._peaks.values())
        has_helped = least < self._earlier_peak - self._builder.block_bytes
        has_blocks = any("blockwise" in x for x in builder.candidates(loss, has_a_host=False))
        if builder.block_bytes < _SMALLEST_BLOCK or not (has_helped and has_blocks):
            return None
        return Search(builder, self._signature, self._budget, least)

    def _refuse(self) -> NoReturn:
        if needs := self._beyond_the_pinned_pool:
            remedy = memory.pinned_remedy(min(needs), self._budget.pinned_bytes)
            raise ValueError(f"Only a step that offloads fits the device. {remedy}")
        raise self._budget.refusal(self._signature, min(self._earlier_peak, *self._peaks.values()))

    def run(self) -> Chosen:
        signature, limit = self._signature, self._budget.bytes
        if signature.resident_bytes > limit:
            raise self._budget.refusal(signature, None)
        with self._progress:
            loss = self._loss()
            self._has_checkpoints = any(x.kind == "checkpoint" for x in loss.walk())
            self._builder = self._builder._replace(
                is_for_a_gpu=signature.target.platform == "gpu",
                has_large_matmuls=has_large_matmuls(loss),
            )
            self._traced(self._least(()))  # a user's mistakes show best in the plain step
            has_a_host = all(x.platform != "cpu" for x in signature.devices)
            found = self._first_that_fits(self._builder.candidates(loss, has_a_host))
        if found is None:
            smaller = self._with_smaller_blocks(loss)
            return smaller.run() if smaller else self._refuse()
        strategy, program, peak = found
        assert program is not None
        for message in dict.fromkeys(self._warnings[strategy]):
            warn(message)
        plan = StepPlan(
            remedies=strategy.remedies,
            peak_bytes=int(peak),
            resident_bytes=signature.resident_bytes,
            max_bytes=limit,
            tried=self._peaks | {strategy.remedies: peak},
            code=self._builder.code(strategy, checkpoints.places(loss)),
            recomputed=plans.recomputed(
                self._choices.get(strategy),
                self._has_checkpoints or "checkpoint" in strategy.remedies,
            ),
            compiled=program,
        )
        return Chosen(plan, memory.Guard(memory.Needs.of(program), signature))
