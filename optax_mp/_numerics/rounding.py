"""Rounding float32 to 16 bits: to nearest, stochastically, or keeping the remainder.

A compiler may drop a float32 -> 16-bit -> float32 round trip as excess precision, so values are
rounded with `reduce_precision` or on their bits, never with a pair of casts.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_mp._core.dtypes import upcast
from optax_mp._core.platforms import by_platform

_FLOAT16_QUANTUM = 2.0**-24  # the spacing of float16's subnormals
_LARGEST_SPLIT = 0x7F7F7FFF  # the bits of the largest float32 that rounds to a finite bfloat16
_SIGN, _NAN = -(2**31), 0x7FC00000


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


def _carried(x: jax.Array, noise: jax.Array) -> jax.Array:
    """The bits of `x` plus noise, whose top half is `x` rounded stochastically to bfloat16."""
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    # The bound keeps the sign and the lowest bit of the exponent, which is 0 in the last finite
    # binade. So no carry makes an inf of a finite value, nor runs from a NaN into the sign.
    return jnp.minimum(bits + (noise >> 16), bits | np.uint32(0x7F7FFFFF))


def stochastic_value(x: jax.Array, dtype: np.dtype, noise: jax.Array) -> jax.Array:
    """One of the two neighbours of `x` in `dtype`, such that the mean is `x`, as float32."""
    if dtype == jnp.bfloat16:
        return straight_through(x, from_bits(_carried(x, noise) & np.uint32(0xFFFF0000)))
    dropped, bounded = 23 - jnp.finfo(dtype).nmant, _saturate(x, dtype)
    offset = (noise >> (32 - dropped)).astype(jnp.int32)
    normal = from_bits((to_bits(bounded) + offset) & -(1 << dropped))
    fraction = offset.astype(jnp.float32) * 2.0**-dropped
    rounded = _with_subnormals(bounded, dtype, normal, lambda n: jnp.floor(n + fraction))
    return straight_through(x, jnp.where(jnp.isnan(x), x, rounded))


def stochastic(x: jax.Array, dtype: np.dtype, noise: jax.Array) -> jax.Array:
    """`stochastic_value` in `dtype`."""

    def by_cast(x: jax.Array, noise: jax.Array) -> jax.Array:
        return stochastic_value(x, dtype, noise).astype(dtype)

    def by_top_half(x: jax.Array, noise: jax.Array) -> jax.Array:
        top_half = (_carried(x, noise) >> 16).astype(jnp.uint16)
        return straight_through(x, lax.bitcast_convert_type(top_half, jnp.bfloat16))

    if dtype != jnp.bfloat16:
        return by_cast(x, noise)
    # A GPU saves the conversion. Without one, a CPU would round again in each reader of the result,
    # and so could not write it in place.
    return by_platform(x, noise, cpu=by_cast, accelerator=by_top_half)


def add_unbiased(x: jax.Array, step: jax.Array, noise: jax.Array) -> jax.Array:
    """`x + step`, rounded stochastically where the step is so small that float32 would lose it."""
    if x.dtype != jnp.float32:
        return x + step
    spacing = from_bits(to_bits(lax.stop_gradient(x)) & 0x7F800000) * 2.0**-23
    dither = ((noise >> 9).astype(jnp.float32) + 0.5) * 2.0**-23 - 0.5
    is_small = (step != 0) & (jnp.abs(step) < 256 * spacing)
    return x + (step + jnp.where(is_small, dither * spacing, 0))


def low_bits(x: jax.Array) -> jax.Array:
    """The int16 difference between the bit patterns of `x` and of the nearest bfloat16.

    Ties round away from zero, as the difference would not fit otherwise.
    """
    return _splittable_bits(x).astype(jnp.int16)


def without(x: jax.Array, remainder: jax.Array) -> jax.Array:
    """The bfloat16 value, as float32, that is left of `x` without its `low_bits`."""
    return straight_through(x, from_bits(_splittable_bits(x) - remainder.astype(jnp.int32)))


def _splittable_bits(x: jax.Array) -> jax.Array:
    """The bits of `x`, clipped to what rounds to a finite bfloat16, with one kind of NaN."""

    def as_float(x: jax.Array) -> jax.Array:
        largest = np.uint32(_LARGEST_SPLIT).view(np.float32)
        return to_bits(jnp.where(jnp.isnan(x), jnp.nan, jnp.clip(x, -largest, largest)))

    def as_integer(x: jax.Array) -> jax.Array:
        # Their low half is stored, and CUDA's assembler may take a narrow store of a float
        # instruction's result for a conversion of its value. A CPU would put these in memory.
        bits = to_bits(x)
        clipped = jnp.minimum(bits & ~_SIGN, _LARGEST_SPLIT) | (bits & _SIGN)
        return jnp.where(jnp.isnan(x), _NAN, clipped)

    return by_platform(x, cpu=as_float, accelerator=as_integer)


def join(weight: jax.Array, remainder: jax.Array) -> jax.Array:
    """The inverse of `without`. A remainder that can't belong to the weight is dropped."""
    exact = upcast(weight)
    joined = from_bits(to_bits(exact) + remainder.astype(jnp.int32))
    # Beside a zero, a remainder spells a NaN or a subnormal.
    usable = jnp.isfinite(joined) & jnp.isfinite(exact) & (exact != 0)
    return straight_through(exact, jnp.where(usable, joined, exact))
