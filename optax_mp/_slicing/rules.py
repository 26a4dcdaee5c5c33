"""For each primitive: which slices of its operands make a slice of its results, and how."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_mp._core import jaxprs
from optax_mp._core.sharding import explicit
from optax_mp._slicing import lookups, random_bits
from optax_mp._slicing.cuts import Cut
from optax_mp._slicing.dag import Node

Cuts = list[Cut | None]  # for each operand; None if it is needed whole


def _bind(node: Node, cut: Cut, operands: list[Any], rows: jax.Array) -> list[Any]:
    return jaxprs.bind(node.equation, operands)


class Rule(NamedTuple):
    cuts: Callable[[Node, Cut], Cuts | None]  # from the results' cut; None if that can't be made
    run: Callable[[Node, Cut, list[Any], jax.Array], list[Any]] = _bind  # the last has the rows


def _with_shape(name: str) -> Callable:
    """For a primitive whose argument `name` is its result's shape."""

    def run(node: Node, cut: Cut, operands: list[Any], rows: jax.Array) -> list[Any]:
        shape = cut.block_shape(node.results[0].shape, len(rows))
        return jaxprs.bind(node.equation, operands, **{name: shape})

    return run


def _elementwise(node: Node, cut: Cut) -> Cuts | None:
    shape = node.results[0].shape
    if any(x.shape != shape for x in node.results):
        return None
    if any(x.shape and len(x.shape) != len(shape) for x in node.operands):
        return None
    return [
        cut if x.shape and x.shape[cut.axis] == shape[cut.axis] else None for x in node.operands
    ]


def _broadcast(node: Node, cut: Cut) -> Cuts:
    axes, old, new = (
        node.params["broadcast_dimensions"],
        node.operands[0].shape,
        node.results[0].shape,
    )
    has_rows = cut.axis in axes and old[axes.index(cut.axis)] == new[cut.axis]
    return [cut.on(axes.index(cut.axis)) if has_rows else None]


def _reshape(node: Node, cut: Cut) -> Cuts | None:
    """The rows keep their place in the order of all elements. That must lie within one axis."""
    if node.params.get("dimensions") is not None and node.name == "reshape":
        return None
    before = math.prod(node.results[0].shape[: cut.axis]) * cut.outer
    shape = node.operands[0].shape
    for axis, length in enumerate(shape):
        outer, rest = divmod(before, math.prod(shape[:axis]))
        if outer and not rest and length % (outer * cut.size) == 0:
            inner = length // (outer * cut.size)
            return [cut._replace(axis=axis, outer=outer, inner=inner)]
    return None


def _transpose(node: Node, cut: Cut) -> Cuts:
    return [cut.on(node.params["permutation"][cut.axis])]


def reduced_axes(node: Node) -> Sequence[int]:
    return node.params["dimensions" if node.name == "reduce" else "axes"]


def _reduction(node: Node, cut: Cut) -> Cuts:
    kept = [axis for axis in range(len(node.operands[0].shape)) if axis not in reduced_axes(node)]
    return [cut.on(kept[cut.axis]) if x.shape else None for x in node.operands]


def _across(axes_of: Callable[[Node], Sequence[int]]) -> Callable:
    """For a primitive that works along some axes, and keeps the others as they are."""

    def cuts(node: Node, cut: Cut) -> Cuts | None:
        rank = len(node.results[0].shape)
        if cut.axis in [axis % rank for axis in axes_of(node)]:
            return None
        return [cut if x.shape else None for x in node.operands]

    return cuts


def _along(name: str) -> Rule:
    return Rule(_across(lambda node: [node.params.get(name, -1)]))


def _stack(node: Node, cut: Cut) -> Cuts | None:
    new = node.params["axis"]
    return None if cut.axis == new else [cut.on(cut.axis - (cut.axis > new))] * len(node.operands)


def _unstack(node: Node, cut: Cut) -> Cuts:
    return [cut.on(cut.axis + (cut.axis >= node.params["axis"]))]


def _padded_axes(node: Node) -> list[int]:
    return [axis for axis, amounts in enumerate(node.params["padding_config"]) if any(amounts)]


