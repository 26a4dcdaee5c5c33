"""How a state says what it holds.

A state with arrays that are not scalars has a method `holdings`, which lists them. The readers ask
it, and go by path and shape only for the states of other libraries.
"""

import enum
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import optax

from optax_mp._core import search
from optax_mp._core.dtypes import is_inexact
from optax_mp._core.trees import PyTree, by_path


class Role(enum.Enum):
    MASTER = enum.auto()
    MOMENT = enum.auto()
    COPY = enum.auto()  # a mean of gradients or of weights
    BOOKKEEPING = enum.auto()  # an entry for each leaf, by position


class Held(NamedTuple):
    role: Role
    owner: str | None  # the path of the one parameter that the arrays belong to
    arrays: PyTree


def each_leaf(role: Role, tree: PyTree) -> list[Held]:
    """The holdings of a tree that has the parameters' paths."""
    return [Held(role, path, array) for path, array in by_path(tree).items()]


def owner_by_path(path: str, params: Collection[str]) -> str | None:
    """The parameter whose path is the longest part of a path in a state, latest first."""
    if "<root>" in params:
        return "<root>"
    names = path.split("/")
    for end in range(len(names), 0, -1):
        for start in range(end):
            if (candidate := "/".join(names[start:end])) in params:
                return candidate
    return None


def _declared(record: Any) -> list[Held]:
    if isinstance(record, optax.MultiStepsState):
        return each_leaf(Role.COPY, record.acc_grads)
    return record.holdings() if hasattr(record, "holdings") else []


def holdings(state: PyTree, params: dict[str, Any]) -> dict[int, Held]:
    """What each array of `state` is, by its `id`. Counts and other scalars are left out."""
    found = {}
    for path, array in by_path(state).items():
        owner = owner_by_path(path, params)
        shape = getattr(array, "shape", None)
        is_scalar_moment = owner not in (None, "<root>") and shape == params[owner].shape
        is_key = not is_inexact(array) and shape == (2,) and array.dtype == "uint32"
        if is_scalar_moment or (shape and not is_key):
            found[id(array)] = Held(Role.MOMENT, owner, array)
    for _, record in search.walk(state):
        for held in _declared(record):
            found |= {id(array): held for array in jax.tree.leaves(held.arrays)}
    return found
