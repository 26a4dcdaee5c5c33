"""Many small arrays as one flat array, and back."""

import functools
import itertools
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from optax_mp._core.platforms import opaque
from optax_mp._core.sharding import placed_like, replicated


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def offsets(sizes: Sequence[int], block: int) -> list[int]:
    """Where each array starts, at a multiple of `block` elements, and then the total."""
    return [0, *itertools.accumulate(round_up(size, block) for size in sizes)]


def block_owners(sizes: Sequence[int], block: int) -> np.ndarray:
    """For each block of the flat array, the index of the array that lies in it."""
    return np.repeat(np.arange(len(sizes), dtype=np.int32), np.diff(offsets(sizes, block)) // block)


@functools.partial(jax.jit, static_argnums=(1, 2))
def pack(arrays: Sequence[jax.Array], block: int, dtype: np.dtype) -> jax.Array:
    """The arrays end to end, each padded with zeros to a multiple of `block` elements."""

    def padded(x: jax.Array) -> jax.Array:
        x = lax.convert_element_type(lax.reshape(replicated(x), (x.size,)), dtype)
        missing = -x.size % block
        return lax.pad(x, np.zeros((), dtype), [(0, missing, 0)]) if missing else x

    return lax.concatenate([padded(x) for x in arrays], 0)


def _hidden(index: int) -> jax.Array:
    """An index that the kernel which reads it takes as an argument.

    Identical kernels compile once. XLA would inline a scalar, and make each leaf's kernel unique.
    """
    return lax.index_in_dim(opaque(np.array([index, 0], np.int32)), 0, keepdims=False)


@functools.partial(jax.jit, static_argnums=2, keep_unused=True)  # `like` brings the devices
def unpack(flat: jax.Array, like: Sequence[jax.Array], block: int) -> list[jax.Array]:
    """The inverse of `pack`, for arrays with the shapes and shardings of `like`."""
    parts = (
        lax.dynamic_slice(flat, [_hidden(start)], [x.size], allow_negative_indices=False)
        for start, x in zip(offsets([x.size for x in like], block), like)
    )
    return [placed_like(lax.reshape(part, x.shape), x) for part, x in zip(parts, like)]


@jax.jit
def unstack(array: jax.Array) -> list[jax.Array]:
    """The rows of `array`, for kernels that are alike but for their row."""
    return [
        lax.dynamic_index_in_dim(array, _hidden(row), keepdims=False, allow_negative_indices=False)
        for row in range(len(array))
    ]
