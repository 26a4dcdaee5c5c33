"""Quantizing moments to 8 bits, with scales for each group.

Signed values are quantized linearly, under a float32 scale, and second moments logarithmically,
between the group's least and greatest value, so an outlier costs its neighbours little. Adam's
first moment is divided by about the root of the second before it is quantized, for the same reason.

All rounding is stochastic: with b2 = 0.999 a step moves a moment by less than one level, and
rounding to nearest would freeze it.

Fitting the scales is a reduction over arrays that are cut into groups. Quantizing is elementwise,
with a function that spreads each group's value over its elements.

As saved, trailing axes are merged until they hold 64 elements, and cut into groups along that
axis. `"int8_columns"` instead cuts the latest axis before the last that has 64 elements, if there
is one. With `low` and `high` shifted left by 16 bits and `step = max(ceil((high - low) / 254),
1)`, the second moment `v` has the float32 bits `low + (q - 1) * step` for the stored value `q`, or
is zero for `q = 0`. The first moment is `q * first_scale * 2^floor(e / 2)`, where `e` is the
exponent of `v` (-127 for zero). Muon's and Lion's momentum is `q * scale`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_mp._core.platforms import by_platform, fence
from optax_mp._formats.groups import Groups
from optax_mp._numerics.noise import Rounding, dither_like, noise_like
from optax_mp._numerics.rounding import from_bits, to_bits

Spread = Callable[[jax.Array], jax.Array]

_BINADE = 1 << 23  # a factor of two, in the bits of a float32
_SPAN = 48 * _BINADE  # the most that a group's levels cover
_FREE_SPAN = 14 * _BINADE  # the most that they cover for the sake of a few tiny elements
_BITS_OF_256 = 0x43800000
_LEVELS = 254
_IN_A_THREAD = 16
_WIDEST_STEP = _BINADE // 4  # a little more than _SPAN with its margins, over _LEVELS
_CEILING = 0x7F7E0000  # leaves room below inf to round up
_INF = 0x7F800000
_NONE = _CEILING >> 16  # the least of no values


class Scales(NamedTuple):
    """What the quantized values of Adam's two moments mean, for each group."""

    first_scale: jax.Array
    second_low: jax.Array
    second_high: jax.Array


def _magnitude(x: jax.Array) -> jax.Array:
    """Bits that sort as the absolute values do, with NaN last. A CPU vectorizes their maximum."""
    return to_bits(lax.stop_gradient(x)) & 0x7FFFFFFF


def _round(x: jax.Array, least: int, greatest: int, noise: jax.Array) -> jax.Array:
    """Stochastic rounding to an integer, less `least`. There may be 256 to choose from.

    From 256 to 512 a float's mantissa is a fixed-point number with 15 fractional bits, which is far
    cheaper to reach than by a conversion. The shift must stay: were the integer in the float's own
    lowest bits, CUDA 13.0 would assemble their store as a conversion of the float's value.
    """
    fixed = to_bits(jnp.clip(x, least, greatest) + (256 - least))
    return ((fixed + (noise >> 17).astype(jnp.int32)) >> 15) - (_BITS_OF_256 >> 15)


def _scale_for(magnitude: jax.Array) -> jax.Array:
    """The scale that fits a magnitude. An inf or a NaN goes into the scale, and so is not lost."""
    return jnp.maximum(from_bits(magnitude) * (1 / 127), jnp.finfo(jnp.float32).tiny)


def fit_scale(groups: Groups, x: jax.Array) -> jax.Array:
    return _scale_for(_magnitude(x).max(groups.within))


def encode_signed(spread: Spread, x: jax.Array, scale: jax.Array, key: jax.Array) -> jax.Array:
    level = _round(lax.stop_gradient(x) * spread(1 / scale), -127, 127, dither_like(x, key))
    return (level - 127).astype(jnp.int8)


def decode_signed(spread: Spread, quantized: jax.Array, scale: jax.Array) -> jax.Array:
    return quantized.astype(jnp.float32) * spread(scale)


def _ends(scales: Scales) -> tuple[jax.Array, jax.Array]:
    return scales.second_low.astype(jnp.int32) << 16, scales.second_high.astype(jnp.int32) << 16


def _origin_and_step(scales: Scales) -> tuple[jax.Array, jax.Array]:
    """Where a group's levels start, and their spacing, in the bits of a float.

    Those bits are its logarithm, linear between powers of two.
    """
    origin, end = _ends(scales)
    return origin, jnp.maximum(lax.div(end - origin + _LEVELS - 1, np.int32(_LEVELS)), 1)


