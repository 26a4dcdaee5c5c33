"""A moment format and an optimizer that the package has never heard of."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_mp._core import checks
from optax_mp._core.sharding import mean_like, zeros_beside
from optax_mp._core.state_arrays import Role, each_leaf
from optax_mp._core.trees import by_path, mirror, replace
from optax_mp._core.updates import as_updates, upcast_leaves
from optax_mp._formats import moments
from optax_mp._formats.factored import Factored
from optax_mp._formats.moment_format import MomentFormat, Moments


class RowMeans(NamedTuple):
    means: jax.Array


@dataclasses.dataclass(frozen=True)
class ByRow(MomentFormat):
    """One second moment for each row of a matrix."""

    name: str = "by_row"
    dtypes = np.dtype("float32"), np.dtype("float32")
    needs_noise = False
    for_small_leaves = moments.named("float32")

    def suits(self, shape):
        return len(shape) == 2

    def holds(self, stored):
        return isinstance(stored[-1], RowMeans)

    def zeros_pair(self, like):
        means = zeros_beside(like, (len(like), 1), jnp.float32)
        return Moments(jnp.zeros_like(like, jnp.float32), None, RowMeans(means))

    def encode_pair(self, first, second, key, like):
        return Moments(first, None, RowMeans(mean_like(second, like.statistics.means)))

    def decode_pair(self, stored):
        return stored.first, stored.statistics.means + jnp.zeros_like(stored.first)


moments.register(ByRow())
FACTORED = moments.register(Factored("factored_when_small", least_size=8, least_side=1))


class HeavyBallState(NamedTuple):
    """Both trees look alike. Only the declaration tells that one is an average of the weights."""

    velocities: Any
    recent_weights: Any

    def holdings(self):
        moments = each_leaf(Role.MOMENT, self.velocities)
        return moments + each_leaf(Role.AVERAGE, self.recent_weights)


def heavy_ball():
    def init(params):
        weights = mirror(params, upcast_leaves(params))
        return HeavyBallState(optax.tree.zeros_like(weights), jax.tree.map(jnp.copy, weights))

    def update(grads, state, params, **extra):
        leaves, old = upcast_leaves(grads), by_path(state.velocities)
        checks.same_leaves("the gradients", leaves, "the state", old, checks.OTHER_TREE)
        steps = {path: old[path] / 2 - grad for path, grad in leaves.items()}
        weights = mirror(params, upcast_leaves(params))
        recent = optax.incremental_update(weights, state.recent_weights, 0.5)
        return as_updates(params, steps), HeavyBallState(replace(state.velocities, steps), recent)

    return optax.GradientTransformationExtraArgs(init, update)


def velocity(state, path):
    return optax.tree.get(state, "velocities")[path]
