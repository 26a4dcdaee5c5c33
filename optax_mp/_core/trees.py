"""Trees as dictionaries from path to leaf.

Frameworks box leaves at `init` and unbox them at `update`, so no treedef can be relied on
between the two. Paths can, and everything in the package matches leaves by path.
"""

import collections
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

PyTree = Any
Leaves = dict[str, jax.Array]

_BOX_KEY = jax.tree_util.GetAttrKey("value")


def is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def is_hole(node: Any) -> bool:
    return node is None or isinstance(node, optax.MaskedNode)


def flatten(tree: PyTree) -> tuple[dict[str, Any], Any]:
    """Leaves and holes by path, such as "block/attn/kernel", and the treedef."""
    pairs, treedef = jax.tree.flatten_with_path(tree, is_leaf=is_hole)
    siblings = collections.Counter(keys[:-1] for keys, _ in pairs)
    nodes: dict[str, Any] = {}
    for keys, node in pairs:
        if keys and keys[-1] == _BOX_KEY and siblings[keys[:-1]] == 1:
            keys = keys[:-1]
        path = jax.tree_util.keystr(keys, simple=True, separator="/") or "<root>"
        while path in nodes:  # {"a/b": ..., "a": {"b": ...}} spells one path twice
            path += "'"
        nodes[path] = node
    return nodes, treedef


def by_path(tree: PyTree) -> dict[str, Any]:
    return {path: node for path, node in flatten(tree)[0].items() if not is_hole(node)}


def map_named(fn: Callable[[str, Any], Any], tree: PyTree) -> PyTree:
    """`jax.tree.map` with each leaf's path; boxes and holes stay."""
    nodes, treedef = flatten(tree)
    return treedef.unflatten(x if is_hole(x) else fn(path, x) for path, x in nodes.items())


def replace(tree: PyTree, values: Mapping[str, Any]) -> PyTree:
    """`tree` with the leaves that `values` names replaced."""
    return map_named(values.get, tree)


def mirror(tree: PyTree, values: Mapping[str, Any]) -> PyTree:
    """A tree like `tree` that holds `values`, and `optax.MaskedNode` everywhere else."""
    return map_named(lambda path, _: values.get(path, optax.MaskedNode()), tree)


def is_inexact(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def trainable(tree: PyTree) -> Leaves:
    """The leaves that take updates: floating or complex, and not empty."""
    leaves = {
        path: jnp.asarray(x) if isinstance(x, (float, complex, np.ndarray, np.generic)) else x
        for path, x in by_path(tree).items()
        if isinstance(x, (float, complex)) or is_inexact(x)
    }
    return {path: x for path, x in leaves.items() if x.size}


def wide_dtype(dtype: Any) -> np.dtype:
    """The dtype in which to compute for a leaf stored in `dtype`."""
    return np.dtype(np.float32 if np.dtype(dtype).itemsize < 4 else dtype)


def real_dtype(dtype: Any) -> np.dtype:
    return np.finfo(wide_dtype(dtype)).dtype


def widen(x: jax.Array) -> jax.Array:
    """`x` in 32 bits or more, with the value that its own dtype stores.

    A GPU's compiler drops a cast to 16 bits and back in some readers and not in others. Without
    the barrier, a check could pass a value that its user then sees as inf.
    """
    dtype = wide_dtype(x.dtype)
    if x.dtype == dtype:
        return x
    stored = jax.lax.optimization_barrier(x) if is_traced(x) else x
    return jax.lax.convert_element_type(stored, dtype)


def is_narrow(x: Any) -> bool:
    return x.dtype.itemsize < 4


def select(flag: jax.Array | None, new: PyTree, old: PyTree) -> PyTree:
    """`new` if `flag` is true or None, and otherwise `old`."""
    return new if flag is None else jax.tree.map(lambda a, b: jnp.where(flag, a, b), new, old)


def wide_leaves(tree: PyTree) -> Leaves:
    return {path: widen(x) for path, x in trainable(tree).items()}


def multiply(x: jax.Array, factor: jax.typing.ArrayLike) -> jax.Array:
    """`x * factor` in the dtype of `x`, whatever the promotion rules in force."""
    return x * jnp.asarray(factor, x.dtype)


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
            return widen(jnp.zeros_like(leaf))
        if jnp.result_type(leaf) == jax.dtypes.float0:
            return jnp.zeros(np.shape(leaf), jnp.int32)
        return jnp.zeros_like(leaf)

    return map_named(fill, tree)


def as_field(entries: dict[str, Any]) -> Any:
    """A state field keyed by name. Without entries it is a scalar, not an empty dictionary.

    `optax.tree_map_params` needs the state of a tree without leaves to be a prefix of any other.
    """
    return entries or jnp.zeros((), jnp.int32)


def field_entries(field: Any) -> dict[str, Any]:
    """A copy of the entries of a field that `as_field` made, or of None."""
    return dict(field) if isinstance(field, Mapping) else {}


def path_id(path: str) -> np.uint32:
    """A non-zero number for a path, the same in every process."""
    return np.uint32(zlib.crc32(path.encode(errors="surrogatepass")) or 1)


def unboxed(field: PyTree) -> jax.Array:
    """The array in a state field, out of the box that a framework may have put it in."""
    (array,) = jax.tree.leaves(field)
    return array
