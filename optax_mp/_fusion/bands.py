"""An attention in XLA: by heads, and in bands of queries with only the keys that they may see."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_mp._attention import mask_inputs
from optax_mp._attention.diagonals import HIDES
from optax_mp._core.sharding import varying_like
from optax_mp._fusion.plans import Attention, QueryBlock
from optax_mp._programs.graph import Node
from optax_mp._programs.precision import BANDS_SCOPE
from optax_mp._slicing.blocks import Blocks, recomputed_whole
from optax_mp._slicing.cuts import Cut

_Result = tuple[jax.Array, jax.Array]  # the mixed values, and the least of the queries' top scores


def _matmul(node: Node, left: jax.Array, right: jax.Array, summed: int) -> jax.Array:
    """Sums the last axis of `left` with the given axis of `right`.

    The first axes of both are the batch.
    """
    batch = tuple(range(right.ndim - 2))
    numbers = ((left.ndim - 1,), (right.ndim + summed,)), (batch, batch)
    with node.in_its_place():
        options = {name: node.params[name] for name in ("precision", "preferred_element_type")}
        left, right = varying_like([left, right], [left, right])
        return lax.dot_general(left, right, numbers, **options)


def _may_miss_keys(plan: Attention, query_block: QueryBlock) -> bool:
    """Whether some query may see no key, while the block of queries leaves some keys out."""
    return len(query_block.keys) < plan.frame.keys.size and not plan.band.shows_a_key


def _query_block(
    plan: Attention, query_block: QueryBlock, arrays: Sequence, leaves: list, heads: dict
) -> _Result:
    (queries, keys, count), ops = query_block, len(plan.scores.chain.ops)
    query = arrays[0][..., queries.start : queries.stop, :]
    key, value = (x[..., keys.start : keys.stop, :] for x in arrays[1:])
    seen = {-1: np.array(keys, np.int32)} if len(keys) < plan.frame.keys.size else {}

    def block(rows: jax.Array, own: list, shared: list) -> _Result:
        beside = plan.mask_inputs.block(shared[2:], {**seen, **heads, -2: queries.start + rows})
        scores = _matmul(plan.scores.matmul, own[0], shared[0], -1)
        scores = mask_inputs.through(plan.scores.chain.ops, scores, beside[:ops])
        top = jnp.zeros(())
        if _may_miss_keys(plan, query_block):
            # `attend` drops this result if a row has no key. A NaN in it would reach the gradient.
            tops = lax.stop_gradient(scores).max(-1, keepdims=True)
            scores, top = jnp.where(tops > HIDES / 10, scores, 0), tops.min().astype(top.dtype)
        weights = jax.nn.softmax(scores.astype(plan.value_matmul.dtype))
        weights = mask_inputs.through(plan.value_matmul.chain.ops, weights, beside[ops:])
        return _matmul(plan.value_matmul.matmul, weights, shared[1], -2), top

    blocks, cut = Blocks(len(queries), count), Cut.along(query.ndim - 2, query.shape)
    return _joined(blocks, cut, *blocks.map(block, [(query, cut)], [key, value, *leaves]))


def _joined(blocks: Blocks, cut: Cut, stacks: _Result, last: _Result | None) -> _Result:
    top = stacks[1].min() if last is None else jnp.minimum(stacks[1].min(), last[1])
    return blocks.joined(stacks[0], last[0] if last else None, cut), top


def _by_heads(
    plan: Attention, query_blocks: Sequence[QueryBlock], arrays: Sequence, leaves: list
) -> _Result:
    axis = len(plan.frame.batch) - 1

    def of_heads(rows: jax.Array | None, own: Sequence, leaves: list) -> _Result:
        heads = {} if rows is None else {axis: rows}
        mixed, tops = zip(
            *(_query_block(plan, query_block, own, leaves, heads) for query_block in query_blocks)
        )
        return jnp.concatenate(mixed, -2), jnp.stack(tops).min()

    if plan.head_blocks == 1:
        return of_heads(None, arrays, leaves)
    blocks, cut = Blocks(arrays[0].shape[axis], plan.head_blocks), Cut.along(axis, arrays[0].shape)
    return _joined(blocks, cut, *blocks.map(of_heads, [(x, cut) for x in arrays], leaves))


def with_all_keys(plan: Attention, arrays: Sequence[Any], leaves: list[Any]) -> jax.Array:
    """The same block against all keys.

    It is for a branch that seldom runs, and so must save nothing for its derivative.
    """
    return recomputed_whole(lambda *x: _by_heads(plan, [plan.all_keys], *x)[0])(arrays, leaves)


def attend(plan: Attention, arrays: Sequence[Any], leaves: list[Any]) -> jax.Array:
    """The attention's result.

    The query, the key, the value and the result have the frame's order of axes.
    """
    is_banded = plan.band.hides_some(plan.frame)
    with jax.named_scope(BANDS_SCOPE) if is_banded else contextlib.nullcontext():
        mixed, top = _by_heads(plan, plan.query_blocks, arrays, leaves)
        if not any(_may_miss_keys(plan, x) for x in plan.query_blocks):
            return mixed
        # A query with no key gets a mean over all of them, those outside its band too.
        return lax.cond(
            top > HIDES / 10, lambda: mixed, lambda: with_all_keys(plan, arrays, leaves)
        )
