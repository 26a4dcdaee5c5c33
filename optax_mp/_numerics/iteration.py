"""Orthogonalization by quintic Newton-Schulz iteration.

One step maps each singular value s to `a s + b s³ + c s⁵`.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_mp._core import checks
from optax_mp._core.platforms import by_platform
from optax_mp._core.trees import is_traced, multiply, real_dtype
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
_TABLES = {
    "keller": np.array([_KELLER]),
    # Taken at s / 1.01, so that rounding can't leave the interval. The last row is the limit.
    "polar_express": np.array(
        [*(_POLAR_EXPRESS / 1.01 ** np.array([1, 3, 5])), (1.875, -1.25, 0.375)]
    ),
}
_STEPS = 5
_GRAM_ASPECT = 1.5  # from here on the Gram form takes fewer operations
_PANELS, _LEAST_PANEL = 4, 96


class Iteration(NamedTuple):
    """The checked arguments: a row `(a, b, c)` for each step, and the dtype of the products."""

    table: Any
    dtype: np.dtype | None

    @classmethod
    def checked(cls, steps: int | None, coefficients: Coefficients, dtype: Any) -> "Iteration":
        table: Any
        if isinstance(coefficients, str):
            table, length = _TABLES[checks.choice("coefficients", coefficients, _TABLES)], _STEPS
        else:
            table = _checked_table(coefficients)
            length = len(table) if len(table) > 1 else _STEPS
        length = checks.count("steps", checks.static("steps", steps, length))
        rows = np.minimum(np.arange(length), len(table) - 1)
        return cls(table[rows], None if dtype is None else checks.float_dtype("dtype", dtype))


def _checked_table(given: Any) -> Any:
    table, traced = (
        checks.full_precision("coefficients", given),
        is_traced(given),
    )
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


class _Products(NamedTuple):
    """Matrix products with inputs in `dtype`, summed and returned in 32 bits or more."""

    dtype: np.dtype
    use_symmetry: bool

    def general(self, a: jax.Array, b: jax.Array, b_axis: int = 0) -> jax.Array:
        # GPUs and TPUs would round float32 inputs to fewer bits by default.
        return lax.dot_general(
            a.astype(self.dtype),
            b.astype(self.dtype),
            (((1,), (b_axis,)), ((), ())),
            precision=lax.Precision.HIGHEST if self.dtype.itemsize > 2 else lax.Precision.DEFAULT,
            preferred_element_type=a.dtype,
        )

    def symmetric(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """`a @ bᴴ`, known to be Hermitian. Only the blocks from the diagonal up are computed."""
        size, b = len(a), jnp.conj(b)
        if not self.use_symmetry or size < _PANELS * _LEAST_PANEL:
            return self.general(a, b, 1)
        edges = [size * i // _PANELS for i in range(_PANELS + 1)]
        left, right = ([x[start:end] for start, end in itertools.pairwise(edges)] for x in (a, b))
        blocks = {}
        for i, j in itertools.combinations_with_replacement(range(_PANELS), 2):
            block = self.general(left[i], right[j], 1)
            blocks[j, i], blocks[i, j] = jnp.conj(block).T, block
        return jnp.block([[blocks[i, j] for j in range(_PANELS)] for i in range(_PANELS)])


def _apply_steps(x: jax.Array, rows: jax.Array, products: _Products) -> jax.Array:
    """Several steps on the small Gram matrix of a wide `x`, which is touched only twice.

    All the square matrices are polynomials in `x xᴴ`: they are Hermitian, and commute.
    """
    gram, identity, total = products.symmetric(x, x), jnp.eye(len(x), dtype=x.dtype), None
    for index, (a, b, c) in enumerate(rows):
        higher = multiply(gram, b) + multiply(products.symmetric(gram, gram), c)
        if len(rows) == 1:  # keeps a out of the product, whose inputs may have 16 bits
            return multiply(x, a) + products.general(higher, x)
        step = multiply(identity, a) + higher
        total = step if total is None else products.symmetric(total, step)
        if index + 1 < len(rows):
            gram = products.symmetric(products.symmetric(step, gram), step)
    assert total is not None
    return products.general(total, x)


def _iterate(x: jax.Array, table: jax.Array, products: _Products) -> jax.Array:
    x = normalized(x, axis_norms(x, (0, 1)))
    if x.shape[1] < _GRAM_ASPECT * x.shape[0] or products.dtype.itemsize < 4:
        return lax.scan(lambda x, row: (_apply_steps(x, row[None], products), None), x, table)[0]
    # Rounding gives the Gram matrix negative eigenvalues that grow with each step, so it is
    # formed anew after the second step, and after every third from there. Without that, five
    # steps are 15% faster, but up to 9% off on a large matrix of rank one.
    for rows in jnp.split(table, list(range(2, len(table), 3))):
        x = _apply_steps(x, rows, products)
    return x


@functools.partial(jax.jit, static_argnums=2)
def _orthogonalize(stack: jax.Array, table: jax.Array, dtype: np.dtype | None) -> jax.Array:
    table = table.astype(real_dtype(stack.dtype))
    chosen = stack.dtype if jnp.iscomplexobj(stack) else dtype

    def on_cpu(stack: jax.Array) -> jax.Array:
        products = _Products(stack.dtype if chosen is None else chosen, use_symmetry=True)
        iterate = functools.partial(_iterate, table=table, products=products)
        if stack.shape[1] < _PANELS * _LEAST_PANEL:
            return jax.vmap(iterate)(stack)
        # One matrix at a time stays in the cache. Unlike lax.map, this needs no second stack.
        return lax.fori_loop(0, len(stack), lambda i, xs: xs.at[i].set(iterate(xs[i])), stack)

    def elsewhere(stack: jax.Array) -> jax.Array:
        default = np.dtype(jnp.bfloat16) if stack.dtype == jnp.float32 else stack.dtype
        products = _Products(default if chosen is None else chosen, use_symmetry=False)
        return jax.vmap(lambda x: _iterate(x, table, products))(stack)

    return by_platform(stack, cpu=on_cpu, accelerator=elsewhere)


def orthogonalize_wide(stack: jax.Array, iteration: Iteration) -> jax.Array:
    """Orthogonalizes a stack `(matrices, rows, columns)` with no more rows than columns."""
    return _orthogonalize(stack, iteration.table, iteration.dtype)
