"""For each primitive: which slices of its operands make a slice of its results, and how."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from optax_mp._core.sharding import explicit
from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Node
from optax_mp._slicing import lookups, random_bits
from optax_mp._slicing.cuts import Cut

Cuts = list[Cut | None]  # for each operand; None if it is needed whole


def _bind(node: Node, cut: Cut, operands: list[Any], rows: jax.Array) -> list[Any]:
    return jaxprs.bind(node.equation, operands)


class SlicingRule(NamedTuple):
    cuts: Callable[[Node, Cut], Cuts | None]  # from the results' cut; None if that can't be made
    # The primitive's parameters that it knows. A node with any other is left whole.
    understands: str = ""
    run: Callable[[Node, Cut, list[Any], jax.Array], list[Any]] = _bind  # the last has the rows


def _with_shape(name: str) -> Callable:
    """The rule for a primitive whose argument `name` is its result's shape."""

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
    """The rule for a primitive that works along some axes, and keeps the others as they are."""

    def cuts(node: Node, cut: Cut) -> Cuts | None:
        rank = len(node.results[0].shape)
        if cut.axis in [axis % rank for axis in axes_of(node)]:
            return None
        return [cut if x.shape else None for x in node.operands]

    return cuts


def _along(name: str, others: str = "") -> SlicingRule:
    return SlicingRule(_across(lambda node: [node.params[name]]), f"{name} {others}")


def _concatenate(node: Node, cut: Cut) -> Cuts | None:
    """The rule for `concatenate`. `jnp.roll` may give it an empty operand."""
    is_across = cut.axis != node.params["dimension"]
    return [cut if x.size else None for x in node.operands] if is_across else None


def _run_concatenate(node: Node, cut: Cut, operands: list[Any], rows: jax.Array) -> list[Any]:
    return jaxprs.bind(node.equation, [x for x in operands if x.size])


def _tiled_axes(node: Node) -> list[int]:
    return [axis for axis, times in enumerate(node.params["reps"]) if times != 1]


def _collective(node: Node, cut: Cut) -> Cuts | None:
    """The rule for a collective. Under `vmap` it may also sum over an axis of the array."""
    is_named = not any(isinstance(axis, int) for axis in node.params["axes"])
    return _elementwise(node, cut) if is_named else None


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


def _update_slice(node: Node, cut: Cut) -> Cuts | None:
    old, new, *starts = node.operands
    return [cut, cut, *[None] * len(starts)] if old.shape[cut.axis] == new.shape[cut.axis] else None


def _scatter(node: Node, cut: Cut) -> Cuts | None:
    """A scatter can be cut along an axis that each update covers whole, as in `x.at[...,
    -8:].set(y)`.
    """
    numbers, (old, _, new) = node.params["dimension_numbers"], node.operands
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    if cut.axis in (*dropped, *numbers.scatter_dims_to_operand_dims):
        return None
    axis = numbers.update_window_dims[cut.axis - sum(x < cut.axis for x in dropped)]
    return [cut, None, cut.on(axis)] if new.shape[axis] == old.shape[cut.axis] else None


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
    # A row's cotangent may come in parts, which a backward rule needn't bear.
    if carries or cut.axis or any(x.kind == "custom_vjp" for x in node.calls[0].walk()):
        return None
    return [None] * constants + [cut] * (len(node.operands) - constants)


def _run_map(node: Node, cut: Cut, operands: list[Any], rows: jax.Array) -> list[Any]:
    return jaxprs.bind(node.equation, operands, length=cut.outer * len(rows) * cut.inner)


