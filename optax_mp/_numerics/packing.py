"""Many small arrays as one flat array, and back."""

import functools
import itertools
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from optax_mp._core.platforms import indices
from optax_mp._core.sharding import placed_like, replicated


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def offsets(sizes: Sequence[int], block: int) -> list[int]:
    """Where each array starts, at a multiple of `block` elements, and then the total."""
    return [0, *itertools.accumulate(round_up(size, block) for size in sizes)]


def block_owners(sizes: Sequence[int], block: int) -> np.ndarray:
    """For each block of the flat array, the index of the array that lies in it."""
    return np.repeat(np.arange(len(sizes), dtype=np.int32), np.diff(offsets(sizes, block)) // block)


def sum_by_owner(rows: jax.Array, sizes: Sequence[int], block: int) -> jax.Array:
    """From a row for each block, the sum of each array's rows.

    It gathers them. `segment_sum` would scatter, which on a GPU adds in no fixed order.
    """
    edges = np.array(offsets(sizes, block), np.int32)[:, None] // block
    wanted = edges[:-1] + np.arange(np.diff(edges, axis=0).max(), dtype=np.int32)
    beyond = len(rows)
    own = rows.at[np.where(wanted < edges[1:], wanted, beyond)].get(mode="fill", fill_value=0)
    return own.sum(1)


@functools.partial(jax.jit, static_argnums=(1, 2))
def pack(arrays: Sequence[jax.Array], block: int, dtype: np.dtype) -> jax.Array:
    """The arrays end to end, each padded with zeros to a multiple of `block` elements."""

    def padded(x: jax.Array) -> jax.Array:
        x = lax.convert_element_type(lax.reshape(replicated(x), (x.size,)), dtype)
        missing = -x.size % block
        return lax.pad(x, np.zeros((), dtype), [(0, missing, 0)]) if missing else x

    return lax.concatenate([padded(x) for x in arrays], 0)


@functools.partial(jax.jit, static_argnums=2, keep_unused=True)  # `like` brings the devices
def unpack(flat: jax.Array, like: Sequence[jax.Array], block: int) -> list[jax.Array]:
    """The inverse of `pack`, for arrays with the shapes and shardings of `like`."""
    starts = indices(offsets([x.size for x in like], block)[:-1])
    parts = (
        lax.dynamic_slice(flat, [start], [x.size], allow_negative_indices=False)
        for start, x in zip(starts, like)
    )
    return _apart([placed_like(lax.reshape(part, x.shape), x) for part, x in zip(parts, like)])


@jax.jit
def unstack(array: jax.Array) -> list[jax.Array]:
    """The rows of `array`, for kernels that are alike but for their row."""
    rows = indices(list(range(len(array))))
    return _apart(
        [
            lax.dynamic_index_in_dim(array, row, keepdims=False, allow_negative_indices=False)
            for row in rows
        ]
    )


def _apart(parts: list[jax.Array]) -> list[jax.Array]:
    """Keeps the readers of one array apart.

    A GPU would merge them into large kernels that are slow to compile.
    """
    return lax.optimization_barrier(parts)
