"""Clipping against the gradient norm's own running statistics."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_mp._chains import following
from optax_mp._chains.protocol import Result, Step
from optax_mp._clipping.limits import (
    ClipState,
    clip_by_global_norm,
    limit_globally,
    norm_of,
    record_clip,
    result_of,
)
from optax_mp._core import checks
from optax_mp._core.checks import Number
from optax_mp._core.sharding import varying_like
from optax_mp._core.state_arrays import Kind
from optax_mp._core.trees import PyTree
from optax_mp._core.updates import trainable
from optax_mp._numerics.norms import axis_norms

_LEAST_SPREAD = 0.05  # of the mean; without a floor, a steady norm would make every step a spike


class SpikeState(NamedTuple):
    """The state of `clip_spikes`. It holds a deviation, as a variance could overflow."""

    norm_mean: jax.Array
    norm_deviation: jax.Array
    norms_seen: jax.Array
    spikes_in_a_row: jax.Array
    clip_state: ClipState

    def kind(self) -> Kind:
        return Kind.CLIPPER


def _observe(state: SpikeState, norm: jax.Array, warm: jax.Array, decay: Number) -> SpikeState:
    """Adds a norm to the plain statistics of the warm-up, or to the moving ones after it."""
    seen = optax.safe_increment(state.norms_seen)
    weight = jnp.where(warm, 1 - jnp.asarray(decay, jnp.float32), 1 / seen.astype(jnp.float32))
    mean = (1 - weight) * state.norm_mean + weight * norm
    # The second case is Welford's update of the variance.
    fresh = jnp.where(warm, norm - mean, jnp.sqrt(1 - weight) * (norm - state.norm_mean))
    parts = jnp.stack([jnp.sqrt(1 - weight) * state.norm_deviation, jnp.sqrt(weight) * fresh])
    deviation = axis_norms(parts, (0,)).value[0]
    return state._replace(norm_mean=mean, norm_deviation=deviation, norms_seen=seen)


def clip_spikes(
    threshold: Number = 2.5, *, decay: Number = 0.97, warmup: int = 25
) -> optax.GradientTransformationExtraArgs:
    """Clips a global norm that is far above the recent ones, as ZClip does.

    With the moving mean μ and deviation σ of the norm, and `z = (norm - μ) / σ`, a step with
    `z > threshold` is clipped to the norm `μ + threshold² σ / z`. σ counts as at least 5% of μ.
    The statistics take the clipped norm, and never one that is zero or not finite.

    Args:
        threshold: How many deviations above the mean a spike starts.
        decay: The decay of the moving statistics.
        warmup: The steps that pass unclipped to start the statistics. As many spikes in a row
            are taken for a lasting rise, and start them again.

    Returns:
        An optax gradient transformation, whose state is a `SpikeState`. Its updates are in float32.

    References:
        Kumar et al., ZClip, 2025: <https://arxiv.org/abs/2504.02507>

    Examples:
        >>> tx = omp.clip_spikes(warmup=2)
        >>> state = tx.init(0.0)
        >>> for grad in (1.0, 3.0, 127.0):
        ...     update, state = tx.update(jnp.array(grad), state)
        >>> print(f"{update:.2f}")
        2.05
    """
    threshold = checks.number("threshold", threshold, lambda x: x > 0, "positive")
    decay, warmup = checks.decay_rate("decay", decay), checks.count("warmup", warmup)

    def init(params: PyTree) -> SpikeState:
        mean, deviation = jnp.zeros((), jnp.float32), jnp.zeros((), jnp.float32)
        seen, spikes = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
        state = SpikeState(mean, deviation, seen, spikes, clip_by_global_norm(0.0).init(params))
        return varying_like(state, trainable(params))

    def update(step: Step) -> Result:
        state = step.state
        checks.state_type("clip_spikes", state, SpikeState)
        measured = norm_of(step)
        norm = measured.value.astype(jnp.float32)
        mean = state.norm_mean
        warm = state.norms_seen >= warmup
        deviation = jnp.maximum(state.norm_deviation, _LEAST_SPREAD * mean)
        margin = jnp.asarray(threshold, jnp.float32) * deviation
        spike = warm & (norm - mean > margin)
        ratio = jnp.where(spike, margin, 0) / jnp.where(spike, norm - mean, 1)
        limit = jnp.where(spike, mean + margin * ratio, jnp.inf)
        clipped = limit_globally(trainable(step.grads), measured, limit)
        usable = jnp.isfinite(norm) & (norm > 0)
        new = _observe(state, jnp.where(spike, limit, jnp.where(usable, norm, 0)), warm, decay)
        spikes = jnp.where(spike, state.spikes_in_a_row + 1, 0)
        restart = spikes >= warmup
        new = new._replace(
            norms_seen=jnp.where(restart, 0, new.norms_seen),
            spikes_in_a_row=jnp.where(restart, 0, spikes),
        )
        new = optax.tree.where(usable, new, state)
        clip_state = record_clip(state.clip_state, measured, clipped.changed)
        return result_of(step, clipped, new._replace(clip_state=clip_state))

    return following.clipper(init, update)
