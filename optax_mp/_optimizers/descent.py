"""The end of an optimizer's chain: optax's decay and learning rate, under this package's rules."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_mp._chains import following, protocol
from optax_mp._chains.protocol import Result, Step
from optax_mp._core import checks
from optax_mp._core.trees import PyTree, mirror
from optax_mp._core.updates import as_updates, trainable, upcast_leaves


def on_upcast_leaves(
    who: str, inner: optax.GradientTransformation
) -> optax.GradientTransformationExtraArgs:
    """`inner`, shown only the trainable leaves, in 32 bits or more. It adds no state."""
    inner = optax.with_extra_args_support(inner)

    def init(params: PyTree) -> PyTree:
        return inner.init(mirror(params, upcast_leaves(params)))

    def update(step: Step) -> Result:
        params = checks.required_params(who, step.params)
        weights, leaves = upcast_leaves(params), upcast_leaves(step.grads)
        checks.gradients_fit(leaves, weights)
        checks.has_masters(who, params)
        upcast = step._replace(grads=mirror(params, leaves), params=mirror(params, weights))
        updates, state, _ = protocol.run(inner.update, upcast)
        return Result(as_updates(params, trainable(updates)), state)

    return following.optimizer(init, update)


def _cautiously(decay: optax.GradientTransformation) -> optax.GradientTransformation:
    """`decay`, shown only the weights that the direction takes towards zero. It adds no state."""

    def agreeing(direction: jax.Array, weight: jax.Array) -> jax.Array:
        # Signs, as the product of the values could underflow to zero.
        agree = jnp.real(jnp.sign(direction) * jnp.conj(jnp.sign(weight))) >= 0
        return jnp.where(agree, weight, 0)

    def update(directions: PyTree, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
        return decay.update(directions, state, jax.tree.map(agreeing, directions, params))

    return optax.GradientTransformation(decay.init, update)


def descend(
    direction: optax.GradientTransformation,
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule,
    mask: Any = None,
    cautious: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The update `-learning_rate * (direction + weight_decay * weights)`."""
    decay = optax.add_decayed_weights(checks.rate("weight_decay", weight_decay), mask)
    return optax.chain(
        direction,
        _cautiously(decay) if cautious else decay,
        optax.scale_by_learning_rate(checks.rate("learning_rate", learning_rate)),
    )
