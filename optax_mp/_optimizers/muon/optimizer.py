"""The whole Muon optimizer: Muon for hidden matrices, and AdamW for the rest."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from optax_mp._core import checks
from optax_mp._core.checks import Number
from optax_mp._core.trees import PyTree, by_path, map_named
from optax_mp._formats.moments import MomentsSpec
from optax_mp._numerics.iteration import Coefficients, Iteration
from optax_mp._optimizers import adam
from optax_mp._optimizers.descent import descend, on_wide_leaves
from optax_mp._optimizers.muon.links import MuonRule
from optax_mp._optimizers.muon.routes import (
    Router,
    Routes,
    RouteSpec,
    SplitSpec,
    StackedSpec,
    pieces_of,
    warn_of_doubts,
)

_ADAMW_RATE = {"spectral": 0.015, "match_adamw": 1.0}


def _following(rate: optax.ScalarOrSchedule, factor: float) -> optax.ScalarOrSchedule:
    return (lambda count: factor * rate(count)) if callable(rate) else factor * rate


def _for_any_part(mask: Any, params: PyTree) -> Callable[[PyTree], PyTree]:
    """A mask for all of `params`, as one for the part of them that a group is shown."""
    is_function = all(map(callable, jax.tree.leaves(mask)))  # an Equinox model is callable too
    flags = by_path(jax.tree.broadcast(mask(params) if is_function else mask, params))
    return lambda part: map_named(lambda path, _: flags[path], part)


def muon(
    learning_rate: optax.ScalarOrSchedule = 0.02,
    *,
    momentum: Number = 0.95,
    nesterov: bool = True,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    scale: str = "spectral",
    normuon: bool = False,
    adamw: optax.GradientTransformation | None = None,
    route: RouteSpec = None,
    stacked: StackedSpec = None,
    kernel_order: str = "in_out",
    split: SplitSpec = None,
    cautious: bool = False,
    weight_decay_mask: Any = None,
    eps: Number | None = None,
    moments: MomentsSpec = "float32",
    steps: int | None = None,
    coefficients: Coefficients = "keller",
    dtype: jax.typing.DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Muon for the hidden matrices, and AdamW for everything else.

    `muon_routes` shows which leaf goes where.

    Args:
        learning_rate: Muon's rate: a number or a schedule.
        momentum: As in `scale_by_muon`.
        nesterov: As in `scale_by_muon`.
        weight_decay: Decoupled decay, for Muon's leaves alone.
        scale: As in `scale_by_muon`.
        normuon: As in `scale_by_muon`.
        adamw: The optimizer for the rest. None is `adamw` with no decay and the same `moments`,
            at 0.015 times `learning_rate` for `scale="spectral"`, and at the same rate for
            "match_adamw".
        route: As in `muon_routes`.
        stacked: As in `muon_routes`.
        kernel_order: As in `muon_routes`.
        split: As in `muon_routes`.
        cautious: Decays only the elements that the step moves towards zero anyway.
        weight_decay_mask: A tree of booleans like the parameters, or a function that returns one.
            Only the matrices marked True decay.
        eps: Added to the Frobenius norm of the momentum, so that a matrix whose gradient stops
            comes to rest. None is 0.
        moments: As in `scale_by_adam`.
        steps: As in `newton_schulz`.
        coefficients: As in `newton_schulz`.
        dtype: As in `newton_schulz`.

    Examples:
        >>> params = {"bias": jnp.ones(2), "kernel": jnp.eye(2)}
        >>> tx = omp.muon(0.02)
        >>> print(f"{tx.update(params, tx.init(params), params)[0]['bias'][0]:.4f}")
        -0.0003
    """
    iteration = Iteration.checked(steps, coefficients, dtype, eps)
    rule = MuonRule.checked(momentum, nesterov, scale, normuon, moments, iteration)
    router = Router.checked(route, stacked, kernel_order, split)
    rate = checks.rate("learning_rate", learning_rate)
    decay = checks.rate("weight_decay", weight_decay)
    if adamw is None:
        adamw = adam.adamw(_following(rate, _ADAMW_RATE[scale]), weight_decay=0.0, moments=moments)
    rest = checks.transformation("adamw", adamw)

    def routed(params: PyTree, routes: Routes) -> optax.GradientTransformationExtraArgs:
        pieces = pieces_of(routes)
        labels = map_named(lambda path, _: "muon" if path in pieces else "adamw", params)
        mask = None if weight_decay_mask is None else _for_any_part(weight_decay_mask, params)
        matrices = descend(rule.link(lambda _: pieces), rate, decay, mask, cautious)
        # As a function, since optax would call a tree of labels shaped like an Equinox model.
        return optax.partition({"muon": matrices, "adamw": rest}, lambda _: labels)

    def init(params: PyTree) -> PyTree:
        routes = router.routes(params)
        warn_of_doubts(routes)
        return routed(params, routes).init(params)

    def update(grads: PyTree, state: PyTree, params: PyTree, **extra: Any) -> tuple[PyTree, PyTree]:
        checks.state_type("muon", state, optax.PartitionState)
        return routed(params, router.routes(params)).update(grads, state, params, **extra)

    return on_wide_leaves("muon", optax.GradientTransformationExtraArgs(init, update))
