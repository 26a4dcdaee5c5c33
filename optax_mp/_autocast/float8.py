"""Matmuls in float8, with current scaling: by the greatest values that the operands have now.

Each row of the left operand and each column of the right has a scale of its own, so that one large
token costs the others nothing. In a gradient's matmul those lie along the sum, and are folded into
the cotangent, which then gets one scale as a whole.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from optax_mp._core.sharding import is_on_a_mesh, on_auto_axes, varying_like
from optax_mp._numerics.rounding import from_bits, to_bits
from optax_mp._programs import jaxprs
from optax_mp._programs.jaxprs import Equation
from optax_mp._programs.precision import FLOAT8_RESULT, FLOAT8_SCALE

MULTIPLE = 16  # of each side, for a GPU's float8 kernels
_LEAST_SIDE = 64
_LEAST_PADDED_SIDE = 512  # padding adds 3% to it at most
_MOST_FAST_TERMS = 16384  # the tensor cores' fast sums keep fewer bits than float32
_MANTISSA = 0x7FFFFF  # of a float32


def _free(x: Any, summed: tuple[int, ...]) -> list[int]:
    return [axis for axis in range(x.ndim) if axis not in summed]


def obstacle(equation: Equation) -> str | None:
    """Why this matmul can't run in float8, or None for a large matmul of two matrices."""
    if jaxprs.name(equation) != "dot_general":
        return f"is a {jaxprs.MATMULS[jaxprs.name(equation)]}"
    _, (batch_axes, _) = jaxprs.dimension_numbers(equation)
    if batch_axes:
        return "has batch axes, as an attention's matmuls do without a fused kernel"
    for side in jaxprs.dimensions(equation)[1:]:
        # A symbolic size counts as large.
        if isinstance(side, int) and side < (
            _LEAST_PADDED_SIDE if side % MULTIPLE else _LEAST_SIDE
        ):
            return f"has a side of {side}, which is too short, or too short to pad"
    return None


class _Scaled(NamedTuple):
    values: jax.Array
    scale: jax.Array  # an inf or a NaN among the values ends up here, and so in the matmul


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _scale_of(x: jax.Array, dtype: Any, axis: int | None) -> jax.Array:
    """The scale is a power of two, so that a result in bfloat16 is scaled back exactly."""
    least = jnp.abs(x).max(axis, keepdims=True).astype(jnp.float32) / float(jnp.finfo(dtype).max)
    least = jnp.maximum(least, jnp.finfo(jnp.float32).tiny)
    power = from_bits((to_bits(least) + _MANTISSA) & ~_MANTISSA)
    return jnp.where(jnp.isfinite(least), power, least)


@_scale_of.defjvp
def _refuse_second_derivatives(*_: Any) -> Any:
    raise TypeError(
        "products='float8' has no second derivatives: they would be rounded to 8 bits with no "
        "scale. Take them under an autocast without that option."
    )


def _scaled(x: jax.Array, dtype: Any, axis: int | None = None) -> _Scaled:
    scale = checkpoint_name(_scale_of(x, dtype, axis), FLOAT8_SCALE)
    values = (x.astype(jnp.float32) * (1 / scale)).astype(dtype)
    # Without the barrier XLA fuses the cast with its transposition, into one slow kernel.
    return _Scaled(lax.optimization_barrier(values), scale)


def _dot(a: jax.Array, b: jax.Array, axes: tuple[int, int], in_float32: bool) -> jax.Array:
    terms = a.shape[axes[0]]
    is_short = isinstance(terms, int) and terms <= _MOST_FAST_TERMS
    precision = lax.Precision.DEFAULT if is_short else lax.Precision.HIGHEST
    # Never float16, which the result would overflow before it is scaled back.
    numbers, dtype = ((axes[:1], axes[1:]), ((), ())), jnp.float32 if in_float32 else jnp.bfloat16
    return lax.dot_general(a, b, numbers, precision, preferred_element_type=dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(in_float32: bool, a: jax.Array, b: jax.Array) -> jax.Array:
    return _forward(in_float32, a, b)[0]


def _forward(in_float32: bool, a: jax.Array, b: jax.Array) -> tuple[jax.Array, tuple]:
    left, right = _scaled(a, jnp.float8_e4m3fn, 1), _scaled(b, jnp.float8_e4m3fn, 0)
    raw = _dot(left.values, right.values, (1, 0), in_float32)
    # A checkpoint saves this one, as the scaled result would take a pass of its own.
    raw = checkpoint_name(raw, f"{FLOAT8_RESULT} of {a.shape} and {b.shape}")
    return (raw.astype(jnp.float32) * left.scale * right.scale).astype(a.dtype), (left, right)


def _backward(in_float32: bool, operands: tuple, cotangent: jax.Array) -> tuple:
    # In bfloat16, which has the range, or XLA would keep a float32 copy for its four readers.
    (left, right), stored = operands, lax.optimization_barrier(cotangent.astype(jnp.bfloat16))
    for_left, for_right = (
        _scaled(stored * x.scale.astype(stored.dtype), jnp.float8_e5m2) for x in (right, left)
    )
    of_left = _dot(for_left.values, right.values, (1, 1), in_float32)
    of_right = _dot(left.values, for_right.values, (0, 0), in_float32)
    pairs = (of_left, for_left.scale), (of_right, for_right.scale)
    return tuple((raw.astype(jnp.float32) * scale).astype(cotangent.dtype) for raw, scale in pairs)


_matmul.defvjp(_forward, _backward)


def _padded(x: jax.Array) -> jax.Array:
    """Pads before the cast, whose kernel then does both.

    On a mesh XLA pads each device's part itself.
    """
    widths = [(0, -side % MULTIPLE if isinstance(side, int) else 0) for side in x.shape]
    return jnp.pad(x, widths) if any(map(any, widths)) and not is_on_a_mesh(x) else x


def run(equation: Equation, left: jax.Array, right: jax.Array, in_float32: bool) -> jax.Array:
    """Runs a matmul in float8.

    With `in_float32`, its sums come out in float32 and are rounded afterwards.
    """
    in_float32 |= left.dtype == jnp.float32
    (left_summed, right_summed), _ = jaxprs.dimension_numbers(equation)
    result = equation.outvars[0].aval
    length = math.prod(left.shape[axis] for axis in left_summed)

    def as_matrices(left: jax.Array, right: jax.Array) -> jax.Array:
        a = left.transpose(*_free(left, left_summed), *left_summed).reshape(-1, length)
        b = right.transpose(*right_summed, *_free(right, right_summed)).reshape(length, -1)
        # Under shard_map, a custom derivative needs operands that vary along the same axes.
        product = _matmul(in_float32, *map(_padded, varying_like((a, b), (a, b))))
        return product[: a.shape[0], : b.shape[1]].reshape(result.shape)

    return on_auto_axes(
        as_matrices,
        left,
        right,
        like=jax.ShapeDtypeStruct(result.shape, left.dtype, sharding=result.sharding),
    )
