"""Random bits for stochastic rounding, hashed from counters, so that no key is kept."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_mp._core.sharding import explicit


def mix(x: Any) -> jax.Array:
    """A bijective hash of uint32: the finalizer of MurmurHash3 (Appleby)."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def salt(*parts: jax.typing.ArrayLike) -> jax.Array:
    """One uint32 from several integers, such as a seed, a step and a leaf's number."""
    mixed = jnp.uint32(0x9E3779B9)
    for part in parts:
        mixed = salted(mixed, part)
    return mixed


def salted(key: jax.Array, part: jax.typing.ArrayLike) -> jax.Array:
    """A `salt` with one more part."""
    return mix(key + jnp.asarray(part).astype(jnp.uint32))


def dither_like(x: jax.Array, key: jax.Array) -> jax.Array:
    """uint32 values from `key` and each element's place, so the same under any sharding.

    Over the keys each is uniform. Under one key they are a Weyl sequence: spread evenly.
    """
    index = jnp.zeros_like(x, jnp.uint32)
    for axis, size in enumerate(x.shape):
        place = lax.broadcasted_iota(jnp.uint32, x.shape, axis, out_sharding=explicit(x))
        index = index * np.uint32(size % 2**32) + place
    return index * np.uint32(0x9E3779B1) + key


class Rounding(enum.Enum):
    """What is rounded, with an odd factor that gives it random bits of its own from one hash."""

    WEIGHT = 1
    FIRST_MOMENT = 0x85EBCA6B
    SECOND_MOMENT = 0x27D4EB2F


def noise_like(x: jax.Array, key: jax.Array, rounding: Rounding) -> jax.Array:
    """`dither_like`, hashed so that the top bits are independent between elements and roundings.

    All roundings under one key share the hash but for its last multiplication, and so does the
    compiler: on a GPU, instructions and not bytes bound the time of the compact steps.
    """
    dither = dither_like(x, key)
    folded = dither ^ (dither >> 13)
    # Without the square, elements at some distances would have a correlation of 0.1.
    return folded * folded * np.uint32(rounding.value)