def _second_bits(spread: Spread, quantized: jax.Array, scales: Scales) -> jax.Array:
    """The bits of the second moments. Level 0 stands for zero alone."""
    origin, step = _origin_and_step(scales)
    bits = spread(origin) + (quantized.astype(jnp.int32) - 1) * spread(step)
    return jnp.where(quantized == 0, 0, bits)


def _root_power(bits: jax.Array, sign: int) -> jax.Array:
    """`2 ** (sign * e)`, where `2 ** e` is within a factor of two of the root of a float."""
    power = ((bits >> 1) + (127 << 22)) & 0x7F800000
    return from_bits(power if sign > 0 else (254 << 23) - power)


def _bounded_bits(second: jax.Array) -> jax.Array:
    return jnp.minimum(_magnitude(second), _CEILING)


class Spans(NamedTuple):
    """For each group, the bits of its least, mean and greatest second moment that is not zero."""

    least: jax.Array
    mean: jax.Array
    greatest: jax.Array


class _Statistic(NamedTuple):
    """The least, the sum or the greatest in each group, of integers that are not negative.

    Attributes:
        narrow: Takes them to 15 bits, and keeps their order.
    """

    combine: Callable[[jax.Array, jax.Array], jax.Array]
    of: jax.Array
    narrow: Callable[[jax.Array], jax.Array] = lambda x: x


def _reduce(axis: int, *statistics: _Statistic) -> list[jax.Array]:
    """Computes all the statistics in one kernel, as `reduce_together` does."""

    def start(statistic: _Statistic, dtype: Any) -> np.generic:
        return dtype(np.iinfo(dtype).max if statistic.combine is lax.min else 0)

    def combined(these: Any, those: Any) -> list[jax.Array]:
        return [x.combine(a, b) for x, a, b in zip(statistics, these, those)]

    def at_once(*arrays: jax.Array) -> list[jax.Array]:
        narrow = [each.narrow(x).astype(jnp.int16) for each, x in zip(statistics, arrays)]
        return list(lax.reduce(narrow, [start(x, np.int16) for x in statistics], combined, [axis]))

    def in_threads_first(*arrays: jax.Array) -> list[jax.Array]:
        # For one reduction of several arrays a GPU gives each thread two elements, and spends most
        # of its instructions on passing results on. These it fuses into one kernel just as well,
        # in which a thread loads a whole group, 16 bytes at a time.
        def reduced(each: _Statistic, x: jax.Array) -> jax.Array:
            runs = x.astype(jnp.int32).reshape(
                *x.shape[:axis], -1, _IN_A_THREAD, *x.shape[axis + 1 :]
            )
            parts = jnp.unstack(runs, axis=axis + 1)
            partial = each.narrow(functools.reduce(each.combine, parts))
            whole = lax.reduce(partial, start(each, np.int32), each.combine, [axis])
            return whole.astype(jnp.int16)

        return list(map(reduced, statistics, arrays))

    arrays = (x.of for x in statistics)
    results = by_platform(*arrays, cpu=at_once, accelerator=in_threads_first, tpu=at_once)
    return [x.astype(jnp.int32) for x in results]


def _top_half(bits: jax.Array) -> jax.Array:
    """The top 16 of a magnitude's bits, rounded up. Inf and NaN stay what they are."""
    return (jnp.minimum(bits, 0x7FC00000) + 0xFFFF) >> 16


def _least_but_zero(bits: jax.Array) -> _Statistic:
    """The top half of the least magnitude that isn't zero, or `_NONE`. Zero wraps around."""
    return _Statistic(lax.min, (bits - 1) & 0x7FFFFFFF, lambda x: jnp.minimum(x >> 16, _NONE))


def _ratio_bound(first: jax.Array, second: jax.Array) -> _Statistic:
    """A bound on the first moment over the root of the quantized second.

    Quantizing lowers a moment by one level at most, so it is known beforehand.
    """
    lowered = jnp.maximum(to_bits(lax.stop_gradient(second)) - _WIDEST_STEP, 0)
    return _Statistic(lax.max, _magnitude(first * _root_power(lowered, -1)), _top_half)


def initial_scales(groups: Groups, first: jax.Array, second: jax.Array, old: Scales) -> Scales:
    """Scales for moments that are at hand."""
    bits = _bounded_bits(second)
    statistics = _least_but_zero(bits), _Statistic(lax.max, bits, _top_half)
    halves = _reduce(groups.within, *statistics, _ratio_bound(first, second))
    least, greatest, ratio = (x << 16 for x in halves)
    return _fitted(Spans(least, least, greatest), ratio, old)


