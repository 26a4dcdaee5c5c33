"""Matmuls in float8, with current scaling: each operand by its own greatest value."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_mp._core.sharding import on_auto_axes, varying_like
from optax_mp._numerics.rounding import from_bits, to_bits
from optax_mp._programs import jaxprs
from optax_mp._programs.jaxprs import Equation

_LEAST_SIDE = 64
_MULTIPLE = 16  # a GPU's float8 kernels pad to it
_MANTISSA = 0x7FFFFF  # of a float32


def _free(x: Any, summed: tuple[int, ...]) -> list[int]:
    return [axis for axis in range(x.ndim) if axis not in summed]


def suits(equation: Equation) -> bool:
    """Large matmuls of two matrices. Attention's own have batch axes, and stay in 16 bits."""
    if jaxprs.name(equation) != "dot_general":
        return False
    _, (batch_axes, _) = jaxprs.dimension_numbers(equation)
    _, *sides = jaxprs.sides(equation)
    known = [side for side in sides if isinstance(side, int)]  # a symbolic size counts as large
    return not batch_axes and all(side >= _LEAST_SIDE and side % _MULTIPLE == 0 for side in known)


class _Scaled(NamedTuple):
    values: jax.Array
    unit: jax.Array  # an inf or a NaN among the values ends up here, and so in the matmul


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _scaled(x: jax.Array, dtype: Any) -> _Scaled:
    """The unit is a power of two, so a result in bfloat16 is scaled back exactly."""
    least = jnp.abs(x).max().astype(jnp.float32) / float(jnp.finfo(dtype).max)
    least = jnp.maximum(least, jnp.finfo(jnp.float32).tiny)
    power = from_bits((to_bits(least) + _MANTISSA) & ~_MANTISSA)
    unit = jnp.where(jnp.isfinite(least), power, least)
    return _Scaled((x.astype(jnp.float32) * (1 / unit)).astype(dtype), unit)


@_scaled.defjvp
def _refuse_second_derivatives(*_: Any) -> Any:
    raise TypeError(
        "products='float8' has no second derivatives: they would be rounded to 8 bits with no "
        "scale. Take them under an autocast without that option."
    )


def _dot(
    a: _Scaled, b: _Scaled, axes: tuple[int, int], precision: lax.Precision, in_float32: bool
) -> jax.Array:
    # Never float16, which the result would overflow before it is scaled back.
    numbers, dtype = ((axes[:1], axes[1:]), ((), ())), jnp.float32 if in_float32 else jnp.bfloat16
    raw = lax.dot_general(a.values, b.values, numbers, precision, preferred_element_type=dtype)
    return raw * (a.unit * b.unit).astype(dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(in_float32: bool, a: jax.Array, b: jax.Array) -> jax.Array:
    return _forward(in_float32, a, b)[0]


def _forward(in_float32: bool, a: jax.Array, b: jax.Array) -> tuple[jax.Array, tuple]:
    left, right = _scaled(a, jnp.float8_e4m3fn), _scaled(b, jnp.float8_e4m3fn)
    result = _dot(left, right, (1, 0), lax.Precision.DEFAULT, in_float32)
    return result.astype(a.dtype), (left, right)


def _backward(in_float32: bool, operands: tuple, cotangent: jax.Array) -> tuple:
    # HIGHEST turns off the fast accumulation, which gradients don't bear.
    (left, right), grad = operands, _scaled(cotangent, jnp.float8_e5m2)
    of_left = _dot(grad, right, (1, 1), lax.Precision.HIGHEST, in_float32)
    of_right = _dot(left, grad, (0, 0), lax.Precision.HIGHEST, in_float32)
    return of_left.astype(cotangent.dtype), of_right.astype(cotangent.dtype)


_matmul.defvjp(_forward, _backward)


def run(equation: Equation, left: jax.Array, right: jax.Array, in_float32: bool) -> jax.Array:
    """`in_float32` tells whether the sums come out in float32, and are rounded afterwards."""
    in_float32 |= left.dtype == jnp.float32
    (left_summed, right_summed), _ = jaxprs.dimension_numbers(equation)
    result = equation.outvars[0].aval
    length = math.prod(left.shape[axis] for axis in left_summed)

    def as_matrices(left: jax.Array, right: jax.Array) -> jax.Array:
        a = left.transpose(*_free(left, left_summed), *left_summed).reshape(-1, length)
        b = right.transpose(*right_summed, *_free(right, right_summed)).reshape(length, -1)
        # Under shard_map, a custom derivative needs operands that vary along the same axes.
        return _matmul(in_float32, *varying_like((a, b), (a, b))).reshape(result.shape)

    return on_auto_axes(
        as_matrices,
        left,
        right,
        like=jax.ShapeDtypeStruct(result.shape, left.dtype, sharding=result.sharding),
    )
