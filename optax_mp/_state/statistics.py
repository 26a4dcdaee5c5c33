"""The numbers to log."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_mp._clipping.limits import ClipState
from optax_mp._core import search
from optax_mp._core.trees import PyTree, unboxed
from optax_mp._precision.loss_scales import DynamicScaleState
from optax_mp._precision.wrapper import MixedPrecisionState
from optax_mp._state import wiring


class Skips(NamedTuple):
    total: jax.Array
    in_a_row: jax.Array


def skips(state: PyTree) -> Skips | None:
    """The greatest counts among the wrappers and the dynamic scaler, if there are any."""
    wrappers = search.find(state, MixedPrecisionState)
    counts = [(s.skipped_total, s.skipped_in_a_row) for s in wrappers]
    counts += [
        (s.overflows_total, s.overflows_in_a_row) for s in search.find(state, DynamicScaleState)
    ]
    if not counts:
        return None
    return Skips(*(functools.reduce(jnp.maximum, map(unboxed, column)) for column in zip(*counts)))


def stats(state: Any) -> dict[str, jax.Array]:
    """Scalars that describe the last call, under `jit` too. Only the keys that apply are there.

    `loss_scale` is the scale for the next loss. `skipped`, `skipped_total` and
    `skipped_in_a_row` count overflows. `grad_norm` is the unscaled global norm as
    `mixed_precision` measured it, or else the norm of the first clipper's input. `clipped` tells
    whether a clipper changed the gradient, and `clipped_total` sums the clippers' counts.

    Args:
        state: An optimizer state, a Flax `TrainState` or an `nnx.Optimizer`.

    Example:
        >>> tx, grads = omp.clip_by_global_norm(1.0), jnp.array([3.0, 4.0])
        >>> {k: v.item() for k, v in omp.stats(tx.update(grads, tx.init(grads))[1]).items()}
        {'grad_norm': 5.0, 'clipped': True, 'clipped_total': 1}
    """
    state, found = search.optimizer_state(state), {}
    if (scale := wiring.loss_scale(state)) is not None:
        found["loss_scale"] = scale
    if (counts := skips(state)) is not None:
        found["skipped"] = counts.in_a_row > 0
        found["skipped_total"], found["skipped_in_a_row"] = counts
    clippers = search.find(state, ClipState)
    norms = [unboxed(s.grad_norm) for s in search.find(state, MixedPrecisionState)]
    if norms or clippers:
        found["grad_norm"] = functools.reduce(jnp.hypot, norms or [unboxed(clippers[0].input_norm)])
    if clippers:
        clipped = functools.reduce(operator.or_, (unboxed(s.clipped) for s in clippers))
        found["clipped"] = clipped if counts is None else clipped & ~found["skipped"]
        found["clipped_total"] = jnp.asarray(sum(unboxed(s.clipped_total) for s in clippers))
    # Copies outlive a state that the next step donates.
    return {key: jnp.copy(value) for key, value in found.items()}
