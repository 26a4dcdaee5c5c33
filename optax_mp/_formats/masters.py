"""The ways to keep a 16-bit weight's float32 value.

What is kept beside the weight tells the format: a float32 master, an int16 remainder, or nothing.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from optax_mp._core.sharding import placed_like
from optax_mp._core.trees import widen
from optax_mp._numerics import rounding

MODES = ("full", "remainder", "stochastic")


def is_narrow(weight: jax.Array) -> bool:
    return weight.dtype.itemsize < 4


def kept_dtype(path: str, weight: jax.Array, mode: str) -> np.dtype | None:
    """The dtype of what `mode` keeps beside `weight`."""
    if weight.dtype.itemsize < 2:
        raise TypeError(
            f"The leaf {path!r} is {weight.dtype}, and weights below 16 bits can't be trained. "
            "Cast it with optax_mp.cast, or freeze it with optax.partition."
        )
    if not is_narrow(weight) or mode == "stochastic":
        return None
    return np.dtype(
        np.int16 if mode == "remainder" and weight.dtype == jnp.bfloat16 else np.float32
    )


@jax.jit
def read(weight: jax.Array, kept: jax.Array | None) -> jax.Array:
    """The master. Where the stored weight is no longer its rounding, the stored weight wins."""
    if kept is None:
        return widen(weight)
    weight = placed_like(weight, kept)
    if kept.dtype == jnp.int16:
        return rounding.join(weight, kept)
    return jnp.where(rounding.nearest(kept, weight.dtype) == widen(weight), kept, widen(weight))


@jax.jit
def reachable(weight: jax.Array, master: jax.Array) -> jax.Array:
    """`master`, unless a float32 update can't take `weight` to its rounding: then where it lands.

    That needs a step that cancels 16 bits of the weight. `read` settles it for a full master, but
    a remainder would be joined to the wrong weight.
    """
    start, rounded = widen(placed_like(weight, master)), rounding.nearest(master, weight.dtype)
    landed = rounding.nearest(start + (rounded - start), weight.dtype)
    return rounding.straight_through(master, jnp.where(landed == rounded, master, landed))


@functools.partial(jax.jit, static_argnums=(1, 2))
def write(
    master: jax.Array, dtype: np.dtype, kept: np.dtype | None
) -> tuple[jax.Array, jax.Array | None]:
    """The stored weight in `dtype`, and what is kept beside it."""
    if kept == jnp.int16:
        return rounding.split(master)
    weight = rounding.nearest(master, dtype).astype(dtype)
    return weight, None if kept is None else jnp.copy(master)


def adopt(master: jax.Array, weight: jax.Array, kept: np.dtype) -> jax.Array:
    """What to keep beside `weight` for `master`, which counts only where the weight rounds it."""
    best = widen(weight)
    # The formats break ties differently. One float32 step towards the weight settles a tie.
    for candidate in (jnp.nextafter(master, best), master):
        best = jnp.where(write(candidate, weight.dtype, kept)[0] == weight, candidate, best)
    return write(best, weight.dtype, kept)[1]