ELEMENTWISE = """
    abs add add_any and atan atan2 atanh acos acosh asin asinh bitcast_convert_type cbrt ceil clamp
    clz complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2
    expm1 floor ge gt imag integer_pow is_finite le lgamma log log1p log2 logistic lt max min mul ne
    neg nextafter not one_minus_square or population_count pow real reduce_precision rem round rsqrt
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square sub tan
    tanh threefry2x32 xor name stop_gradient optimization_barrier sharding_constraint reshard
    mesh_cast
""".split()  # noqa: SIM905
_OF_ELEMENTWISE = """
    accuracy exponent_bits input_dtype mantissa_bits name new_dtype out_dtype rounding_method
    weak_type y sharding dst_sharding concrete_mesh context_mesh layout unconstrained_dims
    reduction_order
"""
_COLLECTIVES = "pvary", "psum", "psum_invariant", "pmax", "pmin"
_REDUCTIONS = [f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or")]
_CUMULATIVE = "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"
_OF_INDEXING = "dimension_numbers indices_are_sorted unique_indices mode out_sharding"
_OF_SCAN = "jaxpr length reverse unroll num_consts num_carry ft_in ft_out"

RULES: dict[str, SlicingRule] = {
    **dict.fromkeys(ELEMENTWISE, SlicingRule(_elementwise, _OF_ELEMENTWISE)),
    **dict.fromkeys(_COLLECTIVES, SlicingRule(_collective, "axes axis_index_groups")),
    **dict.fromkeys(_REDUCTIONS, SlicingRule(_reduction, "axes out_sharding")),
    **dict.fromkeys(["argmax", "argmin"], SlicingRule(_reduction, "axes index_dtype")),
    "reduce": SlicingRule(_reduction, "computation jaxpr dimensions"),
    **dict.fromkeys(_CUMULATIVE, _along("axis", "reverse")),
    "split": _along("axis", "sizes"),
    "top_k": _along("axis", "k is_stable"),
    "sort": _along("dimension", "is_stable num_keys"),
    "concatenate": SlicingRule(_concatenate, "dimension", _run_concatenate),
    "rev": SlicingRule(_across(lambda node: node.params["dimensions"]), "dimensions"),
    "tile": SlicingRule(_across(_tiled_axes), "reps"),
    "stack": SlicingRule(_stack, "axis"),
    "unstack": SlicingRule(_unstack, "axis"),
    "pad": SlicingRule(_across(_padded_axes), "padding_config"),
    "broadcast_in_dim": SlicingRule(
        _broadcast, "shape broadcast_dimensions sharding", _with_shape("shape")
    ),
    "reshape": SlicingRule(_reshape, "new_sizes dimensions sharding", _with_shape("new_sizes")),
    "squeeze": SlicingRule(_reshape, "dimensions"),
    "transpose": SlicingRule(_transpose, "permutation"),
    "slice": SlicingRule(_slice, "start_indices limit_indices strides", _run_slice),
    "dynamic_slice": SlicingRule(_dynamic_slice, "slice_sizes", _with_shape("slice_sizes")),
    "dynamic_update_slice": SlicingRule(_update_slice),
    "gather": SlicingRule(lookups.cuts, f"{_OF_INDEXING} slice_sizes fill_value", lookups.run),
    **dict.fromkeys(
        ["scatter", "scatter-add"],
        SlicingRule(_scatter, f"{_OF_INDEXING} update_jaxpr update_consts"),
    ),
    "dot_general": SlicingRule(
        _matmul, "dimension_numbers precision preferred_element_type out_sharding"
    ),
    "iota": SlicingRule(lambda node, cut: [], "dtype shape dimension sharding", _run_iota),
    "random_bits": SlicingRule(
        random_bits.cuts, "bit_width shape num_streams out_sharding", random_bits.run
    ),
    "scan": SlicingRule(_map, _OF_SCAN, _run_map),
}


@functools.cache
def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def is_understood(node: Node) -> bool:
    rule = RULES.get(node.name)
    if rule is None or node.has_effects or not all(x.size for x in node.results):
        return False
    return node.params.keys() <= _names(rule.understands)


def operand_cuts(node: Node, cut: Cut) -> Cuts | None:
    return RULES[node.name].cuts(node, cut) if is_understood(node) else None
