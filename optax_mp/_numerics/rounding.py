"""Rounding float32 to 16 bits: to nearest, stochastically, or keeping the remainder.

A compiler may drop a float32 -> 16-bit -> float32 round trip as excess precision, so values are
rounded with `reduce_precision` or on their bits, never with a pair of casts.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_mp._core.sharding import explicit

_FLOAT16_QUANTUM = 2.0**-24  # the spacing of float16's subnormals
_LARGEST_SPLIT = np.uint32(0x7F7F7FFF).view(np.float32)  # rounds to a finite bfloat16


def to_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


@jax.custom_jvp
def straight_through(exact: jax.Array, rounded: jax.Array) -> jax.Array:
    """`rounded`, with the derivative of `exact`."""
    del exact
    return rounded


@straight_through.defjvp
def _straight_through_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return straight_through(*primals), tangents[0].astype(primals[1].dtype)


def _saturate(x: jax.Array, dtype: np.dtype) -> jax.Array:
    largest = float(jnp.finfo(dtype).max)
    return jnp.clip(x, -largest, largest)


def _with_subnormals(x: jax.Array, dtype: np.dtype, normal: jax.Array, quanta: Any) -> jax.Array:
    """`normal`, but for float16's subnormals, which are the multiples of one quantum."""
    if dtype != jnp.float16:
        return normal
    subnormal = quanta(x * (1 / _FLOAT16_QUANTUM)) * _FLOAT16_QUANTUM
    return jnp.where(jnp.abs(x) < float(jnp.finfo(dtype).tiny), subnormal, normal)


def nearest(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """The finite value of `dtype` that is nearest to `x`, ties to even, as float32."""
    info, bounded = jnp.finfo(dtype), _saturate(x, dtype)
    normal = lax.reduce_precision(bounded, 8, info.nmant)
    return straight_through(x, _with_subnormals(bounded, dtype, normal, jnp.round))


def stochastic(x: jax.Array, dtype: np.dtype, noise: jax.Array) -> jax.Array:
    """One of the two neighbours of `x` in `dtype`, such that the mean is `x`."""
    dropped, bounded = 23 - jnp.finfo(dtype).nmant, _saturate(x, dtype)
    offset = (noise >> (32 - dropped)).astype(jnp.int32)
    normal = from_bits((to_bits(bounded) + offset) & -(1 << dropped))
    fraction = offset.astype(jnp.float32) * 2.0**-dropped
    rounded = _with_subnormals(bounded, dtype, normal, lambda n: jnp.floor(n + fraction))
    return straight_through(x, jnp.where(jnp.isnan(x), x, rounded).astype(dtype))


def split(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`x` as a bfloat16 and the int16 difference between the two bit patterns.

    Ties round away from zero, as the difference would not fit otherwise.
    """
    bits = to_bits(jnp.where(jnp.isnan(x), jnp.nan, jnp.clip(x, -_LARGEST_SPLIT, _LARGEST_SPLIT)))
    high = lax.bitcast_convert_type(((bits + 0x8000) >> 16).astype(jnp.int16), jnp.bfloat16)
    return straight_through(x, high), bits.astype(jnp.int16)


def join(weight: jax.Array, remainder: jax.Array) -> jax.Array:
    """The inverse of `split`. A remainder that can't belong to the weight is dropped."""
    wide = weight.astype(jnp.float32)
    joined = from_bits(to_bits(wide) + remainder.astype(jnp.int32))
    # Beside a zero, a remainder spells a NaN or a subnormal.
    usable = jnp.isfinite(joined) & jnp.isfinite(wide) & (wide != 0)
    return straight_through(wide, jnp.where(usable, joined, wide))


def mix(x: Any) -> jax.Array:
    """A bijective hash of uint32: the finalizer of MurmurHash3 (Appleby)."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def salt(*parts: jax.typing.ArrayLike) -> jax.Array:
    """One uint32 from several integers, such as a seed, a step and a leaf's number."""
    mixed = jnp.uint32(0x9E3779B9)
    for part in parts:
        mixed = mix(mixed + jnp.asarray(part).astype(jnp.uint32))
    return mixed


def dither_like(x: jax.Array, key: jax.Array) -> jax.Array:
    """uint32 values from `key` and each element's place, so the same under any sharding.

    Over the keys each is uniform. Under one key they are a Weyl sequence: spread evenly.
    """
    index = jnp.zeros_like(x, jnp.uint32)
    for axis, size in enumerate(x.shape):
        place = lax.broadcasted_iota(jnp.uint32, x.shape, axis, out_sharding=explicit(x))
        index = index * np.uint32(size) + place
    return index * np.uint32(0x9E3779B1) + key


def noise_like(x: jax.Array, key: jax.Array) -> jax.Array:
    """`dither_like`, hashed so that the elements are independent too."""
    return mix(dither_like(x, key))
