"""Trees as dictionaries from path to leaf.

Frameworks box leaves at `init` and unbox them at `update`, so no treedef can be relied on
between the two. Paths can, and everything in the package matches leaves by path.
"""

import collections
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax

PyTree = Any
Leaves = dict[str, jax.Array]

_BOX_KEY = jax.tree_util.GetAttrKey("value")


def is_hole(node: Any) -> bool:
    return node is None or isinstance(node, optax.MaskedNode)


def is_pair(node: Any) -> bool:
    return isinstance(node, tuple | list) and len(node) == 2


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


def path_id(path: str) -> np.uint32:
    """A non-zero number for a path, the same in every process."""
    return np.uint32(zlib.crc32(path.encode(errors="surrogatepass")) or 1)
