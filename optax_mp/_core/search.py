"""Finding the state of one link inside the state of a whole optimizer."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import optax

from optax_mp._core.trees import PyTree


def is_link_state(node: Any) -> bool:
    """optax's convention, which this package follows: a NamedTuple called ...State."""
    return isinstance(node, tuple) and hasattr(node, "_fields") and "State" in type(node).__name__


def walk(tree: PyTree, labels: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    """Each link's state, outermost and earliest first, with its `optax.partition` labels."""
    for node in jax.tree.leaves(tree, is_leaf=is_link_state):
        if isinstance(node, optax.PartitionState):
            for label in sorted(node.inner_states):
                yield from walk(node.inner_states[label], (*labels, label))
        elif is_link_state(node):
            yield labels, node
            yield from walk(tuple(node), labels)


def find(tree: PyTree, kinds: type | tuple[type, ...]) -> list[Any]:
    return [node for _, node in walk(tree) if isinstance(node, kinds)]


def map_links(fn: Callable[[tuple, Any], Any], tree: PyTree, labels: tuple = ()) -> PyTree:
    """`tree` with `fn(labels, state)` for each link's state, in the order of `walk`."""

    def visit(node: Any) -> Any:
        if isinstance(node, optax.PartitionState):
            groups = node.inner_states
            return type(node)({k: map_links(fn, groups[k], (*labels, k)) for k in sorted(groups)})
        if not is_link_state(node):
            return node
        return type(node)(*map_links(fn, tuple(fn(labels, node)), labels))

    return jax.tree.map(visit, tree, is_leaf=is_link_state)


def optimizer_state(state: Any) -> PyTree:
    """The optimizer state in `state`, which may be a Flax `TrainState` or `nnx.Optimizer`."""
    found = getattr(state, "opt_state", state)
    if not (isinstance(found, tuple) and not found) and next(walk(found), None) is None:
        raise TypeError(
            f"state must be an optimizer state, but got a {type(state).__name__} that holds "
            "none. Pass what tx.init returned, a TrainState or an nnx.Optimizer, not the "
            "parameters."
        )
    return found
