"""Orthogonalization by quintic Newton-Schulz iteration.

One step maps each singular value s to `a s + b s³ + c s⁵`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_mp._core import checks
from optax_mp._core.dtypes import is_traced, multiply, real_dtype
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


def _apply_steps(x: jax.Array, rows: jax.Array, matmuls: Matmuls) -> jax.Array:
    """Several steps on the small Gram matrix of a wide `x`, which is touched only twice.

    All the square matrices are polynomials in `x xᴴ`: they are Hermitian, and commute.
    """
    gram = matmuls.symmetric(x, x)
    total = identity = jnp.eye(len(x), dtype=x.dtype)
    for index, (a, b, c) in enumerate(rows):
        higher = multiply(gram, b) + multiply(matmuls.symmetric(gram, gram), c)
        if len(rows) == 1:
            # Kept out of the matmul, `a x` is not rounded. The steps would amplify that noise.
            return multiply(x, a) + matmuls.general(higher, x)
        step = multiply(identity, a) + higher
        total = step if index == 0 else matmuls.symmetric(total, step)
        if index + 1 < len(rows):
            gram = matmuls.symmetric(matmuls.symmetric(step, gram), step)
    return matmuls.general(total, x)


def iterate(x: jax.Array, iteration: Iteration, matmuls: Matmuls) -> jax.Array:
    """Orthogonalizes one matrix that has no more rows than columns."""
    table = jnp.asarray(iteration.table).astype(real_dtype(x.dtype))
    if matmuls.is_low_precision and not iteration.has_margin:
        table = table.at[:-1].divide(_MARGIN.astype(table.dtype)[None])
    norm = axis_norms(x, (0, 1))
    x = normalized(x, norm)
    if iteration.eps is not None:
        eps = jnp.asarray(iteration.eps, table.dtype)
        x = multiply(x, 1 / (1 + eps / jnp.maximum(norm.value, jnp.finfo(table.dtype).tiny)))
    if x.shape[1] < _GRAM_ASPECT * x.shape[0] or not matmuls.suit_gram_iteration:
        return lax.scan(lambda x, row: (_apply_steps(x, row[None], matmuls), None), x, table)[0]
    # Rounding gives the Gram matrix negative eigenvalues that grow with each step, so it is
    # recomputed after the second step, and after every third from there. Without that, five
    # steps are 15% faster, but up to 9% off on a large matrix of rank one.
    for rows in jnp.split(table, list(range(2, len(table), 3))):
        x = _apply_steps(x, rows, matmuls)
    return x
