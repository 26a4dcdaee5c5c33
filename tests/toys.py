"""A moment format and an optimizer that the package has never heard of."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_mp._core import checks
from optax_mp._core.holdings import Held, Role
from optax_mp._core.sharding import mean_like, zeros_beside
from optax_mp._core.trees import by_path
from optax_mp._core.updates import as_updates, wide_leaves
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
    """No path in it is a parameter's, so only `holdings` can tell which array is whose."""

    velocities: dict[str, Any]  # by the path, written backwards

    def holdings(self):
        return [Held(Role.MOMENT, key[::-1][1:], x) for key, x in self.velocities.items()]


def key_of(path):
    return f"{path[::-1]}~"


def heavy_ball(decay=0.5):
    def init(params):
        return HeavyBallState(
            {key_of(p): jnp.zeros_like(x) for p, x in wide_leaves(params).items()}
        )

    def update(grads, state, params=None, **extra):
        old, new = {x.owner: x.arrays for x in state.holdings()}, wide_leaves(grads)
        checks.same_leaves("the gradients", new, "the state", old, checks.OTHER_TREE)
        new = {path: jnp.asarray(decay, x.dtype) * old[path] + x for path, x in new.items()}
        state = HeavyBallState({key_of(path): x for path, x in new.items()})
        return as_updates(grads, {path: -x for path, x in new.items()}, params), state

    return optax.GradientTransformationExtraArgs(init, update)


def velocity(state, path):
    (found,) = (x for key, x in by_path(state).items() if key.endswith(key_of(path)))
    return found
