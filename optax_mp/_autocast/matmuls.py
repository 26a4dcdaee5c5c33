"""Running one matmul as its rule says."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from optax_mp._autocast import float8
from optax_mp._autocast.rules import Arithmetic, Rule
from optax_mp._autocast.values import Values
from optax_mp._core import jaxprs
from optax_mp._core.jaxprs import Equation


def _cast(operands: Sequence[Any], dtype: Any) -> list[Any]:
    """A ragged product has a third operand, the sizes of its groups."""
    return [*(lax.convert_element_type(x, dtype) for x in operands[:2]), *operands[2:]]


def in_float32(equation: Equation, operands: Sequence[Any]) -> jax.Array:
    """Without `HIGHEST`, a GPU would round the operands to TF32, and a TPU to bfloat16."""
    return jaxprs.bind(
        equation,
        _cast(operands, jnp.float32),
        precision=(lax.Precision.HIGHEST, lax.Precision.HIGHEST),
        preferred_element_type=np.dtype(jnp.float32),
    )[0]


def _with_result_in(dtype: Any, equation: Equation, *operands: Any) -> jax.Array:
    # XLA sums a 16-bit matmul in float32, and JAX gives its derivatives the same dtypes.
    return jaxprs.bind(equation, operands, preferred_element_type=np.dtype(dtype))[0]


def _with_float32_result(equation: Equation, operands: Sequence[Any]) -> jax.Array:
    """JAX's own derivative would multiply by a float32 cotangent, off the tensor cores."""
    exact = functools.partial(_with_result_in, jnp.float32, equation)
    rounded = functools.partial(_with_result_in, operands[0].dtype, equation)

    def jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
        terms = [
            rounded(*primals[:side], tangents[side], *primals[side + 1 :]).astype(jnp.float32)
            for side in (0, 1)
            if not isinstance(tangents[side], SymbolicZero)
        ]
        # `exact`, and not `matmul`: a checkpoint's policy must see that this is a matmul.
        return exact(*primals), functools.reduce(lax.add, terms)

    matmul = jax.custom_jvp(lambda *operands: exact(*operands))
    matmul.defjvp(jvp, symbolic_zeros=True)
    return matmul(*operands)


def _from_16_bits(dtype: Any, fn: Callable, *arguments: Any) -> Any:
    """The float32 function `fn`, whose matmuls take operands in `dtype` and give float32."""
    program = jax.make_jaxpr(fn)(*arguments)
    values = Values(program, arguments, None)
    for equation in jaxprs.equations(program):
        operands = list(map(values.stored, equation.invars))
        if jaxprs.name(equation) in jaxprs.MATMULS:
            results = [_with_result_in(jnp.float32, equation, *_cast(operands, dtype))]
        else:
            results = jaxprs.bind(equation, operands)
        values.write(equation.outvars, results)
    return values.stored(*jaxprs.bare(program).outvars)


def _reduced_in_float32(equation: Equation, operands: Sequence[Any]) -> jax.Array:
    """The matmul and both its gradients have float32 results, which the devices then add.

    Which sums are split is known only to the compiler, so all are treated alike.
    """
    dtype, exact = operands[0].dtype, functools.partial(_with_result_in, jnp.float32, equation)

    def gradient(side: int, cotangent: jax.Array, *operands: Any) -> jax.Array:
        def by_side(x: jax.Array) -> jax.Array:
            return exact(*operands[:side], x, *operands[side + 1 :])

        return jax.linear_transpose(by_side, operands[side])(cotangent)[0]

    def backward(operands: tuple, cotangent: jax.Array) -> tuple:
        arguments = cotangent, *_cast(operands, jnp.float32)
        sides = (functools.partial(gradient, side) for side in (0, 1))
        gradients = [_from_16_bits(dtype, fn, *arguments).astype(dtype) for fn in sides]
        return *gradients, *[None] * len(operands[2:])

    matmul = jax.custom_vjp(lambda *operands: exact(*operands))
    matmul.defvjp(lambda *operands: (exact(*operands), operands), backward)
    return matmul(*operands)


def lowered(equation: Equation, operands: Sequence[Any], rule: Rule, how: Arithmetic) -> jax.Array:
    operands = _cast(operands, how.dtype)
    stays_exact = rule is Rule.BEFORE_A_CHOICE and how.dtype != jnp.float32
    if how.in_float8 and not stays_exact and float8.suits(equation):
        return float8.run(equation, operands[0], operands[1], how.reduces_in_float32)
    if how.reduces_in_float32:
        result = _reduced_in_float32(equation, operands)
        return result if stays_exact else result.astype(how.dtype)
    if stays_exact:
        return _with_float32_result(equation, operands)
    return _with_result_in(how.dtype, equation, *operands)
