"""Matrix products in float8, with current scaling: each operand by its own greatest value."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_mp._core import jaxprs
from optax_mp._core.jaxprs import Equation
from optax_mp._core.sharding import on_auto_axes, varying_like

_LEAST_SIDE = 64
_MULTIPLE = 16  # a GPU's float8 kernels pad to it


def _free(x: Any, summed: tuple[int, ...]) -> list[int]:
    return [axis for axis in range(x.ndim) if axis not in summed]


def suits(equation: Equation) -> bool:
    """Large products of two matrices. Attention's own have batch axes, and stay in 16 bits."""
    if jaxprs.name(equation) != "dot_general":
        return False
    _, (batch_axes, _) = jaxprs.dimension_numbers(equation)
    _, *sides = jaxprs.sides(equation)
    return not batch_axes and all(side >= _LEAST_SIDE and side % _MULTIPLE == 0 for side in sides)


class _Scaled(NamedTuple):
    values: jax.Array
    unit: jax.Array  # an inf or a NaN among the values ends up here, and so in the product


def _scaled(x: jax.Array, dtype: Any) -> _Scaled:
    largest = float(jnp.finfo(dtype).max)
    unit = jnp.abs(x).max().astype(jnp.float32) / largest
    unit = jnp.maximum(unit, jnp.finfo(jnp.float32).tiny)
    return _Scaled(jnp.clip(x.astype(jnp.float32) / unit, -largest, largest).astype(dtype), unit)


def _dot(a: _Scaled, b: _Scaled, axes: tuple[int, int], precision: lax.Precision) -> jax.Array:
    numbers = ((axes[:1], axes[1:]), ((), ()))
    raw = lax.dot_general(
        a.values, b.values, numbers, precision, preferred_element_type=jnp.float32
    )
    return raw * (a.unit * b.unit)


@jax.custom_vjp
def _matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    return _forward(a, b)[0]


def _forward(a: jax.Array, b: jax.Array) -> tuple[jax.Array, tuple[_Scaled, _Scaled]]:
    left, right = _scaled(a, jnp.float8_e4m3fn), _scaled(b, jnp.float8_e4m3fn)
    return _dot(left, right, (1, 0), lax.Precision.DEFAULT).astype(a.dtype), (left, right)


def _backward(
    operands: tuple[_Scaled, _Scaled], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    # HIGHEST turns off the fast accumulation, which gradients don't bear.
    (left, right), grad = operands, _scaled(cotangent, jnp.float8_e5m2)
    of_left = _dot(grad, right, (1, 1), lax.Precision.HIGHEST)
    of_right = _dot(left, grad, (0, 0), lax.Precision.HIGHEST)
    return of_left.astype(cotangent.dtype), of_right.astype(cotangent.dtype)


_matmul.defvjp(_forward, _backward)


def product(equation: Equation, left: jax.Array, right: jax.Array) -> jax.Array:
    (left_summed, right_summed), _ = jaxprs.dimension_numbers(equation)
    result = equation.outvars[0].aval
    length = math.prod(left.shape[axis] for axis in left_summed)

    def as_matrices(left: jax.Array, right: jax.Array) -> jax.Array:
        a = left.transpose(*_free(left, left_summed), *left_summed).reshape(-1, length)
        b = right.transpose(*right_summed, *_free(right, right_summed)).reshape(length, -1)
        # Under shard_map, a custom derivative needs operands that vary along the same axes.
        return _matmul(*varying_like((a, b), (a, b))).reshape(result.shape)

    return on_auto_axes(
        as_matrices,
        left,
        right,
        like=jax.ShapeDtypeStruct(result.shape, left.dtype, sharding=result.sharding),
    )
