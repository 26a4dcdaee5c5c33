"""`rounding_report`: its checks, and the order of its work."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_mp._autocast import plan, rules
from optax_mp._autocast.interpreter import Interpreter, rounds_nothing
from optax_mp._autocast.matmul_graph import MatmulGraph
from optax_mp._autocast.rules import Policy
from optax_mp._core.dtypes import is_inexact, is_traced
from optax_mp._core.progress import Progress
from optax_mp._programs import jaxprs
from optax_mp._programs.tracing import Traced, tracing
from optax_mp._programs.wrappers import wrapper_of
from optax_mp._reports.rounding.groups import Catalogue
from optax_mp._reports.rounding.result import RoundingReport
from optax_mp._reports.rounding.rows import Ranges, Row
from optax_mp._reports.rounding.runs import Runs
from optax_mp._reports.rounding.search import names_to_keep, usual_trials

_HEADROOM = 4  # a layer whose values are this close to overflow stays with its kept group
# The search aims at these shares of the tolerance: at the second, if the real run misses.
_MARGINS = 0.9, 0.25


def _check_call(traced: Traced, gradients: bool) -> None:
    if any(isinstance(x, jax.ShapeDtypeStruct) or is_traced(x) for x in traced.inputs):
        raise TypeError(
            "rounding_report runs the model, but got shapes without values. Pass real weights and "
            "a real batch, outside jit and grad. precision_report works from shapes alone."
        )
    results = jaxprs.bare(traced.program).outvars[: len(traced.result_paths)]
    if not any(is_inexact(x.aval) for x in results):
        raise TypeError(
            "fn returns no floating-point array, so there is no error to measure. Return the loss "
            "or the logits; for an argmax, the values that it selects."
        )
    if gradients and not any(is_inexact(traced.inputs[i]) for i in traced.first_argument):
        raise TypeError(
            "gradients=True differentiates by the first positional argument, which has no "
            "floating-point array. Pass the weights first."
        )


def _check_callbacks() -> None:
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError:
        raise RuntimeError(
            "rounding_report switches the matmuls by callbacks, which need JAX's CPU back end. Add "
            "it after your accelerator, as in JAX_PLATFORMS=cuda,cpu."
        ) from None


def _catalogue(call: MatmulGraph, policy: Policy) -> Catalogue:
    decided = plan.rules_of(call, policy)
    downcast = [matmul for matmul, rule in decided.items() if rule in rules.DOWNCAST]
    return Catalogue(downcast, sum(x.operations for x in call.matmuls))


class _Investigation:
    """The trials, and what they have shown so far."""

    def __init__(self, runs: Runs, catalogue: Catalogue, tolerance: float, dtype: Any) -> None:
        self._runs, self._catalogue, self._tolerance, self._dtype = (
            runs,
            catalogue,
            tolerance,
            dtype,
        )
        self._errors_alone: list[float] = []
        self._trials: dict[frozenset[str], float] = {frozenset(): runs.error.size}  # by names kept
        self._kept: frozenset[str] = frozenset()
        self._remaining = runs.error.size

    def _ranges(self, matmuls: set) -> Ranges:
        return Ranges.joined([self._runs.ranges[x] for x in matmuls if x in self._runs.ranges])

    def try_each_group(self, progress: Progress) -> None:
        for group in progress.counting(self._catalogue.groups, "group"):
            self._errors_alone.append(self._runs.error_with_downcast(group.matmuls))

    def search(self, progress: Progress) -> None:
        catalogue, tolerance = self._catalogue, self._tolerance

        def error_keeping(names: frozenset[str]) -> float:
            if names not in self._trials:
                left = max(usual_trials(len(catalogue.groups)) - len(self._trials), 1)
                progress.show(f"a trial with {len(names)} names kept", runs_left=left)
                downcast = catalogue.matmuls - catalogue.selected_by(names)
                self._trials[names] = self._runs.error_with_downcast(downcast)
            return self._trials[names]

        members = {name: x for group in catalogue.groups for name, x in group.members.items()}
        limit = float(jnp.finfo(self._dtype).max) / _HEADROOM
        near_overflow = {
            name for name, x in members.items() if max(y.greatest for y in self._ranges(x)) > limit
        }
        for margin in _MARGINS:
            if self._remaining <= tolerance or math.isinf(
                floor := error_keeping(frozenset(members))
            ):
                break
            goal = margin * tolerance if floor <= tolerance else 2 * floor
            kept = names_to_keep(
                catalogue,
                self._errors_alone,
                near_overflow,
                lambda names, goal=goal: error_keeping(names) <= goal,  # type: ignore[misc]
            )
            progress.show("checking the patterns")
            self._kept, self._remaining = kept, self._runs.error_with_kept(catalogue.patterns(kept))

    def settle_for_the_best_trial(self) -> None:
        def cost(names: frozenset[str]) -> float:
            return self._catalogue.share(self._catalogue.selected_by(names))

        if sound := [names for names, error in self._trials.items() if error <= self._tolerance]:
            self._kept = min(sound, key=cost)
            self._remaining = self._trials[self._kept]

    def report(self, interrupted: bool) -> RoundingReport:
        catalogue, selected = self._catalogue, self._catalogue.selected_by(self._kept)
        rows = [
            Row(
                name=catalogue.label(group),
                layers=len(group.members),
                kept=sum(x <= selected for x in group.members.values()),
                share=catalogue.share(group.matmuls),
                error=alone,
                ranges=self._ranges(group.matmuls),
            )
            for group, alone in zip(catalogue.groups, self._errors_alone)
        ]
        return RoundingReport(
            error=self._runs.error.size,
            worst=self._runs.error.where,
            keep=catalogue.patterns(self._kept),
            error_with_keep=self._remaining,
            share_with_keep=catalogue.share(catalogue.matmuls - selected),
            tolerance=self._tolerance,
            dtype=self._dtype,
            groups=sorted(rows, key=lambda row: row.error, reverse=True),
            interrupted=interrupted,
        )


def rounding_report(
    fn: Callable, /, *args: Any, tolerance: float = 0.01, gradients: bool = False, **kwargs: Any
) -> RoundingReport:
    """Runs an autocast beside float32 on one batch, and finds the matmuls that need float32.

    It downcasts each group of like matmuls alone, and searches for the cheapest set to keep. All
    trials are runs of one compiled program. Its progress and the time left go to stderr. After an
    interrupt it returns what it has found.

    Args:
        fn: What `autocast` returned, without a `jit` around it.
        *args: Its arguments: real weights and a real batch. They are left as they were.
        tolerance: The greatest error that counts as sound. Each floating-point result is judged on
            its own: by its distance from float32's, over its norm. Masked elements don't count.
        gradients: Whether each leaf's gradient, in the first argument, must be within `tolerance`
            too. It is that of the first result if that is a scalar, and otherwise of a fixed random
            sum of the results. In float16, let `fn` multiply its loss by your loss scale.
        **kwargs: Its keyword arguments.

    Returns:
        A `RoundingReport`, which prints as a table. Pass its `keep` to `autocast`.

    Examples:
        >>> def model(params, x):
        ...     return jnp.log(x @ params["large"]) @ params["small"]
        >>> params = {"large": jnp.full((16, 16), 5000.0), "small": jnp.eye(16)}
        >>> x = jnp.ones((16, 16))
        >>> report = omp.rounding_report(omp.autocast(model, jnp.float16), params, x)
        >>> report.error, report.keep
        (inf, ['^large$'])
    """
    wrapper = wrapper_of(fn)
    if wrapper is None or not isinstance(wrapper.run, Interpreter):
        raise TypeError(
            f"fn must be what optax_mp.autocast returned, but got {fn!r}. Pass "
            "autocast(loss, dtype) itself, with no jit, grad or partial around it."
        )
    if not tolerance > 0:
        raise ValueError(f"tolerance must be positive, such as 0.01 for 1%, but got {tolerance}.")
    # A kernel would hide its matmuls, and round them in the float32 run too.
    policy = wrapper.run.policy._replace(kernel=None)
    with Interpreter(policy).tracing(wrapper.fn, args, kwargs) as (traced, call):
        _check_call(traced, gradients)
    _check_callbacks()
    reference = traced
    if any(matmul.marks for matmul in call.matmuls):
        with rounds_nothing(True), tracing(wrapper.fn, args, kwargs, upcast=True) as inner_off:
            reference = inner_off
    with Progress("rounding_report") as progress:
        progress.show("compiling, and the float32 run")
        runs = Runs(traced, reference, policy, gradients)
        found = _Investigation(runs, _catalogue(call, policy), tolerance, policy.arithmetic.dtype)
        try:
            found.try_each_group(progress)
            found.search(progress)
        except KeyboardInterrupt:
            found.settle_for_the_best_trial()
            return found.report(interrupted=True)
    return found.report(interrupted=False)
