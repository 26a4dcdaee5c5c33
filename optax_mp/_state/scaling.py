"""Multiplying the loss with the scale in an optimizer state."""

from typing import Any

import jax
import jax.numpy as jnp

from optax_mp._core.search import optimizer_state
from optax_mp._core.trees import is_inexact, multiply, widen
from optax_mp._numerics.rounding import straight_through
from optax_mp._state.wiring import check_wiring


def _scaled(loss: jax.typing.ArrayLike, scale: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    if not (isinstance(loss, (int, float)) or is_inexact(loss)):
        raise TypeError(
            f"loss must be a floating array, but got {getattr(loss, 'dtype', type(loss))}. If "
            "the loss function also returns auxiliary values, scale the loss alone."
        )
    wide = widen(jnp.asarray(loss) if is_inexact(loss) else jnp.asarray(loss, jnp.float32))
    return wide, wide if scale is None else multiply(wide, jax.lax.stop_gradient(scale))


def scale_loss(loss: jax.typing.ArrayLike, state: Any) -> jax.Array:
    """`loss` times the current scale, in float32. Without a scaler in `state` the scale is 1.

    Args:
        loss: The loss.
        state: An optimizer state, a Flax `TrainState` or an `nnx.Optimizer`.

    Example:
        >>> omp.scale_loss(jnp.float16(3), omp.dynamic_loss_scale().init(()))
        Array(196608., dtype=float32)
    """
    return _scaled(loss, check_wiring(optimizer_state(state)))[1]


def scale_gradient(loss: jax.typing.ArrayLike, state: Any) -> jax.Array:
    """Like `scale_loss`, but scales the derivative alone: the value stays the true loss.

    Example:
        >>> state = omp.static_loss_scale(8.0).init(())
        >>> print(*jax.value_and_grad(lambda x: omp.scale_gradient(x * x, state))(3.0))
        9.0 48.0
    """
    wide, scaled = _scaled(loss, check_wiring(optimizer_state(state)))
    return straight_through(scaled, wide)