def _shifted(node: Node, cut: Cut, first: int) -> Cut | None:
    """The cut of an operand whose elements from `first` on are the result's."""
    length = node.operands[0].shape[cut.axis]
    if length == node.results[0].shape[cut.axis]:
        return cut
    if cut.outer > 1 or first % cut.inner or length % cut.inner:
        return None
    return cut._replace(size=length // cut.inner, start=cut.start + first // cut.inner)


def _slice(node: Node, cut: Cut) -> Cuts | None:
    strides = node.params["strides"]
    is_dense = strides is None or strides[cut.axis] == 1
    shifted = _shifted(node, cut, node.params["start_indices"][cut.axis]) if is_dense else None
    return shifted and [shifted]


def _run_slice(node: Node, cut: Cut, operands: list[Any], rows: jax.Array) -> list[Any]:
    starts = cut.with_axis(node.params["start_indices"], 0)
    limits = cut.block_shape(node.params["limit_indices"], len(rows))
    return jaxprs.bind(node.equation, operands, start_indices=starts, limit_indices=limits)


def _dynamic_slice(node: Node, cut: Cut) -> Cuts | None:
    is_whole = node.operands[0].shape[cut.axis] == node.results[0].shape[cut.axis]
    return [cut, *[None] * (len(node.operands) - 1)] if is_whole else None


def _matmul(node: Node, cut: Cut) -> Cuts:
    summed, batch = jaxprs.dimension_numbers(node.equation)
    if cut.axis < len(batch[0]):
        return [cut.on(axes[cut.axis]) for axes in batch]
    free = [
        (side, axis)
        for side, operand in enumerate(node.operands)
        for axis in range(len(operand.shape))
        if axis not in (*summed[side], *batch[side])
    ]
    side, axis = free[cut.axis - len(batch[0])]
    return [cut.on(axis) if index == side else None for index in range(2)]


def _run_iota(node: Node, cut: Cut, operands: list[Any], rows: jax.Array) -> list[Any]:
    (block,) = _with_shape("shape")(node, cut, operands, rows)
    if node.params["dimension"] != cut.axis:
        return [block]
    positions = cut.positions(rows).astype(block.dtype)
    return [lax.broadcast_in_dim(positions, block.shape, [cut.axis], out_sharding=explicit(block))]


def _map(node: Node, cut: Cut) -> Cuts | None:
    """A `scan` with no carry treats each index of the first axis alone."""
    constants, carries = jaxprs.scan_parts(node.equation)
    if carries or cut.axis or node.has_effects:
        return None
    return [None] * constants + [cut] * (len(node.operands) - constants)


def _run_map(node: Node, cut: Cut, operands: list[Any], rows: jax.Array) -> list[Any]:
    return jaxprs.bind(node.equation, operands, length=cut.outer * len(rows) * cut.inner)


_ELEMENTWISE = """
    abs add add_any and atan atan2 atanh acos acosh asin asinh bitcast_convert_type cbrt ceil clamp
    clz complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2
    expm1 floor ge gt imag integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg
    nextafter not or population_count pow real reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square sub tan tanh xor
    name stop_gradient optimization_barrier sharding_constraint reshard mesh_cast
    pvary psum psum_invariant pmax pmin
"""
# A reduction over all rows is the same reduction over those of each block.
_FINISH: dict[str, Callable] = {
    "reduce_sum": jnp.sum,
    "reduce_prod": jnp.prod,
    "reduce_max": jnp.max,
    "reduce_min": jnp.min,
    "reduce_and": jnp.bitwise_and.reduce,
    "reduce_or": jnp.bitwise_or.reduce,
}

RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE.split(), Rule(_elementwise)),
    **dict.fromkeys([*_FINISH, "reduce", "argmax", "argmin"], Rule(_reduction)),
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"], _along("axis")),
    **dict.fromkeys(["split", "top_k"], _along("axis")),
    **dict.fromkeys(["concatenate", "sort"], _along("dimension")),
    "rev": Rule(_across(lambda node: node.params["dimensions"])),
    "stack": Rule(_stack),
    "unstack": Rule(_unstack),
    "pad": Rule(_across(_padded_axes)),
    "broadcast_in_dim": Rule(_broadcast, _with_shape("shape")),
    "reshape": Rule(_reshape, _with_shape("new_sizes")),
    "squeeze": Rule(_reshape),
    "transpose": Rule(_transpose),
    "slice": Rule(_slice, _run_slice),
    "dynamic_slice": Rule(_dynamic_slice, _with_shape("slice_sizes")),
    "gather": Rule(lookups.cuts, lookups.run),
    "dot_general": Rule(_matmul),
    "iota": Rule(lambda node, cut: [], _run_iota),
    "random_bits": Rule(random_bits.cuts, random_bits.run),
    "scan": Rule(_map, _run_map),
}


def operand_cuts(node: Node, cut: Cut) -> Cuts | None:
    rule = RULES.get(node.name)
    return None if rule is None or node.has_effects else rule.cuts(node, cut)


def run(node: Node, cut: Cut, operands: list[Any], rows: jax.Array) -> list[Any]:
    with node.in_its_place():
        return RULES[node.name].run(node, cut, operands, rows)


def partial_cuts(node: Node, cut: Cut) -> Cuts | None:
    """If `node` reduces over its operand's `cut`, each block gives a partial result."""
    if node.name not in (*_FINISH, "reduce") or cut.axis not in reduced_axes(node):
        return None
    return [cut if x.shape else None for x in node.operands]


def finish(node: Node, partials: list[jax.Array], starts: list[Any]) -> list[jax.Array]:
    """The results, from each block's along a first axis. `starts` are the scalar operands."""
    with node.in_its_place():
        if node.name == "reduce":
            return jaxprs.bind(node.equation, [*partials, *starts], dimensions=(0,))
        return [_FINISH[node.name](partials[0], axis=0).astype(partials[0].dtype)]
