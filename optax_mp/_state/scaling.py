"""Multiplying the loss with the scale in an optimizer state, and dividing gradients by it."""

from typing import Any

import jax
import jax.numpy as jnp

from optax_mp._core.dtypes import is_inexact, multiply, upcast
from optax_mp._core.trees import PyTree, replace
from optax_mp._core.updates import trainable
from optax_mp._numerics.rounding import straight_through
from optax_mp._precision import loss_scales
from optax_mp._state.reading import checked_state, loss_scale

# True while `value_and_grad` traces a loss. A `jit` in that loss is traced again for it.
is_scaled_outside = jax.make_user_context(False)


def _scaled(loss: jax.typing.ArrayLike, scale: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    if not (isinstance(loss, (int, float)) or is_inexact(loss)):
        raise TypeError(
            f"loss must be a floating array, but got {getattr(loss, 'dtype', type(loss))}. If "
            "the loss function also returns auxiliary values, scale the loss alone."
        )
    exact = upcast(jnp.asarray(loss) if is_inexact(loss) else jnp.asarray(loss, jnp.float32))
    return exact, exact if scale is None else multiply(exact, jax.lax.stop_gradient(scale))


def with_scaled_gradient(loss: jax.typing.ArrayLike, scale: jax.Array | None) -> jax.Array:
    exact, scaled = _scaled(loss, scale)
    return straight_through(scaled, exact)


def _scale_by_hand(state: Any) -> jax.Array | None:
    if is_scaled_outside.value:
        raise ValueError(
            "optax_mp.value_and_grad scales the loss, and this loss scales itself as well. Take "
            "scale_loss or scale_gradient out of it. For an inner gradient, as of a penalty, use "
            "optax_mp.value_and_grad again."
        )
    return loss_scale(checked_state(state))


def scale_loss(loss: jax.typing.ArrayLike, state: Any) -> jax.Array:
    """Multiplies `loss` by the current loss scale. Without a scaler in `state` the scale is 1.

    Args:
        loss: The loss.
        state: An optimizer state, a Flax `TrainState` or an `nnx.Optimizer`.

    Returns:
        The scaled loss, in float32.

    References:
        Micikevicius et al., Mixed Precision Training, 2018: <https://arxiv.org/abs/1710.03740>

    Examples:
        >>> omp.scale_loss(jnp.float16(3), omp.dynamic_loss_scale().init(()))
        Array(196608., dtype=float32)
    """
    return _scaled(loss, _scale_by_hand(state))[1]


def scale_gradient(loss: jax.typing.ArrayLike, state: Any) -> jax.Array:
    """Multiplies the gradient of `loss` by the current loss scale, and leaves its value true.

    Call it inside the function that you differentiate. Without a scaler in `state` the scale is 1.

    Args:
        loss: The loss.
        state: An optimizer state, a Flax `TrainState` or an `nnx.Optimizer`.

    Returns:
        The true loss in float32, whose gradient is scaled.

    References:
        Micikevicius et al., Mixed Precision Training, 2018: <https://arxiv.org/abs/1710.03740>

    Examples:
        >>> state = omp.static_loss_scale(8.0).init(())
        >>> print(*jax.value_and_grad(lambda x: omp.scale_gradient(x * x, state))(3.0))
        9.0 48.0
    """
    return with_scaled_gradient(loss, _scale_by_hand(state))


def unscale(grads: PyTree, state: Any) -> PyTree:
    """The true gradients in float32, for penalties, SAM, or logging outside the optimizer.

    `update` still takes the scaled ones.

    Args:
        grads: Gradients of a loss that was scaled by `state`.
        state: That state, from before the update, or a `TrainState` or `nnx.Optimizer` with it.

    Returns:
        A tree like `grads`, divided by the loss scale, in float32.

    Examples:
        >>> omp.unscale(jnp.array([512], jnp.float16), omp.static_loss_scale(1024.0).init(()))
        Array([0.5], dtype=float32)
    """
    scale = loss_scale(checked_state(state))
    scale = jnp.float32(1) if scale is None else jax.lax.stop_gradient(scale)
    return replace(grads, loss_scales.unscale(trainable(grads), scale))
