"""Telling arrays by their dtype, and reading 16-bit ones in float32."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

SIXTEEN_BITS = (np.dtype(jnp.bfloat16), np.dtype(jnp.float16))


def is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def is_inexact(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


@functools.cache
def is_floating(dtype: Any) -> bool:
    """Real or complex. None, the dtype of a token, is neither."""
    return dtype is not None and jnp.issubdtype(dtype, jnp.inexact)


def compute_dtype(dtype: Any) -> np.dtype:
    """The dtype in which to compute for a leaf stored in `dtype`."""
    return np.dtype(np.float32 if np.dtype(dtype).itemsize < 4 else dtype)


def real_dtype(dtype: Any) -> np.dtype:
    return np.finfo(compute_dtype(dtype)).dtype


def upcast(x: jax.Array) -> jax.Array:
    """`x` in 32 bits or more, with the value that its own dtype stores.

    A GPU's compiler drops a cast to 16 bits and back in some readers and not in others. Without
    the barrier, a check could pass a value that its user then sees as inf.
    """
    dtype = compute_dtype(x.dtype)
    if x.dtype == dtype:
        return x
    stored = jax.lax.optimization_barrier(x) if is_traced(x) else x
    return jax.lax.convert_element_type(stored, dtype)


def is_low_precision(x: Any) -> bool:
    return x.dtype.itemsize < 4


def multiply(x: jax.Array, factor: jax.typing.ArrayLike) -> jax.Array:
    """`x * factor` in the dtype of `x`, whatever the promotion rules in force."""
    return x * jnp.asarray(factor, x.dtype)
