"""Packed documents, which cuDNN takes as offsets, at a fifth of the time of a dense mask."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from optax_mp._fusion import cudnn_internals

MOST = 32  # in a row. cuDNN's time and workspace grow with this, however few there are.
_WORKSPACE_BYTES = 2**30


def starts(visible: jax.Array) -> jax.Array:
    """Whether each token begins a document, by a mask of (rows, queries, keys).

    A run of queries that see no key, as padding may be, counts as one document.
    """
    tokens = jnp.arange(1, visible.shape[1])
    is_empty = ~visible.any(-1)
    continues = visible[:, tokens, tokens - 1] | (is_empty[:, 1:] & is_empty[:, :-1])
    return jnp.pad(~continues, ((0, 0), (1, 0)), constant_values=True)


def describe(begins: jax.Array, visible: jax.Array, in_band: jax.Array) -> jax.Array:
    """Whether these documents are few enough for the kernel, and allow just what the mask does."""
    numbers = begins.cumsum(-1)
    together = (numbers[:, :, None] == numbers[:, None]) & in_band
    is_right = (together == visible).all(-1) | ~visible.any(-1)
    return is_right.all() & (numbers[:, -1] <= MOST).all()


def _head_groups(query: jax.Array, key_heads: int) -> int:
    """Into how many calls to cut the heads. A workspace has two float32 queries a document."""
    workspace = 2 * 4 * query.size * MOST
    counts = (x for x in range(1, key_heads + 1) if key_heads % x == 0)
    return next((x for x in counts if workspace / x <= _WORKSPACE_BYTES), key_heads)


def attention(
    query: jax.Array, key: jax.Array, value: jax.Array, begins: jax.Array, **options: Any
) -> jax.Array:
    """The attention by offsets. It is right only for rows of which `describe` is true."""
    length = query.shape[1]
    found = jax.vmap(lambda x: jnp.nonzero(x, size=MOST + 1, fill_value=length)[0])(begins)
    found = found.astype(jnp.int32)
    sizes = jnp.where(found[:, :-1] < length, jnp.diff(found), -1)
    offsets = jnp.where(found < length, found, -1)
    groups = (jnp.split(x, _head_groups(query, key.shape[2]), 2) for x in (query, key, value))
    packed = functools.partial(
        cudnn_internals.packed_attention, sizes=sizes, offsets=offsets, **options
    )
    mixed = [packed(*x) for x in zip(*groups)]
    return jnp.concatenate(mixed, 2)
