"""Finding the state of one transformation inside the state of a whole optimizer."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import optax

from optax_mp._core.trees import PyTree


def is_record(node: Any) -> bool:
    """A NamedTuple with fields or without: what transformations keep their state in."""
    is_named = isinstance(node, tuple) and hasattr(node, "_fields")
    return is_named and not isinstance(node, optax.MaskedNode)


def walk(tree: PyTree, labels: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    """Each record, outermost and earliest first, with its `optax.partition` labels."""
    for node in jax.tree.leaves(tree, is_leaf=is_record):
        if is_record(node):
            yield labels, node
        if isinstance(node, optax.PartitionState):
            for label in sorted(node.inner_states):
                yield from walk(node.inner_states[label], (*labels, label))
        elif is_record(node):
            yield from walk(tuple(node), labels)


def find(tree: PyTree, kinds: type | tuple[type, ...]) -> list[Any]:
    return [node for _, node in walk(tree) if isinstance(node, kinds)]


def map_records(fn: Callable[[Any], Any], tree: PyTree) -> PyTree:
    """`tree` with `fn(record)` for each record, in the order of `walk`."""

    def visit(node: Any) -> Any:
        return type(node)(*map_records(fn, tuple(fn(node)))) if is_record(node) else node

    return jax.tree.map(visit, tree, is_leaf=is_record)


def optimizer_state(state: Any) -> PyTree:
    """The optimizer state in `state`, which may be a Flax `TrainState` or `nnx.Optimizer`.

    The parameters, passed by mistake, would read as a state without a loss scale. Only optax's
    convention of calling a state ...State tells the two apart.
    """
    found = getattr(state, "opt_state", state)
    is_empty_chain = isinstance(found, tuple) and not found
    if not is_empty_chain and not any("State" in type(x).__name__ for _, x in walk(found)):
        raise TypeError(
            f"state must be an optimizer state, but got a {type(state).__name__} that holds "
            "none. Pass what tx.init returned, a TrainState or an nnx.Optimizer, not the "
            "parameters. If it is the state of your own optimizer, end its class's name in State."
        )
    return found
