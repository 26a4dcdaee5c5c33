"""Moments in 8 bits, in groups of 64 along the trailing axes.

Signed values are linear codes under a float32 scale. Second moments are logarithmic codes
between the group's least and greatest value, so an outlier costs its neighbours little. Adam's
first moment is divided by about the root of the second before it is coded, for the same reason.

All rounding is stochastic: with b2 = 0.999 a step moves a moment by less than one code, and
rounding to nearest would freeze it.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_mp._packing import round_up
from optax_mp._rounding import from_bits, noise_like, to_bits
from optax_mp._sharding import zeros_beside

GROUP = 64
_BINADE = 1 << 23  # a factor of two, in the bits of a float32
_SPAN = 48 * _BINADE  # a second moment further below its group's greatest is raised to there
_LEVELS = 254


class Grid(NamedTuple):
    """What the codes of Adam's two moments mean, for each group."""

    first_scale: jax.Array
    second_low: jax.Array
    second_high: jax.Array


def _rows(shape: tuple[int, ...]) -> tuple[int, ...]:
    """`shape` with trailing axes merged until they fill a group. Leading axes keep shardings."""
    axis = max(len(shape) - 1, 0)
    while axis > 0 and math.prod(shape[axis:]) < GROUP:
        axis -= 1
    return (*shape[:axis], math.prod(shape[axis:]))


def groups_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    *leading, length = _rows(shape)
    return (*leading, round_up(length, GROUP) // GROUP)


def empty_scale(like: jax.Array) -> jax.Array:
    return zeros_beside(like, groups_shape(like.shape), jnp.float32)


def empty_grid(like: jax.Array) -> Grid:
    bounds = (zeros_beside(like, groups_shape(like.shape), jnp.int16) for _ in range(2))
    return Grid(empty_scale(like), *bounds)


def grouped(x: jax.Array) -> jax.Array:
    rows = x.reshape(_rows(x.shape))
    if missing := -rows.shape[-1] % GROUP:
        rows = jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, missing)])
    return rows.reshape(*groups_shape(x.shape), GROUP)


def ungrouped(groups: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return groups.reshape(*groups.shape[:-2], -1)[..., : _rows(shape)[-1]].reshape(shape)


def _extremes(least_of: jax.Array, greatest_of: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each group's least and greatest, of the bits of floats that are not negative.

    XLA's CPU back end fuses a reduce with its producer only if it has several outputs, and
    vectorizes it only on integers.
    """
    return lax.reduce(
        (least_of, greatest_of),
        (np.int32(2**31 - 1), np.int32(0)),
        lambda a, b: (lax.min(a[0], b[0]), lax.max(a[1], b[1])),
        [least_of.ndim - 1],
    )


def _round(x: jax.Array, key: jax.Array) -> jax.Array:
    return jnp.floor(x + (noise_like(x, key) >> 16).astype(jnp.int32).astype(x.dtype) * 2.0**-16)


def encode_signed(groups: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """int8 codes and a scale a group. An inf or a NaN goes into the scale, and is not lost."""
    groups = lax.stop_gradient(groups)
    magnitude = to_bits(groups) & 0x7FFFFFFF
    scale = from_bits(jnp.maximum(*_extremes(magnitude, magnitude)))  # both outputs must be used
    scale = jnp.where(scale == 0, 0, jnp.maximum(scale * (1 / 127), jnp.finfo(jnp.float32).tiny))
    codes = _round(groups * jnp.where(scale > 0, 1 / scale, 0)[..., None], key)
    return jnp.clip(codes, -127, 127).astype(jnp.int8), scale


def decode_signed(codes: jax.Array, scale: jax.Array) -> jax.Array:
    return codes.astype(jnp.float32) * scale[..., None]


def _origin_and_step(low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
    origin, end = low.astype(jnp.int32) << 16, high.astype(jnp.int32) << 16
    return origin[..., None], jnp.maximum((end - origin + _LEVELS - 1) // _LEVELS, 1)[..., None]


def encode_positive(groups: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """uint8 codes, and each group's bounds as the top halves of their bit patterns.

    The bits of a float are its logarithm, linear between powers of two. Code 0 is zero alone.
    """
    bits = jnp.minimum(to_bits(lax.stop_gradient(groups)) & 0x7FFFFFFF, 0x7F7E0000)
    least, greatest = _extremes(jnp.where(bits == 0, 0x7F7E0000, bits), bits)
    low = (jnp.clip(least, greatest - _SPAN, greatest) >> 16).astype(jnp.int16)
    high = ((greatest + 0xFFFF) >> 16).astype(jnp.int16)
    origin, step = _origin_and_step(low, high)
    level = _round((bits - origin).astype(jnp.float32) * (1 / step.astype(jnp.float32)), key)
    return jnp.where(bits == 0, 0, jnp.clip(level, 0, _LEVELS) + 1).astype(jnp.uint8), low, high


def decode_positive(codes: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    origin, step = _origin_and_step(low, high)
    return jnp.where(codes == 0, 0, from_bits(origin + (codes.astype(jnp.int32) - 1) * step))


def _root_power(second: jax.Array, sign: int) -> jax.Array:
    """`2 ** (sign * e)`, where `2 ** e` is within a factor of two of `sqrt(second)`."""
    exponent = ((to_bits(second) >> 23) - 127) >> 1
    return from_bits((127 + sign * exponent) << 23)


def encode_moments(
    first: jax.Array, second: jax.Array, key: jax.Array
) -> tuple[jax.Array, jax.Array, Grid]:
    """Codes for Adam's moments, in the shape of the moments."""
    second_codes, low, high = encode_positive(grouped(second), key)
    ratio = grouped(first) * _root_power(decode_positive(second_codes, low, high), -1)
    first_codes, scale = encode_signed(ratio, ~key)
    grid = Grid(scale, low, high)
    return ungrouped(first_codes, first.shape), ungrouped(second_codes, first.shape), grid


def decode_moments(
    first_codes: jax.Array, second_codes: jax.Array, grid: Grid
) -> tuple[jax.Array, jax.Array]:
    second = decode_positive(grouped(second_codes), grid.second_low, grid.second_high)
    first = decode_signed(grouped(first_codes), grid.first_scale) * _root_power(second, 1)
    return ungrouped(first, first_codes.shape), ungrouped(second, first_codes.shape)
