"""Flax NNX, if the user has imported it. The package itself never does."""

import sys
from typing import Any

import jax


def imported() -> Any:
    """The module, or None: then there is no such object to meet."""
    return sys.modules.get("flax.nnx")


def _is_a(x: Any, name: str) -> bool:
    nnx = imported()
    return nnx is not None and isinstance(x, getattr(nnx, name))


def is_variable(x: Any) -> bool:
    return _is_a(x, "Variable")


def is_shared(x: Any) -> bool:
    """A variable that holds a ref, or is one. NNX's split and merge don't carry its value."""
    return is_variable(x) and (x.ref or x.hijax)


def is_object(x: Any) -> bool:
    """Whether `x` is an NNX module, an optimizer or a set of random streams."""
    return _is_a(x, "Pytree")


def is_mutable(x: Any) -> bool:
    return is_object(x) or is_variable(x)


def is_optimizer(x: Any) -> bool:
    return _is_a(x, "Optimizer")


def is_state(x: Any) -> bool:
    """An `nnx.State` holds variables, but is passed by value, as it is to `jax.jit`."""
    return _is_a(x, "State")


def is_optimizer_box(x: Any) -> bool:
    """The variable in which an `nnx.Optimizer` keeps an array of its state."""
    return _is_a(x, "OptState")


def holds_mutable(tree: Any) -> bool:
    nodes = jax.tree.leaves(tree, is_leaf=lambda x: is_mutable(x) or is_state(x))
    return any(map(is_mutable, nodes))
