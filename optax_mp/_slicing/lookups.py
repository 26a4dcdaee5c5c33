"""Slicing a `gather`, such as the lookup of each token's own logit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_mp._programs import constants, jaxprs
from optax_mp._programs.graph import Node
from optax_mp._slicing.cuts import Cut


def _counting_component(node: Node, index_axis: int) -> int | None:
    """Which part of the indices is the row's own number, as in `x[arange(n), labels]`."""
    table, indices = node.operands
    joined = indices.viewed(["pvary"])
    parts = joined.sources if joined.name == "concatenate" else []
    length = indices.shape[index_axis]
    for component, part in enumerate(parts):
        if part.shape != (*indices.shape[:-1], 1) or len(parts) != indices.shape[-1]:
            return None
        axis = node.params["dimension_numbers"].start_index_map[component]
        takes_one_row = (table.shape[axis], node.params["slice_sizes"][axis]) == (length, 1)
        value = constants.known(part) if takes_one_row else None
        if value is not None and (np.moveaxis(value, index_axis, -1) == np.arange(length)).all():
            return component
    return None


def _index_axis(node: Node, cut: Cut) -> int:
    offsets = node.params["dimension_numbers"].offset_dims
    return cut.axis - sum(axis < cut.axis for axis in offsets)


def _table_axis(node: Node, cut: Cut) -> int:
    """The table's axis, for a cut along an axis that the result takes from the table."""
    numbers = node.params["dimension_numbers"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(node.operands[0].shape)) if axis not in dropped]
    return kept[numbers.offset_dims.index(cut.axis)]


def cuts(node: Node, cut: Cut) -> list[Cut | None] | None:
    numbers = node.params["dimension_numbers"]
    if cut.axis in numbers.offset_dims:
        axis = _table_axis(node, cut)
        is_whole = node.params["slice_sizes"][axis] == node.operands[0].shape[axis]
        return [cut.on(axis), None] if is_whole else None
    axis = _index_axis(node, cut)
    if axis in numbers.start_indices_batching_dims:
        batching = numbers.start_indices_batching_dims.index(axis)
        return [cut.on(numbers.operand_batching_dims[batching]), cut.on(axis)]
    component = _counting_component(node, axis)
    return [None if component is None else cut.on(numbers.start_index_map[component]), cut.on(axis)]


def run(node: Node, cut: Cut, operands: list[Any], rows: jax.Array) -> list[Any]:
    numbers, (table, indices) = node.params["dimension_numbers"], operands
    if cut.axis in numbers.offset_dims:
        sizes = cut.on(_table_axis(node, cut)).block_shape(node.params["slice_sizes"], len(rows))
        return jaxprs.bind(node.equation, operands, slice_sizes=sizes)
    axis = _index_axis(node, cut)
    is_batch = axis in numbers.start_indices_batching_dims
    if not is_batch and (component := _counting_component(node, axis)) is not None:
        in_block, which = (
            lax.broadcasted_iota(indices.dtype, indices.shape, x) for x in (axis, indices.ndim - 1)
        )
        indices = jnp.where(which == component, in_block, indices)
    return jaxprs.bind(node.equation, [table, indices])


# Where the cut runs along the axis that is looked up, each block gives the elements that it has.


def picks_one_of_each_row(node: Node, axis: int) -> bool:
    """Whether it is `take_along_axis` with one index, or `x[arange(n), labels]`."""
    numbers, (table, indices) = node.params["dimension_numbers"], node.operands
    if axis not in numbers.start_index_map or set(node.params["slice_sizes"]) != {1}:
        return False
    followed = []  # for each axis of the indices, the table's that it runs along
    for index_axis in (i for i, length in enumerate(indices.shape[:-1]) if length > 1):
        if index_axis in numbers.start_indices_batching_dims:
            place = numbers.start_indices_batching_dims.index(index_axis)
            followed.append(numbers.operand_batching_dims[place])
        elif (component := _counting_component(node, index_axis)) is not None:
            followed.append(numbers.start_index_map[component])
        else:
            return False
    others = [i for i, length in enumerate(table.shape) if length > 1 and i != axis]
    return followed == others and set(numbers.start_index_map) <= {axis, *others}


def run_part(node: Node, cut: Cut, operands: list[Any], rows: jax.Array) -> list[Any]:
    """Looks up within one block by a masked sum, which a mesh can share, and whose derivative is no
    scatter.
    """
    table, indices = operands
    component = node.params["dimension_numbers"].start_index_map.index(cut.axis)
    wanted = indices[..., component].reshape(cut.with_axis(table.shape, 1)).astype(rows.dtype)
    if node.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        wanted = jnp.clip(wanted, 0, cut.size - 1)
    is_here = rows.reshape(cut.with_axis([1] * table.ndim, -1)) == wanted
    return [jnp.where(is_here, table, 0).sum(cut.axis), is_here.any(cut.axis)]


def finish(node: Node, parts: list[Any], _: list[Any]) -> list[Any]:
    (picked, found), fill = parts, node.params["fill_value"]
    result = jnp.where(found.any(0), picked.sum(0), np.nan if fill is None else fill)
    return [result.reshape(node.results[0].shape)]
