"""Fields of a state, as optax and the frameworks box them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_mp._core import nnx
from optax_mp._core.sharding import on_device
from optax_mp._core.trees import PyTree, is_hole, mirror


def as_field(entries: dict[str, Any]) -> Any:
    """A state field keyed by name. Without entries it is a scalar, not an empty dictionary.

    `optax.tree_map_params` needs the state of a tree without leaves to be a prefix of any other.
    """
    return entries or jnp.zeros((), jnp.int32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EmptyBox:
    """Stands for an NNX variable that would hold a hole, under the same path in a checkpoint."""

    value: optax.MaskedNode


def as_tree_field(params: PyTree, values: Mapping[str, Any]) -> PyTree:
    """A state field like `params` that holds `values`, and holes everywhere else.

    NNX can't shape or shard a variable without an array, so a hole gets none.
    """

    def emptied(node: Any) -> Any:
        is_empty = nnx.is_variable(node) and is_hole(node.get_value())
        return EmptyBox(node.get_value()) if is_empty else node

    return jax.tree.map(emptied, mirror(params, values), is_leaf=nnx.is_variable)


def field_entries(field: Any) -> dict[str, Any]:
    """A copy of the entries of a field that `as_field` made, or of None."""
    return dict(field) if isinstance(field, Mapping) else {}


def unboxed(field: PyTree) -> jax.Array:
    """The array in a state field, out of a framework's box, and out of the host's memory."""
    (array,) = jax.tree.leaves(field)
    return on_device(array)
