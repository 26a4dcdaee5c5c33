"""An image's first convolution on a GPU's tensor cores, as accurate as in float32.

In true float32 it takes a tenth of a step. In plain TF32, which keeps 11 bits of each pixel, a
pretrained ViT's gradient is 36% off instead of 2%. So a float32 operand is split into two TF32
parts, which go side by side as more channels. The derivatives bear plain TF32.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from optax_mp._autocast import matmuls
from optax_mp._programs.jaxprs import Equation

_TF32 = lax.Precision.HIGH
_CHANNELS = 4  # the tensor cores take a multiple of this


def _parts(x: jax.Array) -> list[jax.Array]:
    if x.dtype != jnp.float32:  # TF32 holds every 16-bit value
        return [x.astype(jnp.float32)]
    high = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=10)
    return [high, x - high]


def _side_by_side(parts: Sequence[jax.Array], axis: int) -> jax.Array:
    joined = jnp.concatenate(parts, axis)
    widths = [(0, -size % _CHANNELS if i == axis else 0) for i, size in enumerate(joined.shape)]
    return jnp.pad(joined, widths)


def _in_parts(equation: Equation, images: jax.Array, kernel: jax.Array) -> jax.Array:
    (image, *image_rest), (weight, *weight_rest) = _parts(images), _parts(kernel)
    pairs = [
        (image, weight),
        *((x, weight) for x in image_rest),
        *((image, w) for w in weight_rest),
    ]
    numbers = equation.params["dimension_numbers"]
    operands = map(_side_by_side, zip(*pairs), (numbers.lhs_spec[1], numbers.rhs_spec[1]))
    return matmuls.in_float32(equation, list(operands), _TF32)


def run(equation: Equation, images: jax.Array, kernel: jax.Array) -> jax.Array:
    """Runs the convolution. Its operands may be stored in 16 bits."""

    def jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, Any]:
        pairs = (tangents[0], primals[1]), (primals[0], tangents[1])
        moving = (x for x, dx in zip(pairs, tangents) if not isinstance(dx, SymbolicZero))
        terms = [matmuls.in_float32(equation, x, _TF32) for x in moving]
        return convolve(*primals), functools.reduce(lax.add, terms)

    convolve = jax.custom_jvp(lambda *operands: _in_parts(equation, *operands))
    convolve.defjvp(jvp, symbolic_zeros=True)
    return convolve(images, kernel)
