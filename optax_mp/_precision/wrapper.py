"""The safe order in one piece: upcast, unscale, check, accumulate, step, round."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_mp._core import checks, search
from optax_mp._core.checks import Number
from optax_mp._core.trees import Leaves, PyTree, by_path, trainable
from optax_mp._formats.masters import MODES
from optax_mp._numerics.norms import Measured
from optax_mp._precision import accumulation, overflow
from optax_mp._precision.loss_scales import SCALERS, DynamicScaleState, unscale
from optax_mp._precision.master_step import Masters, MasterState


class MixedPrecisionState(NamedTuple):
    """The state of `mixed_precision`. A skip leaves `master_state` as it is."""

    master_state: MasterState
    scale_state: PyTree
    window_state: accumulation.WindowState | None
    grad_norm: jax.Array
    skipped_total: jax.Array
    skipped_in_a_row: jax.Array
    skipped_leaves: jax.Array


def _checked_scaler(loss_scale: Any) -> optax.GradientTransformationExtraArgs:
    if hasattr(loss_scale, "init"):
        state = jax.eval_shape(loss_scale.init, ())
        if isinstance(state.inner_state if hasattr(state, "hyperparams") else state, SCALERS):
            return loss_scale
    raise TypeError(
        "loss_scale must be what static_loss_scale(...) or dynamic_loss_scale(...) returns, but "
        f"got {loss_scale!r}. For a fixed scale, pass static_loss_scale(scale)."
    )


def _refuse_inner_scalers(inner_state: PyTree, has_scaler: bool) -> None:
    if search.find(inner_state, DynamicScaleState):
        raise ValueError(
            "A dynamic_loss_scale inside mixed_precision would be frozen by every skipped step, "
            "and never back off. Pass it as loss_scale= instead."
        )
    if has_scaler and search.find(inner_state, SCALERS):
        raise ValueError(
            "There are two loss scalers, one as loss_scale= and one inside the optimizer, so the "
            "gradients would be divided twice. Keep only loss_scale=."
        )


def _checked_seed(seed: Any) -> Any:
    checks.number("seed", seed, lambda x: 0 <= x < 2**32 and x.is_integer(), "in range(2**32)")
    return seed if isinstance(seed, jax.Array) else jnp.uint32.dtype.type(seed)


def mixed_precision(
    inner: optax.GradientTransformation,
    *,
    loss_scale: optax.GradientTransformation | None = None,
    master: str = "full",
    accumulate: int | None = None,
    axis_name: Hashable | None = None,
    seed: int = 0,
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` in float32 on unscaled gradients, and skips a step that overflows, exactly.

    A call overflows if a gradient is inf or NaN, if the unscaled norm is beyond float32, or if
    `update` is passed `found_overflow=True`. The weights, the masters and the state of `inner`
    then stay bit for bit. Make this the last link: a later one would change updates that the
    masters have already taken.

    Args:
        inner: The optimizer, with any clipping in front of it.
        loss_scale: What `static_loss_scale` or `dynamic_loss_scale` returns.
        master: "full" keeps a float32 copy of each 16-bit leaf. "remainder" keeps the same value
            in 16 more bits (bfloat16 only; float16 leaves keep a full copy). "stochastic" keeps
            nothing, and rounds without bias.
        accumulate: Run `inner` on every such call, on the mean of the finite gradients since the
            last. None is 1.
        axis_name: Under `pmap` or `shard_map`, the axis whose devices skip together. Gradients
            are not averaged.
        seed: Seeds stochastic rounding.

    Example:
        >>> tx = omp.mixed_precision(optax.sgd(0.5), loss_scale=omp.dynamic_loss_scale(8))
        >>> weights = jnp.ones(1, jnp.float16)
        >>> state = tx.init(weights)
        >>> for grad in (jnp.inf, 4.0):
        ...     updates, state = tx.update(jnp.full(1, grad, jnp.float16), state, weights)
        ...     weights = optax.apply_updates(weights, updates)
        ...     print(weights, omp.stats(state)["loss_scale"])
        [1.] 4.0
        [0.5] 4.0
    """
    masters = Masters(
        "mixed_precision",
        checks.transformation("inner", inner),
        checks.choice("master", master, MODES),
        _checked_seed(seed),
    )
    scaler = None if loss_scale is None else _checked_scaler(loss_scale)
    length = checks.count("accumulate", checks.static("accumulate", accumulate, 1))

    def init(params: PyTree) -> MixedPrecisionState:
        master_state = masters.init(params)
        _refuse_inner_scalers(master_state.inner_state, scaler is not None)
        return MixedPrecisionState(
            master_state,
            None if scaler is None else scaler.init(()),
            None if length == 1 else accumulation.empty(params),
            jnp.zeros((), jnp.float32),
            *empty_record(trainable(params)),
        )

    def update(
        grads: PyTree,
        state: MixedPrecisionState,
        params: PyTree = None,
        *,
        found_overflow: Number | None = None,
        **extra: Any,
    ) -> tuple[PyTree, MixedPrecisionState]:
        checks.state_type("mixed_precision", state, MixedPrecisionState)
        window, scale_state = state.window_state, state.scale_state
        if (scale_state is None, window is None) != (scaler is None, length == 1):
            raise ValueError(
                "The state was made with another loss_scale or accumulate. Call init again, or "
                "move the run with optax_mp.carry_over."
            )
        leaves = masters.checked(grads, state.master_state, params)
        scalers = search.find(scale_state, SCALERS)
        scale = scalers[0].loss_scale if scalers else jnp.float32(1)
        verdict = inspect(leaves, 1 / scale, found_overflow, axis_name)
        run = ~verdict.overflow
        if found_overflow is not None:
            extra["found_overflow"] = found_overflow
        if window is not None:
            window, run = accumulation.add(window, unscale(leaves, scale), run, length)

        def inputs() -> tuple[Leaves, dict[str, Any]]:
            if window is not None:
                return by_path(window.mean_gradient), extra
            unscaled = unscale(leaves, scale)
            measured = Measured(list(unscaled.values()), verdict.norm)
            return unscaled, extra | {"measured_norm": measured}

        updates, master_state = masters.update(inputs, state.master_state, params, run)
        if scaler is not None:  # given no gradients, it only moves the scale
            _, scale_state = scaler.update((), scale_state, (), found_overflow=verdict.overflow)
        norm = verdict.norm.value.astype(jnp.float32)
        if axis_name is not None:
            norm = jax.lax.pmax(jax.lax.stop_gradient(norm), axis_name)
        norm = jnp.where(verdict.overflow & jnp.isfinite(norm), jnp.inf, norm)
        record = record_overflow(
            verdict, state.skipped_total, state.skipped_in_a_row, state.skipped_leaves
        )
        return updates, MixedPrecisionState(master_state, scale_state, window, norm, *record)

    return optax.GradientTransformationExtraArgs(init, update)
