"""Which products are lowered, and how."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_mp._autocast import float8, jaxprs
from optax_mp._autocast.jaxprs import Equation

KEPT_SCOPE = "keep_float32"
_OPEN_PRECISIONS = (None, lax.Precision.DEFAULT, lax.Precision.HIGH, lax.DotAlgorithmPreset.DEFAULT)


class Policy(NamedTuple):
    dtype: np.dtype
    in_float8: bool

    def lowers(self, equation: Equation) -> bool:
        """Not if the user has chosen: by a cast of an operand, `HIGHEST` or an algorithm."""
        precision = equation.params["precision"]
        precisions = precision if type(precision) is tuple else [precision]
        matrices = *equation.invars[:2], *equation.outvars
        is_float32 = all(x.aval.dtype == jnp.float32 for x in matrices)
        return is_float32 and all(x in _OPEN_PRECISIONS for x in precisions)

    def product(self, equation: Equation, left: Any, right: Any, *group_sizes: Any) -> jax.Array:
        # XLA sums a 16-bit product in float32, and JAX gives its derivatives the same dtypes.
        left, right = (lax.convert_element_type(x, self.dtype) for x in (left, right))
        if self.in_float8 and float8.suits(equation):
            return float8.product(equation, left, right)
        operands = [left, right, *group_sizes]
        return jaxprs.bind(equation, operands, preferred_element_type=self.dtype)[0]
