"""A slice of the very random bits that JAX draws for a whole array.

Its default generator hashes each element's index with the key, so any element can be made alone.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from optax_mp._core.sharding import placed_like, varying_like
from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Node
from optax_mp._slicing.cuts import Cut

_Wide = tuple[jax.Array, jax.Array]  # the high and the low half of a 64-bit integer


def cuts(node: Node, cut: Cut) -> list[Cut | None] | None:
    (keys,) = node.operands
    # Under `vmap`, other kinds draw all rows from the first row's key.
    if str(keys.dtype) != "key<fry>" or node.params.get("num_streams", 1) != 1:
        return None
    if cut.axis < len(keys.shape):
        return [cut]
    return (
        [None] if jaxprs.draws_by_index(node.equation) and node.params["bit_width"] <= 32 else None
    )


def _add(a: _Wide, b: _Wide) -> _Wide:
    low = a[1] + b[1]
    return a[0] + b[0] + (low < a[1]).astype(np.uint32), low


def _times(x: jax.Array, factor: int) -> _Wide:
    """A 64-bit product, in pieces of 16 bits, as JAX has no 64-bit integers by default."""
    upper, lower = x >> 16, x & 0xFFFF
    high, middle, low = (
        np.uint32(n) for n in (factor >> 32, factor >> 16 & 0xFFFF, factor & 0xFFFF)
    )
    total = x * high + upper * middle, lower * low
    for cross in (upper * low, lower * middle):
        total = _add(total, (cross >> 16, cross << 16))
    return total


def run(node: Node, cut: Cut, operands: list[Any], rows: jax.Array) -> list[Any]:
    (keys,), whole = operands, node.params["shape"]
    if cut.axis < keys.ndim:
        return jaxprs.bind(node.equation, operands)
    shape = cut.block_shape(node.results[0].shape, len(rows))
    index = jnp.zeros(shape, np.uint32), jnp.zeros(shape, np.uint32)
    for own_axis, axis in enumerate(range(keys.ndim, len(shape))):
        places = cut.positions(rows) if axis == cut.axis else jnp.arange(shape[axis])
        halves = _times(places.astype(np.uint32), math.prod(whole[own_axis + 1 :]))
        high, low = (lax.broadcast_in_dim(x, shape, [axis]) for x in halves)
        index = _add(index, (high, low))
    words = jnp.unstack(jax.random.key_data(keys), axis=-1)
    spread = [lax.broadcast_in_dim(x, shape, range(keys.ndim)) for x in words]
    # All four must have the type of the result, as on a mesh the key or the rows may be sharded.
    like = jax.ShapeDtypeStruct(
        shape, node.results[0].dtype, sharding=node.results[0].aval.sharding
    )
    first, second = threefry2x32_p.bind(
        *(placed_like(x, like) for x in varying_like([*spread, *index], [*spread, *index]))
    )
    # The hash's own rule for types forgets along which axes it varies.
    return [varying_like((first ^ second).astype(like.dtype), spread)]
