"""Running one matmul as its rule says."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from optax_mp._autocast import float8, matmul_graph, rules
from optax_mp._autocast.attention import Keys
from optax_mp._autocast.plan import Decision
from optax_mp._autocast.rules import Arithmetic, Rule
from optax_mp._autocast.values import Values
from optax_mp._core import platforms
from optax_mp._core.dtypes import SIXTEEN_BITS
from optax_mp._numerics import rounding
from optax_mp._programs import jaxprs
from optax_mp._programs.jaxprs import Equation


def _cast(operands: Sequence[Any], dtype: Any) -> list[Any]:
    """Casts the two matrices.

    A ragged matmul has a third operand, the sizes of its groups, which stays.
    """
    return [*(lax.convert_element_type(x, dtype) for x in operands[:2]), *operands[2:]]


def in_float32(
    equation: Equation, operands: Sequence[Any], precision: lax.Precision = lax.Precision.HIGHEST
) -> jax.Array:
    """Runs a matmul in full float32.

    Without `HIGHEST`, a GPU would round its operands to TF32, and a TPU to bfloat16.
    """
    return jaxprs.bind(
        equation,
        _cast(operands, jnp.float32),
        precision=(precision, precision),
        preferred_element_type=np.dtype(jnp.float32),
    )[0]


def _with_result_in(dtype: Any, equation: Equation, *operands: Any) -> jax.Array:
    # XLA sums a 16-bit matmul in float32, and JAX gives its derivatives the same dtypes.
    def plain(*operands: Any) -> jax.Array:
        return jaxprs.bind(equation, operands, preferred_element_type=np.dtype(dtype))[0]

    def upcast_first(*operands: Any) -> jax.Array:
        with jax.named_scope(matmul_graph.CPU_FORM):
            return in_float32(equation, operands)

    widens = dtype == jnp.float32 and operands[0].dtype == jnp.bfloat16
    if widens and platforms.CPU_LACKS_WIDENING_MATMULS and not rules.is_convolution(equation):
        return platforms.by_hardware(*operands, cpu=upcast_first, accelerator=plain)
    return plain(*operands)


def _with_float32_result(equation: Equation, operands: Sequence[Any]) -> jax.Array:
    """A 16-bit matmul with a float32 result.

    JAX's own derivative would multiply by a float32 cotangent, off the tensor cores.
    """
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


def _rounded(equation: Equation, operands: Sequence[Any], rule: Rule, how: Arithmetic) -> jax.Array:
    operands, float32_result = _cast(operands, how.dtype), rule not in rules.STORED_IN_16_BITS
    if how.in_float8 and rule in rules.IN_FLOAT8 and not float8.obstacle(equation):
        return float8.run(equation, operands[0], operands[1], how.reduces_in_float32)
    if how.reduces_in_float32:
        result = _reduced_in_float32(equation, operands)
        return result if float32_result else result.astype(how.dtype)
    if float32_result and how.dtype != jnp.float32:
        return _with_float32_result(equation, operands)
    return _with_result_in(how.dtype, equation, *operands)


def _replaced(operands: Sequence[Any], side: int, x: jax.Array) -> list[Any]:
    return [x if index == side else operand for index, operand in enumerate(operands)]


def _exactly(equation: Equation, operands: Sequence[Any], side: int, how: Arithmetic) -> jax.Array:
    """Multiplies zeros and ones with a table, which is operand number `side`, on the tensor cores
    and with no bit lost.
    """
    table, (_, rows, _, columns) = operands[side], jaxprs.dimensions(equation)
    if table.dtype in SIXTEEN_BITS:
        return _rounded(equation, operands, Rule.ONE_HOT, how._replace(dtype=table.dtype))
    if rules.is_small(rows) or rules.is_small(columns):
        return in_float32(equation, operands)
    # Three bfloat16 hold a float32. The first takes the whole derivative.
    dtype = np.dtype(jnp.bfloat16)
    high = rounding.nearest(table, dtype)
    rest = lax.stop_gradient(table - high)
    middle = rounding.nearest(rest, dtype)
    low, middle, high = (
        _rounded(equation, _replaced(operands, side, x), Rule.ONE_HOT, how._replace(dtype=dtype))
        for x in (rest - middle, middle, high)
    )
    return low + middle + high


def _with_centred_keys(
    equation: Equation, operands: Sequence[Any], keys: Keys, how: Arithmetic
) -> jax.Array:
    """`q·k` as `q·(k - mean) + q·mean`. The second is the same for all keys, and in float32."""
    mean = lax.stop_gradient(operands[keys.side].mean(keys.axis, keepdims=True))
    centred = _replaced(operands, keys.side, operands[keys.side] - mean)
    offsets = in_float32(equation, _replaced(operands, keys.side, mean))
    return _rounded(equation, centred, Rule.CHOICE, how) + offsets


def downcast(
    equation: Equation, operands: Sequence[Any], decision: Decision, how: Arithmetic
) -> jax.Array:
    rounds, keys = how.dtype != jnp.float32, decision.keys
    if rounds and decision.table_side is not None:
        return _exactly(equation, operands, decision.table_side, how)
    if rounds and keys is not None and operands[keys.side].dtype == jnp.float32:
        return _with_centred_keys(equation, operands, keys, how)
    return _rounded(equation, operands, decision.rule, how)
