"""Telling why a run has stopped moving. These run on the host, and wait for the device."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_mp._core import chain_states, checks, search
from optax_mp._core.chain_states import bare_scalers
from optax_mp._core.dtypes import is_inexact, is_traced
from optax_mp._core.fields import unboxed
from optax_mp._core.sharding import on_device
from optax_mp._core.state_arrays import Kind, Role, in_role, of_kind
from optax_mp._core.trees import PyTree, path_id
from optax_mp._core.updates import trainable
from optax_mp._precision.loss_scales import DynamicScaleState
from optax_mp._precision.wrapper import MixedPrecisionState
from optax_mp._state.matching import optimized_part
from optax_mp._state.reading import checked_state, loss_scale
from optax_mp._state.statistics import skipped_behind, skips

_SHOWN = 10


class TrainingStalled(RuntimeError):
    """Raised by `check` when every recent step was skipped."""


def _concrete(array: jax.Array) -> jax.Array:
    if is_traced(array):
        raise TypeError(
            "check and last_overflow read the state on the host, so call them outside jit. "
            "Inside it, use optax_mp.stats."
        )
    return on_device(array)


def _on_host(field: PyTree) -> np.ndarray:
    return np.asarray(_concrete(unboxed(field)))


def _records(state: PyTree) -> list[jax.Array]:
    """The lists of leaves at fault that can be believed."""
    of_wrappers = [x.skipped_leaves for x in search.find(state, MixedPrecisionState)]
    scalers = bare_scalers(state)
    if not of_wrappers and not scalers:
        raise ValueError(
            "Nothing in this optimizer looks for overflows. Wrap it in mixed_precision, or put "
            "dynamic_loss_scale first in its chain."
        )
    # A scaler of its own in the chain sees the gradients before it fills them with NaN.
    of_scalers = [x.overflowed_leaves for x in scalers if _on_host(x.overflows_total).any()]
    return of_scalers or of_wrappers


def _check_masters_were_masters(state: PyTree, params: PyTree) -> None:
    """Orbax casts what it restores, so remainders come back as masters that are whole numbers.

    Real masters may be whole numbers too, but they round to their weights.
    """
    kept = {path: _concrete(x) for path, x in in_role(Role.MASTER, state) if is_inexact(x)}
    if not all((x == jnp.round(x)).all() and jnp.abs(x).max() <= 2**15 for x in kept.values()):
        return
    weights = trainable(optimized_part(state, params))
    pairs = [
        (x, weights[p]) for p, x in kept.items() if p in weights and x.shape == weights[p].shape
    ]
    if any((master.astype(weight.dtype) != weight).any() for master, weight in pairs):
        raise ValueError(
            "The masters are all whole numbers and don't match the weights, like those of a "
            "master='remainder' checkpoint that was restored as 'full'. Restore it in its own "
            "mode, and use optax_mp.carry_over."
        )


def _check_overflows_were_skipped(state: PyTree) -> None:
    """Raises if an overflow was stepped on.

    The state of a chain that the user wrote looks as if it skipped.
    """
    for scaler in bare_scalers(state) if chain_states.skips_exactly(state) else ():
        if (_on_host(scaler.overflows_total) > _on_host(skipped_behind(scaler, state).total)).any():
            raise ValueError(
                "dynamic_loss_scale has overflowed, but the optimizer after it took the step, as "
                "the two aren't joined by optax.chain. Use that, or pass the scaler as loss_scale= "
                "of mixed_precision."
            )


def last_overflow(state: Any, params: PyTree) -> list[str]:
    """Tells which leaves' gradients were inf or NaN at the most recent overflow.

    Args:
        state: An optimizer state, a Flax `TrainState` or an `nnx.Optimizer`.
        params: The parameters, for their paths.

    Returns:
        The paths, such as `"dense/kernel"`. The list is empty if there has been no overflow, or if
        it came from `found_overflow`, `skip_step` or a norm beyond float32.

    Examples:
        >>> tx, params = omp.mixed_precision(optax.sgd(0.1)), {"a": 1.0, "b": 1.0}
        >>> _, state = tx.update({"a": 1.0, "b": jnp.inf}, tx.init(params), params)
        >>> omp.last_overflow(state, params)
        ['b']
    """
    state = checked_state(state)
    nonfinite_leaves = {number for record in _records(state) for number in _on_host(record).ravel()}
    nonfinite_leaves.discard(0)
    numbers = {path: path_id(path) for path in trainable(optimized_part(state, params))}
    if nonfinite_leaves - set(numbers.values()):
        raise ValueError(
            "The state records an overflow in a leaf that params doesn't have. Pass the "
            "parameters that the state was made for."
        )
    return [path for path, number in numbers.items() if number in nonfinite_leaves]


def _advice(scale: float | None, dynamic: bool) -> str:
    lines = [
        "If the loss itself is not finite, no scale helps: the fault is in the forward pass or in "
        "the data. optax_mp.rounding_report(autocast(loss, dtype), params, batch) finds the "
        "matmuls that overflow, and gives the keep= that mends them.",
        "A gradient that is not finite spreads towards the input, so start at the listed leaf "
        "that is nearest to the loss. jax.debug_nans finds the operation.",
        "optax_mp.range_report, on float32 gradients, shows whether any scale fits float16. "
        "bfloat16 needs none.",
    ]
    if scale is not None and dynamic:
        lines.append(
            "If the scale has stalled at min_scale with a finite loss, a matmul of the backward "
            "pass may overflow: rounding_report with gradients=True finds it. Or lower min_scale; "
            "it may be below 1."
        )
    elif scale is not None:
        lines.append("Lower the static scale, or use dynamic_loss_scale.")
    return "".join(f"\n  - {line}" for line in lines)


def check(state: Any, params: PyTree, *, max_skipped_in_a_row: int = 50) -> None:
    """Raises `TrainingStalled` if the last `max_skipped_in_a_row` calls were all skipped.

    The message has the scale, the leaves at fault and what to try. It also raises if the chain is
    wired wrongly, or 16-bit weights have no masters. Call it every few hundred steps, outside
    `jit`, as it waits for the device.

    Args:
        state: An optimizer state, a Flax `TrainState` or an `nnx.Optimizer`.
        params: The parameters, for their paths.
        max_skipped_in_a_row: The number of skips that counts as a stall.

    Returns:
        Nothing, if the run is still moving.

    Examples:
        >>> tx, params = omp.mixed_precision(optax.sgd(0.1)), {"w": 1.0}
        >>> _, state = tx.update({"w": jnp.nan}, tx.init(params), params)
        >>> try:
        ...     omp.check(state, params, max_skipped_in_a_row=1)
        ... except omp.TrainingStalled as error:
        ...     print(error)
        Steps skipped in a row: 1, with no loss scale.
        Gradients not finite in 1 of 1 leaves: w...
    """
    limit = checks.count("max_skipped_in_a_row", max_skipped_in_a_row)
    state = checked_state(state)
    found = loss_scale(state)
    if not of_kind(state, Kind.MASTERS):
        checks.has_masters("this optimizer", params)
    _check_masters_were_masters(state, params)
    _check_overflows_were_skipped(state)
    counts = skips(state)
    if counts is None or (in_a_row := int(_on_host(counts.in_a_row).max())) < limit:
        return
    scale = None if found is None else float(_on_host(found).max())
    paths = last_overflow(state, params)
    listed = ", ".join(paths[:_SHOWN])
    if len(paths) > _SHOWN:
        listed += f" and {len(paths) - _SHOWN} more (optax_mp.last_overflow lists them)"
    where = (
        f"Gradients not finite in {len(paths)} of {len(trainable(params))} leaves: {listed}."
        if paths
        else "Every gradient was finite: found_overflow or skip_step was set, or the norm is "
        "beyond float32."
    )
    at = "with no loss scale" if scale is None else f"and the loss scale is {scale:g}"
    advice = _advice(scale, bool(search.find(state, DynamicScaleState)))
    raise TrainingStalled(f"Steps skipped in a row: {in_a_row}, {at}.\n{where}\nTo try:{advice}")
