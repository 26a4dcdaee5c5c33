"""Orthogonalization by quintic Newton-Schulz iteration.

One step maps each singular value s to `a s + b s³ + c s⁵`.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_mp._core import checks
from optax_mp._core.dtypes import compute_dtype, is_traced, multiply, real_dtype
from optax_mp._numerics.matmuls import Matmuls
from optax_mp._numerics.norms import axis_norms, normalized

Coefficients = str | Sequence[Sequence[float]] | np.ndarray | jax.Array

_KELLER = (3.4445, -4.7750, 2.0315)
_POLAR_EXPRESS = (
    (8.287212, -23.595887, 17.300387),
    (4.107059, -2.947850, 0.544843),
    (3.948691, -2.908902, 0.551819),
    (3.318420, -2.488488, 0.510049),
    (2.300652, -1.668904, 0.418807),
)
# A row over this is its polynomial at s / 1.01, so that rounding can't leave its interval.
_MARGIN = 1.01 ** np.array([1, 3, 5])
_TABLES = {
    "keller": np.array([_KELLER]),
    "polar_express": np.array([*(_POLAR_EXPRESS / _MARGIN), (1.875, -1.25, 0.375)]),  # the limit
}
_STEPS = 5
_GRAM_ASPECT = 1.5  # from here on the Gram form takes fewer operations
# In float16 a matrix is stored times this. It lifts a large one's entries above the subnormals, and
# still lets the square of its Gram matrix hold singular values of up to 4.
_FLOAT16_GAIN = 4.0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Iteration:
    """The checked arguments: a row `(a, b, c)` for each step, and the dtype of the matmuls."""

    table: Any
    eps: Any
    dtype: np.dtype | None = dataclasses.field(metadata={"static": True})
    has_margin: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def checked(
        cls, steps: int | None, coefficients: Coefficients, dtype: Any, eps: Any = None
    ) -> "Iteration":
        table: Any
        if isinstance(coefficients, str):
            table = _TABLES[checks.choice("coefficients", coefficients, _TABLES)]
            length = _STEPS
        else:
            table = _checked_table(coefficients)
            length = len(table) if len(table) > 1 else _STEPS
        length = checks.count("steps", checks.static("steps", steps, length))
        return cls(
            table[np.minimum(np.arange(length), len(table) - 1)],
            None if eps is None else checks.epsilon("eps", eps),
            None if dtype is None else checks.float_dtype("dtype", dtype),
            has_margin=isinstance(coefficients, str),
        )


def _checked_table(given: Any) -> Any:
    table = checks.full_precision("coefficients", given)
    traced = is_traced(given)
    try:
        table = table if traced else np.array(table, float)
        triples = table.ndim == 2 and table.shape[1] == 3 and table.size
        if triples and (traced or np.isfinite(table).all()):
            return table
    except (TypeError, ValueError):
        pass
    raise ValueError(
        "coefficients must be 'keller', 'polar_express' or a table of finite triples, such as "
        f"[{_KELLER}], but got {given!r}."
    )


def _gain(matmuls: Matmuls) -> float:
    return _FLOAT16_GAIN if matmuls.stores_float16 else 1.0


def started(x: jax.Array, iteration: Iteration, matmuls: Matmuls) -> jax.Array:
    """The iteration's start: the matrices of the last two axes over their norms, in the dtype that
    `iterate` stores.
    """
    # A GPU can't update the momentum in place in a kernel that also sums it.
    x = lax.optimization_barrier(x)
    norm, dtype = axis_norms(x, (x.ndim - 2, x.ndim - 1)), real_dtype(x.dtype)
    x = multiply(normalized(x, norm), _gain(matmuls))
    if iteration.eps is not None:
        eps = jnp.asarray(iteration.eps, dtype)
        x = multiply(x, 1 / (1 + eps / jnp.maximum(norm.value, jnp.finfo(dtype).tiny)))
    return x.astype(jnp.float16) if matmuls.stores_float16 else x


def finished(x: jax.Array, dtype: np.dtype, matmuls: Matmuls) -> jax.Array:
    return multiply(x.astype(dtype), 1 / _gain(matmuls))


def _apply_steps(x: jax.Array, rows: jax.Array, matmuls: Matmuls) -> jax.Array:
    """Several steps on the small Gram matrix of `x`, which is itself touched only twice.

    All the square matrices are polynomials in the Gram matrix: they are Hermitian, and commute.
    """
    long_axis, wide = int(x.shape[0] <= x.shape[1]), compute_dtype(x.dtype)
    gram, scale = matmuls.symmetric(x, x, long_axis), 1 / _gain(matmuls) ** 2
    identity, steps = jnp.eye(len(gram), dtype=wide), []
    for index, (a, b, c) in enumerate(rows):
        square = matmuls.symmetric(gram, gram)
        higher = multiply(gram.astype(wide), b * scale) + multiply(
            square.astype(wide), c * scale**2
        )
        if len(rows) == 1 and not matmuls.stores_float16:
            # Kept out of the matmul, `a x` is not rounded. The steps would amplify that noise.
            return multiply(x, a) + matmuls.general(higher, x)
        steps.append(step := (multiply(identity, a) + higher).astype(x.dtype))
        if index + 1 < len(rows):
            gram = matmuls.commuting(matmuls.commuting(step, gram), step, transposed=True)
    # From the last one back. In the other order, XLA would join these matmuls with the Gram
    # matrix's, and copy the operands and the results to do so.
    total = functools.reduce(matmuls.commuting, reversed(steps))
    return matmuls.general(total, x) if long_axis else matmuls.general(x, total, (1, 1))


def iterate(x: jax.Array, iteration: Iteration, matmuls: Matmuls) -> jax.Array:
    """Runs the steps on one `started` matrix. Only in float16 may it be taller than wide."""
    table = jnp.asarray(iteration.table).astype(real_dtype(x.dtype))
    if matmuls.is_low_precision and not iteration.has_margin:
        table = table.at[:-1].divide(_MARGIN.astype(table.dtype)[None])
    if max(x.shape) >= _GRAM_ASPECT * min(x.shape) and matmuls.suit_gram_iteration(min(x.shape)):
        # Rounding gives the Gram matrix negative eigenvalues that grow with each step, so it is
        # recomputed after the second step, and after every third from there. Without that, five
        # steps are 15% faster, but up to 9% off on a large matrix of rank one.
        runs = jnp.split(table, list(range(2, len(table), 3)))
    elif matmuls.stores_float16:  # a GPU would copy a loop's matrix in each turn
        runs = jnp.split(table, len(table))
    else:
        return lax.scan(lambda x, row: (_apply_steps(x, row[None], matmuls), None), x, table)[0]
    for rows in runs:
        x = _apply_steps(x, rows, matmuls)
    return x
