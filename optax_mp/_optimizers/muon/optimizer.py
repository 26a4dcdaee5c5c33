"""The whole Muon optimizer: Muon for hidden matrices, and AdamW for the rest."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from optax_mp._chains import following, protocol
from optax_mp._chains.protocol import Result, Step
from optax_mp._core import checks
from optax_mp._core.checks import Number
from optax_mp._core.stacks import StackedSpec
from optax_mp._core.trees import PyTree, by_path, map_named
from optax_mp._formats.moments import MomentsSpec
from optax_mp._numerics.iteration import Coefficients, Iteration
from optax_mp._optimizers import adam
from optax_mp._optimizers.descent import descend, on_upcast_leaves
from optax_mp._optimizers.muon.routes import (
    Router,
    Routes,
    RouteSpec,
    SplitSpec,
    pieces_of,
    refuse_doubts,
)
from optax_mp._optimizers.muon.transformations import MuonRule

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
    kernel_order: str | None = None,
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

    A matrix moves along its orthogonalized momentum. Vectors, embeddings and heads go to AdamW;
    `muon_routes` shows which leaf goes where.

    Args:
        learning_rate: Muon's rate: a number or a schedule.
        momentum: The decay rate of the momentum.
        nesterov: Whether to orthogonalize Nesterov's look-ahead, and not the momentum itself.
        weight_decay: Decoupled decay, for Muon's leaves alone.
        scale: The factor for a matrix's shape. "spectral" is `sqrt(max(1, out / in))`.
            "match_adamw" is `0.2 * sqrt(max(in, out))`, which suits AdamW's learning rates.
        normuon: Whether to even out the output units by a second moment with decay 0.95, as NorMuon
            does. Each matrix keeps its RMS.
        adamw: The optimizer for the rest. None is `adamw` with no decay and the same `moments`,
            at 0.015 times `learning_rate` for `scale="spectral"`, and at the same rate for
            "match_adamw".
        route: Overrides the default choice of optimizer. It maps a regular expression, searched in
            the leaf's path, to "muon", "adamw" or an `optax.contrib.MuonDimensionNumbers`. The
            first match wins. With "muon", the leading axes of a leaf that the defaults don't know
            are a batch.
        stacked: Maps a regular expression to the axes that are layers or experts: a number of
            leading ones, or a tuple. The default rules judge the other axes.
        kernel_order: "in_out" as Flax stores kernels, or "out_in" for `(out, in, window...)`, as
            Equinox and PyTorch do. None is "in_out", but refuses a matrix named `weight`.
        split: Maps a regular expression to the number of equal pieces, or their sizes, to cut a
            fused kernel's output axis into. Each is orthogonalized and scaled as a matrix of its
            own.
        cautious: Decays only the elements that the step moves towards zero anyway.
        weight_decay_mask: A tree of booleans like the parameters, or a function that returns one.
            Only the matrices marked True decay.
        eps: Added to the Frobenius norm of the momentum, so that a matrix with a tiny
            gradient takes a short step. None is 0. One with no gradient at all takes none.
        moments: How the momentum is stored: "float32", "bfloat16" or "int8", or the dtype of that
            name. "int8_columns" quantizes down the columns, which suits a TPU.
        steps: The number of Newton-Schulz steps. None is 5, or the length of a table of
            coefficients with several rows.
        coefficients: The polynomial `a x + b x³ + c x⁵` that each step applies to the singular
            values: "keller", "polar_express", or a row `(a, b, c)` for each step. The last row is
            used for any further steps.
        dtype: The dtype of the inputs of Newton-Schulz's matmuls. None is float32 on a CPU, float16
            on a GPU and bfloat16 on a TPU. float64 and complex matrices keep their own.

    Returns:
        An optax gradient transformation with float32 updates, for the whole tree of parameters.

    References:
        Jordan et al., Muon, 2024: <https://kellerjordan.github.io/posts/muon/>

        Li et al., NorMuon, 2025: <https://arxiv.org/abs/2510.05491>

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
        matrices = descend(rule.transformation(lambda _: pieces), rate, decay, mask, cautious)
        # As a function, since optax would call a tree of labels shaped like an Equinox model.
        return optax.partition({"muon": matrices, "adamw": rest}, lambda _: labels)

    def init(params: PyTree) -> PyTree:
        routes = router.routes(params)
        refuse_doubts(routes)
        return routed(params, routes).init(params)

    def update(step: Step) -> Result:
        checks.state_type("muon", step.state, optax.PartitionState)
        return protocol.run(routed(step.params, router.routes(step.params)).update, step)

    return on_upcast_leaves("muon", following.optimizer(init, update))
