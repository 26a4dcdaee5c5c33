"""Fields of a state, as optax and the frameworks box them."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from optax_mp._core.trees import PyTree


def as_field(entries: dict[str, Any]) -> Any:
    """A state field keyed by name. Without entries it is a scalar, not an empty dictionary.

    `optax.tree_map_params` needs the state of a tree without leaves to be a prefix of any other.
    """
    return entries or jnp.zeros((), jnp.int32)


def field_entries(field: Any) -> dict[str, Any]:
    """A copy of the entries of a field that `as_field` made, or of None."""
    return dict(field) if isinstance(field, Mapping) else {}


def unboxed(field: PyTree) -> jax.Array:
    """The array in a state field, out of the box that a framework may have put it in."""
    (array,) = jax.tree.leaves(field)
    return array
