"""The whole Muon optimizer: Muon for hidden matrices, and AdamW for the rest."""

from typing import Any

import jax
import optax

from optax_mp._core import checks
from optax_mp._core.checks import Number
from optax_mp._core.trees import PyTree, map_named
from optax_mp._numerics.iteration import Coefficients
from optax_mp._optimizers import adam
from optax_mp._optimizers.descent import descend, on_wide_leaves
from optax_mp._optimizers.muon.links import MuonRule
from optax_mp._optimizers.muon.routes import RouteSpec, checked_spec, muon_routes

_ADAMW_RATE = {"spectral": 0.015, "match_adamw": 1.0}


def _following(rate: optax.ScalarOrSchedule, factor: float) -> optax.ScalarOrSchedule:
    return (lambda count: factor * rate(count)) if callable(rate) else factor * rate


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
    moments: str = "float32",
    steps: int | None = None,
    coefficients: Coefficients = "keller",
    dtype: jax.typing.DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Muon for the hidden matrices, and AdamW for everything else.

    `muon_routes` shows which leaf goes where. The arguments not listed here are those of
    `scale_by_muon`.

    Args:
        learning_rate: Muon's rate: a number or a schedule.
        weight_decay: Decoupled decay, for Muon's leaves alone.
        adamw: The optimizer for the rest. None is `adamw` with no decay and the same `moments`,
            at 0.015 times `learning_rate` for `scale="spectral"`, and at the same rate for
            "match_adamw".
        route: As in `muon_routes`.

    Example:
        >>> params = {"bias": jnp.ones(2), "kernel": jnp.eye(2)}
        >>> tx = omp.muon(0.02)
        >>> print(f"{tx.update(params, tx.init(params), params)[0]['bias'][0]:.4f}")
        -0.0003
    """
    rule = MuonRule.checked(momentum, nesterov, scale, normuon, moments, steps, coefficients, dtype)
    rate, route = checks.rate("learning_rate", learning_rate), checked_spec(route)
    decay = checks.rate("weight_decay", weight_decay)
    if adamw is None:
        adamw = adam.adamw(_following(rate, _ADAMW_RATE[scale]), weight_decay=0.0, moments=moments)
    rest = checks.transformation("adamw", adamw)

    def routed(params: PyTree) -> optax.GradientTransformationExtraArgs:
        folds = muon_routes(params, route).folds
        labels = map_named(lambda path, _: "muon" if path in folds else "adamw", params)
        matrices = descend(rule.link(lambda _: folds), rate, decay)
        # As a function, since optax would call a tree of labels shaped like an Equinox model.
        return optax.partition({"muon": matrices, "adamw": rest}, lambda _: labels)

    def update(grads: PyTree, state: PyTree, params: PyTree, **extra: Any) -> tuple[PyTree, PyTree]:
        checks.state_type("muon", state, optax.PartitionState)
        return routed(params).update(grads, state, params, **extra)

    whole = optax.GradientTransformationExtraArgs(
        lambda params: routed(params).init(params), update
    )
    return on_wide_leaves("muon", whole)