def next_scales(
    groups: Groups,
    first_quantized: jax.Array,
    second_quantized: jax.Array,
    old: Scales,
    grad: jax.Array,
    average: Callable,
) -> Scales:
    """Scales for the moments after `grad`, bounded from the old levels and the gradient's extremes.

    Given the exact second moments to reduce in several ways, a GPU would write them to memory.
    """
    exact = average(*decode_moments(groups.beside, first_quantized, second_quantized, old), grad)
    size, is_zero = _magnitude(grad), second_quantized == 0
    low_level, first_grad, total, count, high_level, high_grad, ratio = _reduce(
        groups.within,
        _Statistic(lax.min, jnp.where(is_zero, 255, second_quantized)),
        _least_but_zero(jnp.where(is_zero, size, 0)),
        _Statistic(lax.add, second_quantized),
        _Statistic(lax.add, ~is_zero),
        _Statistic(lax.max, second_quantized),
        _Statistic(lax.max, size, _top_half),
        _ratio_bound(*exact),
    )
    # `average` may have cut an inf short, which must end up in the scale.
    ratio = jnp.where(high_grad < _INF >> 16, ratio, high_grad)

    def after(level: jax.Array, grad_half: jax.Array) -> jax.Array:
        second = from_bits(_second_bits(lambda x: x, level, old))
        return _bounded_bits(average(jnp.zeros_like(second), second, from_bits(grad_half << 16))[1])

    zero = jnp.zeros_like(total)
    starts = first_grad < _NONE  # an element gets its first gradient
    least = jnp.where(count > 0, after(low_level, zero), _CEILING)
    least = jnp.minimum(least, jnp.where(starts, after(zero, first_grad), _CEILING))
    mean = jnp.where(starts, least, after(lax.div(total, jnp.maximum(count, 1)), zero))
    return _fitted(Spans(least, mean, after(high_level, high_grad)), ratio << 16, old)


def _fitted(spans: Spans, ratio: jax.Array, old: Scales) -> Scales:
    """The `old` scales while they are still valid, as new ones round all second moments again.

    One that lies below the lowest level is raised to it, which only shortens that element's steps.
    """
    least, mean, greatest = spans
    # The mean lies this near the top only if five elements or fewer are far below.
    reach = jnp.clip(12 * jnp.clip(greatest - mean, 0, _SPAN // 12), _FREE_SPAN, _SPAN)
    floor = jnp.clip(least, greatest - reach, greatest)
    margin = (greatest - floor) >> 5
    low, high = _ends(old)
    is_raised = least < floor
    covers = (greatest <= high) & (low <= floor + jnp.where(is_raised, 2 * margin, 0))
    is_still_valid = covers & (high - low <= greatest - floor + 4 * margin + (2 << 16))
    # The raised elements would otherwise pull the floor down after themselves, a margin at a time.
    low = jnp.where(is_still_valid, low, jnp.maximum(floor - jnp.where(is_raised, 0, margin), 0))
    high = jnp.where(
        is_still_valid, high, greatest + jnp.minimum(margin, _CEILING - greatest) + 0xFFFF
    )
    return Scales(_scale_for(ratio), (low >> 16).astype(jnp.int16), (high >> 16).astype(jnp.int16))


def encode_moments(
    spread: Spread, first: jax.Array, second: jax.Array, scales: Scales, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    bits, (origin, step) = to_bits(lax.stop_gradient(second)), _origin_and_step(scales)
    level = (bits - spread(origin)).astype(jnp.float32) * spread(1 / step.astype(jnp.float32))
    level = _round(level, 0, _LEVELS, noise_like(level, key, Rounding.SECOND_MOMENT))
    # Without the fences, each reader of the quantized values would compute them again.
    second_quantized = fence(jnp.where(bits == 0, 0, level + 1).astype(jnp.uint8), key)
    ratio = first * _root_power(_second_bits(spread, second_quantized, scales), -1)
    return fence(encode_signed(spread, ratio, scales.first_scale, key), key), second_quantized


def decode_moments(
    spread: Spread, first_quantized: jax.Array, second_quantized: jax.Array, scales: Scales
) -> tuple[jax.Array, jax.Array]:
    bits = _second_bits(spread, second_quantized, scales)
    first = decode_signed(spread, first_quantized, scales.first_scale) * _root_power(bits, 1)
    return first, from_bits(bits)
