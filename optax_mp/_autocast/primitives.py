"""JAX's primitives, by what they mean to the autocast."""

import re

from optax_mp._programs import jaxprs
from optax_mp._programs.jaxprs import Equation

CHOICES = {"reduce_max", "reduce_min", "argmax", "argmin", "top_k", "approx_top_k", "sort"}
REDUCTIONS = CHOICES | {
    *("reduce", "reduce_sum", "reduce_prod", "reduce_and", "reduce_or", "reduce_xor"),
    *("reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min"),
    *("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"),
}
# A small relative error in their operand is a large one in their result.
_ILL_CONDITIONED = {
    *("sin", "cos", "tan"),
    *("cholesky", "cholesky_update", "lu", "qr", "geqrf", "geqp3", "svd", "eig", "eigh", "schur"),
    *("hessenberg", "tridiagonal", "triangular_solve", "tridiagonal_solve", "custom_linear_solve"),
}
# The result is the first operand, with some elements replaced.
UPDATES = {"dynamic_update_slice", "scatter"}
# The result has elements of each operand.
MIXTURES = {"select_n", "concatenate", "stack"}
# Their derivative is a factor for each element, which a backward pass saves in some form.
NONLINEAR = {
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh", "sin", "cos", "erf", "erfc"),
    *("sqrt", "rsqrt", "pow", "integer_pow", "square", "max", "min"),
}
# Kernels and callbacks, which may hide matmuls.
OPAQUE = re.compile("attention|matmul|ffi_call|pallas_call|callback|custom_partitioning")
# The autocast leaves these alone on purpose.
KERNELS_AND_SOLVERS = {"pallas_call", "custom_linear_solve", "custom_partitioning"}
_ARITHMETIC = {
    **dict.fromkeys(("reduce_sum", "cumsum"), "sum"),
    **dict.fromkeys(("exp", "exp2"), "exponential"),
    **{"square": "square", "integer_pow": "power", "convert_element_type": "cast"},
}


def arithmetic(equation: Equation) -> str | None:
    """Its kind, if it is a sum, an exponential, a square, another power or a cast."""
    name, operands = jaxprs.name(equation), equation.invars
    is_square = name == "mul" and operands[0] is operands[1]
    if is_square or (name == "integer_pow" and equation.params["y"] == 2):
        return "square"
    return _ARITHMETIC.get(name)


def is_ill_conditioned(equation: Equation) -> bool:
    name = jaxprs.name(equation)
    is_rotation = name == "exp" and jaxprs.dtype_of(equation.outvars[0]).kind == "c"
    return name in _ILL_CONDITIONED or is_rotation
