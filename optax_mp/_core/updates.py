"""The leaves that take updates, and the trees of updates that optax expects."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_mp._core.dtypes import is_inexact, upcast
from optax_mp._core.trees import Leaves, PyTree, by_path, map_named


def trainable(tree: PyTree) -> Leaves:
    """The leaves that take updates: floating or complex, and not empty."""
    leaves = {
        path: jnp.asarray(x) if isinstance(x, (float, complex, np.ndarray, np.generic)) else x
        for path, x in by_path(tree).items()
        if isinstance(x, (float, complex)) or is_inexact(x)
    }
    return {path: x for path, x in leaves.items() if x.size}


def upcast_leaves(tree: PyTree) -> Leaves:
    return {path: upcast(x) for path, x in trainable(tree).items()}


def select(flag: jax.Array | None, new: PyTree, old: PyTree) -> PyTree:
    """`new` if `flag` is true or None, and otherwise `old`."""
    return new if flag is None else jax.tree.map(lambda a, b: jnp.where(flag, a, b), new, old)


def as_updates(tree: PyTree, values: Mapping[str, jax.Array], params: PyTree = None) -> PyTree:
    """A tree like `tree` that holds `values`, and zeros that are safe to add everywhere else."""
    others = {} if params is None else by_path(params)

    def fill(path: str, leaf: Any) -> Any:
        if path in values:
            return values[path]
        leaf = others.get(path, leaf)
        if not isinstance(leaf, (int, jax.Array, np.ndarray, np.generic)):
            return None
        if is_inexact(leaf):
            return upcast(jnp.zeros_like(leaf))
        if jnp.result_type(leaf) == jax.dtypes.float0:
            return jnp.zeros(np.shape(leaf), jnp.int32)
        return jnp.zeros_like(leaf)

    return map_named(fill, tree)
