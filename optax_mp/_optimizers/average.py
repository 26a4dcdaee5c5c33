"""A moving average of the weights."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_mp._chains import following
from optax_mp._chains.protocol import Result, Step
from optax_mp._core import checks, platforms
from optax_mp._core.dtypes import multiply
from optax_mp._core.fields import as_tree_field
from optax_mp._core.sharding import placed_like
from optax_mp._core.state_arrays import Kind, Role, StateArray, each_leaf
from optax_mp._core.trees import PyTree, by_path, path_id, replace
from optax_mp._core.updates import as_updates, select, upcast_leaves
from optax_mp._numerics import rounding
from optax_mp._numerics.noise import dither_like, salt


class EmaState(NamedTuple):
    """The state of `track_ema`."""

    ema_count: jax.Array
    average: PyTree

    def kind(self) -> Kind:
        return Kind.AVERAGE

    def holdings(self) -> list[StateArray]:
        return each_leaf(Role.AVERAGE, self.average)


@jax.jit
def _follow(
    average: jax.Array,
    weight: jax.Array,
    update: jax.Array,
    share: Any,
    key: jax.Array,
    run: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """The new average, and the update to pass on."""
    target = placed_like(weight, average) + placed_like(update.astype(weight.dtype), average)
    # As a difference, it leaves the average of a weight that doesn't move exact.
    step = multiply(target - average, share)
    moved = rounding.add_unbiased(average, step, dither_like(average, key))
    average = select(run, jnp.where(jnp.isinf(target), target, moved), average)
    return average, update if run is None else platforms.following(update, average)


def track_ema(decay: optax.ScalarOrSchedule) -> optax.GradientTransformationExtraArgs:
    """Passes the updates on, and keeps a float32 exponential moving average of the new weights.

    Put it last in the chain inside `mixed_precision`. It then follows the masters, and moves only
    when the optimizer runs. The average starts from the first weights; `ema_params` reads it.

    Args:
        decay: The share of the old average in the new: a number or a schedule.

    Returns:
        An optax gradient transformation, whose state is an `EmaState`. It needs the parameters.

    Examples:
        >>> tx = omp.mixed_precision(optax.chain(optax.sgd(1.0), omp.track_ema(0.75)))
        >>> weights = jnp.ones(1, jnp.bfloat16)
        >>> _, state = tx.update(weights, tx.init(weights), weights)
        >>> print(omp.ema_params(state, weights))
        [0.75]
    """
    if not callable(decay):
        given = checks.full_precision("decay", decay)
        decay = checks.number("decay", given, lambda x: 0 <= x <= 1, "in [0, 1]")

    def init(params: PyTree) -> EmaState:
        first = {path: jnp.copy(x) for path, x in upcast_leaves(params).items()}
        return EmaState(jnp.zeros((), jnp.int32), as_tree_field(params, first))

    def update(step: Step) -> Result:
        state, run = step.state, step.counts
        checks.state_type("track_ema", state, EmaState)
        weights = upcast_leaves(checks.required_params("track_ema", step.params))
        steps, averages = upcast_leaves(step.grads), by_path(state.average)
        checks.gradients_fit(steps, weights)
        checks.same_leaves("the parameters", weights, "the average", averages, checks.OTHER_TREE)
        share = 1 - (decay(state.ema_count) if callable(decay) else decay)
        for path, weight in weights.items():
            average = checks.not_downcast(path, averages[path], weight.dtype)
            key = salt(state.ema_count, path_id(path))
            averages[path], steps[path] = _follow(average, weight, steps[path], share, key, run)
        count = select(run, optax.safe_increment(state.ema_count), state.ema_count)
        new = EmaState(count, replace(state.average, averages))
        return Result(as_updates(step.grads, steps, step.params), new)

    return following.average(init, update)
