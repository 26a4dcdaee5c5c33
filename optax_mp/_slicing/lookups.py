"""Slicing a `gather`, such as the lookup of each token's own logit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_mp._core import jaxprs
from optax_mp._core.dtypes import is_traced
from optax_mp._slicing.cuts import Cut
from optax_mp._slicing.dag import Node, Var, in_order


def _known(var: Var) -> np.ndarray | None:
    """Its value, if that depends on no input."""

    def needs(var: Var) -> list[Var]:
        return var.node.operands if var.node else []

    order = list(in_order([var], needs))
    leaves = [x.constant for x in order if x.node is None]
    if any(x is None or is_traced(x) for x in leaves):
        return None
    values: dict[Var, Any] = {}
    with jax.ensure_compile_time_eval():
        for x in order:
            if x.node and x not in values:
                operands = [values.get(y, y.constant) for y in x.node.operands]
                values.update(zip(x.node.results, jaxprs.bind(x.node.equation, operands)))
    return np.asarray(values.get(var, var.constant))


def _counting_component(node: Node, index_axis: int) -> int | None:
    """Which part of the indices is the row's own number, as in `x[arange(n), labels]`."""
    indices = node.operands[1]
    parts = indices.node.operands if indices.node and indices.node.name == "concatenate" else []
    length = indices.shape[index_axis]
    for component, part in enumerate(parts if len(parts) == indices.shape[-1] else []):
        table_axis = node.params["dimension_numbers"].start_index_map[component]
        value = _known(part) if node.operands[0].shape[table_axis] == length else None
        if value is not None and (np.moveaxis(value, index_axis, -1) == np.arange(length)).all():
            return component
    return None


def _index_axis(node: Node, cut: Cut) -> int:
    offsets = node.params["dimension_numbers"].offset_dims
    return cut.axis - sum(axis < cut.axis for axis in offsets)


def _table_axis(node: Node, cut: Cut) -> int:
    """For a cut along an axis that the result takes from the table."""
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
