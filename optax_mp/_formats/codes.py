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

from optax_mp._core.platforms import fence, reduce_together
from optax_mp._core.sharding import zeros_beside
from optax_mp._numerics.noise import dither_like, mix
from optax_mp._numerics.packing import round_up
from optax_mp._numerics.rounding import from_bits, to_bits

GROUP = 64
_BINADE = 1 << 23  # a factor of two, in the bits of a float32
_SPAN = 48 * _BINADE  # a second moment further below its group's greatest is raised to there
_LEVELS = 254
_WIDEST_STEP = _BINADE // 5  # a little more than _SPAN / _LEVELS
_CEILING = 0x7F7E0000  # leaves room below inf to round up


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


def _greatest(*bits: jax.Array) -> list[jax.Array]:
    """Each group's greatest in each array. On a CPU, only an integer maximum is vectorized."""
    return reduce_together(list(bits), np.int32(-(2**31)), lax.max, bits[0].ndim - 1)


def _magnitude(x: jax.Array) -> jax.Array:
    """Bits that sort as the absolute values do, with NaN last."""
    return to_bits(x) & 0x7FFFFFFF


def _round(x: jax.Array, least: int, greatest: int, key: jax.Array) -> jax.Array:
    """Stochastic rounding to an integer, which is left in the low bits of the result."""
    dither = ((dither_like(x, key) >> 16).astype(jnp.int32) - 2**15).astype(x.dtype) + 0.5
    return to_bits(jnp.clip(x + dither * 2.0**-16, least, greatest) + 1.5 * 2.0**23)


def _signed_codes(
    groups: jax.Array, magnitude: jax.Array, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """int8 codes and a scale a group. An inf or a NaN goes into the scale, and is not lost."""
    scale = jnp.maximum(from_bits(magnitude) * (1 / 127), jnp.finfo(jnp.float32).tiny)
    return _round(groups * (1 / scale)[..., None], -127, 127, key).astype(jnp.int8), scale


def encode_signed(x: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    groups = grouped(lax.stop_gradient(x))
    codes, scale = _signed_codes(groups, _magnitude(groups).max(-1), key)
    return ungrouped(codes, x.shape), scale


def decode_signed(codes: jax.Array, scale: jax.Array) -> jax.Array:
    return ungrouped(grouped(codes).astype(jnp.float32) * scale[..., None], codes.shape)


def _origin_and_step(low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The bits of a float are its logarithm, linear between powers of two."""
    origin, end = low.astype(jnp.int32) << 16, high.astype(jnp.int32) << 16
    step = jnp.maximum(lax.div(end - origin + _LEVELS - 1, np.int32(_LEVELS)), 1)
    return origin[..., None], step[..., None]


def _second_bits(codes: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    """The bits of the second moments, in groups. Code 0 stands for zero alone."""
    codes, (origin, step) = grouped(codes).astype(jnp.int32), _origin_and_step(low, high)
    return jnp.where(codes == 0, 0, origin + (codes - 1) * step)


def _root_power(bits: jax.Array, sign: int) -> jax.Array:
    """`2 ** (sign * e)`, where `2 ** e` is within a factor of two of the root of a float."""
    return from_bits((127 + sign * (((bits >> 23) - 127) >> 1)) << 23)


def encode_moments(
    first: jax.Array, second: jax.Array, key: jax.Array
) -> tuple[jax.Array, jax.Array, Grid]:
    """Codes for Adam's moments, in the shape of the moments."""
    shape, (first, second) = first.shape, map(grouped, lax.stop_gradient((first, second)))
    bits = jnp.minimum(_magnitude(second), _CEILING)
    # A code is at most one step below its moment, so the ratio has a bound before the codes exist.
    bound = first * _root_power(jnp.maximum(bits - _WIDEST_STEP, 0), -1)
    negated_least, greatest, magnitude = _greatest(
        -jnp.where(bits == 0, _CEILING, bits), bits, _magnitude(bound)
    )
    low = (jnp.clip(-negated_least, greatest - _SPAN, greatest) >> 16).astype(jnp.int16)
    high = ((greatest + 0xFFFF) >> 16).astype(jnp.int16)
    origin, step = _origin_and_step(low, high)
    level = (bits - origin).astype(jnp.float32) * (1 / step.astype(jnp.float32))
    codes = jnp.where(bits == 0, 0, _round(level, 0, _LEVELS, key) + 1).astype(jnp.uint8)
    # Without the fences, each reader of the codes would compute them again.
    second_codes = ungrouped(fence(codes, key), shape)
    ratio = first * _root_power(_second_bits(second_codes, low, high), -1)
    codes, scale = _signed_codes(ratio, magnitude, mix(key))
    return ungrouped(fence(codes, key), shape), second_codes, Grid(scale, low, high)


def decode_moments(
    first_codes: jax.Array, second_codes: jax.Array, grid: Grid
) -> tuple[jax.Array, jax.Array]:
    bits, shape = _second_bits(second_codes, grid.second_low, grid.second_high), first_codes.shape
    first = decode_signed(first_codes, grid.first_scale) * ungrouped(_root_power(bits, 1), shape)
    return first, ungrouped(from_bits(bits), shape)
