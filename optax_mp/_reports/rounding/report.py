"""`rounding_report`: its checks, and the order of its work."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_mp._autocast import rules
from optax_mp._autocast.arguments import Traced, tracing
from optax_mp._autocast.interpreter import Interpreter
from optax_mp._autocast.rules import Policy
from optax_mp._autocast.wrappers import wrapper_of
from optax_mp._core import jaxprs
from optax_mp._core.dtypes import is_inexact, is_traced
from optax_mp._reports.rounding.groups import Catalogue
from optax_mp._reports.rounding.progress import Progress
from optax_mp._reports.rounding.result import RoundingReport, Row
from optax_mp._reports.rounding.runs import Outcome, Ranges, Runs
from optax_mp._reports.rounding.search import names_to_keep

_HEADROOM = 4  # a layer whose values are this close to overflow stays with its kept group
# The search aims at these shares of the tolerance: at the second, if the real run misses.
_MARGINS = 0.9, 0.25


def _check_call(traced: Traced, gradients: bool) -> None:
    if any(isinstance(x, jax.ShapeDtypeStruct) or is_traced(x) for x in traced.inputs):
        raise TypeError(
            "rounding_report runs the model, but got shapes without values. Pass real weights and "
            "a real batch, outside jit and grad. precision_report works from shapes alone."
        )
    results = jaxprs.bare(traced.program).outvars[: traced.results]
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


def _check_finite(expected: Outcome) -> None:
    for what, arrays in zip(("result", "gradient"), expected):
        if not all(jnp.isfinite(x).all() for x in arrays):
            raise ValueError(
                f"The {what} is not finite in float32 either, so rounding is not the cause. Look "
                "for an inf or a NaN in the weights and the batch, or a masked -inf among the "
                "results; jax.debug_nans on the function without autocast finds the operation."
            )


def _catalogue(traced: Traced, policy: Policy) -> Catalogue:
    call = traced.graph()
    decided = rules.decide(call.matmuls, rules.before_a_choice(call.compared), policy)
    lowered = [matmul for matmul, rule in decided.items() if rule in rules.LOWERED]
    return Catalogue(lowered, sum(x.operations for x in call.matmuls))


def _investigate(
    runs: Runs, catalogue: Catalogue, dtype: Any, tolerance: float, progress: Progress
) -> RoundingReport:
    def ranges(matmuls: set) -> Ranges:
        return Ranges.joined([runs.ranges[x] for x in matmuls if x in runs.ranges])

    @functools.cache
    def error_keeping(names: frozenset[str]) -> float:
        progress.show(f"a trial with {len(names)} names kept")
        return runs.error_with_lowered(catalogue.matmuls - catalogue.selected_by(names))

    error, errors_alone = error_keeping(frozenset()), []
    for count, group in enumerate(catalogue.groups, 1):
        progress.show(f"group {count} of {len(catalogue.groups)}")
        errors_alone.append(runs.error_with_lowered(group.matmuls))

    members = {name: x for group in catalogue.groups for name, x in group.members.items()}
    limit = float(jnp.finfo(dtype).max) / _HEADROOM
    near_overflow = {n for n, x in members.items() if max(y.greatest for y in ranges(x)) > limit}
    kept: frozenset[str] = frozenset()
    remaining = error
    for margin in _MARGINS:
        if remaining <= tolerance or math.isinf(floor := error_keeping(frozenset(members))):
            break
        goal = margin * tolerance if floor <= tolerance else 2 * floor
        kept = names_to_keep(
            catalogue,
            errors_alone,
            near_overflow,
            lambda names, goal=goal: error_keeping(names) <= goal,  # type: ignore[misc]
        )
        progress.show("checking the patterns")
        remaining = runs.error_with_kept(catalogue.patterns(kept))

    selected = catalogue.selected_by(kept)
    rows = [
        Row(
            name=catalogue.label(group),
            layers=len(group.members),
            kept=sum(x <= selected for x in group.members.values()),
            share=catalogue.share(group.matmuls),
            error=alone,
            ranges=ranges(group.matmuls),
        )
        for group, alone in zip(catalogue.groups, errors_alone)
    ]
    rows.sort(key=lambda row: row.error, reverse=True)
    share = catalogue.share(catalogue.matmuls - selected)
    return RoundingReport(error, catalogue.patterns(kept), remaining, share, tolerance, dtype, rows)


def rounding_report(
    fn: Callable, /, *args: Any, tolerance: float = 0.01, gradients: bool = False, **kwargs: Any
) -> RoundingReport:
    """Runs an autocast beside float32 on one batch, and finds the matmuls that need float32.

    It lowers each group of like matmuls alone, and then searches for the cheapest set to keep. All
    trials are runs of one compiled program. Its progress goes to stderr.

    Args:
        fn: What `autocast` returned, without a `jit` around it.
        *args: Its arguments: real weights and a real batch. They are left as they were.
        tolerance: The greatest error that counts as sound: the distance of all floating-point
            results from float32's, over their norm.
        gradients: Whether the gradient by the first argument must be within `tolerance` too. It is
            that of the scalar results or, with none, of a fixed random sum of the results. In
            float16, let `fn` multiply its loss by your loss scale.
        **kwargs: Its keyword arguments.

    Returns:
        A `RoundingReport`, which prints as a table. Pass its `keep` to `autocast`.

    Examples:
        >>> def model(params, x):
        ...     return jnp.log(x @ params["large"]) @ params["small"]
        >>> params = {"large": jnp.full((16, 16), 5000.0), "small": jnp.eye(16)}
        >>> report = omp.rounding_report(omp.autocast(model, jnp.float16), params, jnp.ones(16))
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
    policy = wrapper.run.policy
    with tracing(wrapper.fn, args, kwargs, upcast=True) as traced:
        _check_call(traced, gradients)
    with Progress("rounding_report") as progress:
        progress.show("the float32 run")
        runs = Runs(traced, policy, gradients)
        _check_finite(runs.expected)
        catalogue = _catalogue(traced, policy)
        return _investigate(runs, catalogue, policy.arithmetic.dtype, tolerance, progress)
