"""Lion, which steps by the sign of its momentum, with that momentum in any format."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_mp._chains import following
from optax_mp._chains.protocol import Result, Step
from optax_mp._core import checks
from optax_mp._core.checks import Number
from optax_mp._core.dtypes import multiply
from optax_mp._core.fields import unboxed
from optax_mp._core.state_arrays import Kind, Plain, StateArray
from optax_mp._core.trees import Leaves, PyTree, replace
from optax_mp._core.updates import select, trainable
from optax_mp._formats.moments import MomentsSpec, chosen_for_momentum
from optax_mp._formats.momentum_store import Momenta
from optax_mp._optimizers.descent import descend, on_upcast_leaves


class LionState(NamedTuple):
    """The first part of `lion`'s state."""

    lion_count: jax.Array
    momenta: PyTree
    momentum_scales: Any  # by path, if the momentum is in 8 bits

    def kind(self) -> Kind:
        return Kind.DIRECTION

    def family(self) -> str:
        return "lion"

    def holdings(self) -> list[StateArray]:
        return Momenta(self.momenta, self.momentum_scales).holdings()

    def to_plain(self, weights: Leaves) -> Plain:
        momenta = Momenta(self.momenta, self.momentum_scales)
        return Plain(unboxed(self.lion_count), momenta.decoded())

    def from_plain(self, weights: Leaves, plain: Plain) -> "LionState":
        momenta = Momenta(self.momenta, self.momentum_scales)
        return LionState(plain.steps, *momenta.with_decoded(plain.leaves))


def _rule(rates: Any, momentum: jax.Array, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    b1, one_minus_b1, b2, one_minus_b2 = rates
    direction = jnp.sign(multiply(grad, one_minus_b1) + multiply(momentum, b1))
    return multiply(grad, one_minus_b2) + multiply(momentum, b2), direction


def lion(
    learning_rate: optax.ScalarOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.99,
    mu_dtype: jax.typing.DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-3,
    mask: Any = None,
    *,
    moments: MomentsSpec = "float32",
) -> optax.GradientTransformationExtraArgs:
    """Lion: the sign of a blend of the gradient and its momentum.

    The update is `-learning_rate * (sign(b1 * m + (1 - b1) * g) + weight_decay * weights)`, and the
    momentum `m` then becomes `b2 * m + (1 - b2) * g`. The defaults give the numbers of
    `optax.lion`.

    Args:
        learning_rate: The step size: a number, or an optax schedule.
        b1: The momentum's share in the blend.
        b2: The decay of the momentum.
        mu_dtype: bfloat16 or float16, for a momentum that is rounded stochastically.
        weight_decay: Decoupled decay: a number or a schedule.
        mask: A tree of booleans like the parameters, or a function that returns one. Only the
            leaves marked True decay.
        moments: How the momentum is stored: "float32", "bfloat16" or "int8", or the dtype of that
            name. "int8_columns" quantizes down the columns, which suits a TPU.

    Returns:
        An optax gradient transformation with float32 updates.

    References:
        Chen et al., Symbolic Discovery of Optimization Algorithms, 2023:
        <https://arxiv.org/abs/2302.06675>

    Examples:
        >>> tx, weights = omp.lion(0.5, weight_decay=0.0, moments="int8"), jnp.array([3.0, -1e-9])
        >>> print(tx.update(weights, tx.init(weights), weights)[0])
        [-0.5  0.5]
    """
    b1, b2 = checks.decay_rate("b1", b1), checks.decay_rate("b2", b2)
    rates, storage = (b1, 1 - b1, b2, 1 - b2), chosen_for_momentum("Lion", moments, mu_dtype)

    def init(params: PyTree) -> LionState:
        return LionState(jnp.zeros((), jnp.int32), *Momenta.zeros(params, storage))

    def update(step: Step) -> Result:
        state = step.state
        checks.state_type("lion", state, LionState)
        directions, momenta = Momenta(state.momenta, state.momentum_scales).step(
            "Lion", storage, _rule, rates, trainable(step.grads), state.lion_count, step.counts
        )
        count = select(step.counts, optax.safe_increment(state.lion_count), state.lion_count)
        return Result(replace(step.grads, directions), LionState(count, *momenta))

    sign = following.optimizer(init, update)
    return on_upcast_leaves("lion", descend(sign, learning_rate, weight_decay, mask))
