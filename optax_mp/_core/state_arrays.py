"""How a state says what it holds. The readers go by this, and know no class of ours.

A state is a NamedTuple. If its place in a chain matters, it has a `kind()`: see `Kind`. Whatever
else it can say is a protocol of this file: `Holder`, `InAFamily`, `Portable`, `Continuing` and
`Compact`.

The states of other libraries say nothing, so their arrays are told by path and shape.
"""

import enum
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import optax
from jax.sharding import NamedSharding

from optax_mp._core import search
from optax_mp._core.dtypes import is_inexact
from optax_mp._core.sharding import fitted
from optax_mp._core.trees import Leaves, PyTree, by_path


class Kind(enum.Enum):
    """What a transformation does, as far as the order of a chain depends on it."""

    STATIC_SCALER = enum.auto()
    DYNAMIC_SCALER = enum.auto()
    CLIPPER = enum.auto()
    MASTERS = enum.auto()  # `fp32_master`, or that part of `mixed_precision`
    WRAPPER = enum.auto()  # `mixed_precision`
    DIRECTION = enum.auto()  # the first transformation of our optimizers
    AVERAGE = enum.auto()
    COMPRESSION = enum.auto()


SCALERS = Kind.STATIC_SCALER, Kind.DYNAMIC_SCALER
MASTERS = Kind.MASTERS, Kind.WRAPPER


def kind_of(record: Any) -> Kind | None:
    kind = record.kind() if hasattr(type(record), "kind") and callable(record.kind) else None
    return kind if isinstance(kind, Kind) else None


def of_kind(state: PyTree, *kinds: Kind) -> list[Any]:
    return [record for _, record in search.walk(state) if kind_of(record) in kinds]


class Role(enum.Enum):
    MASTER = enum.auto()
    MOMENT = enum.auto()
    ACCUMULATOR = enum.auto()  # a mean of gradients
    AVERAGE = enum.auto()  # a moving average of the weights
    BOOKKEEPING = enum.auto()  # an entry for each leaf, by position


class StateArray(NamedTuple):
    role: Role
    owner: str | None  # the path of the one parameter that the arrays belong to
    arrays: PyTree
    encoded: bool = False  # if so, only `to_plain` knows what they mean
    # From the owner's sharding and an array's shape, the array's sharding.
    sharding: Callable[[NamedSharding, tuple[int, ...]], NamedSharding] = fitted
    declared: bool = True  # false for the arrays of a state that says nothing
    by_rows: bool = False  # whether a step needs the norms of the rows of the owner's gradient


class Plain(NamedTuple):
    """What a state knows, in no format: its number of steps, and each parameter's moments."""

    steps: jax.Array
    leaves: dict[str, Any]


@runtime_checkable
class Portable(Protocol):
    """A state that can be converted to and from `Plain`.

    `weights` has the parameters by path, and perhaps others too.
    """

    def to_plain(self, weights: Leaves) -> Plain: ...

    def from_plain(self, weights: Leaves, plain: Plain) -> Any:
        """A state like this one, which holds `plain`."""


def each_leaf(role: Role, tree: PyTree) -> list[StateArray]:
    """The declarations for a tree that has the parameters' paths."""
    return [StateArray(role, path, array) for path, array in by_path(tree).items()]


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


@runtime_checkable
class Holder(Protocol):
    def holdings(self) -> list[StateArray]:
        """Declares the state's arrays that are not scalars, each with its role and owner."""


@runtime_checkable
class InAFamily(Protocol):
    def family(self) -> str:
        """A name that it shares with the other classes that `carry_over` may fill it from."""


@runtime_checkable
class Continuing(Protocol):
    def check_continues(self, old: Any) -> None:
        """Raises if `carry_over` can't fill it from `old`."""


@runtime_checkable
class Compact(Protocol):
    """A state that only stores another one more compactly."""

    def expanded(self) -> Any:
        """This state, with the inner one decompressed, as it is when it runs."""


def declared_by(record: Any) -> list[StateArray]:
    if isinstance(record, optax.MultiStepsState):
        return each_leaf(Role.ACCUMULATOR, record.acc_grads)
    return record.holdings() if isinstance(record, Holder) else []


def declared(state: PyTree) -> Iterator[StateArray]:
    """What all the records of `state` say that they hold."""
    for _, record in search.walk(state):
        yield from declared_by(record)


def in_role(role: Role, state: PyTree) -> list[tuple[str, jax.Array]]:
    """Each owner with its array, for the roles that have one array for a parameter."""
    return [(x.owner, x.arrays) for x in declared(state) if x.role is role and x.owner is not None]


def with_arrays(record: Any, new_array: Callable[[StateArray], Any]) -> Any:
    """`record` with `new_array(held)` for each array that it declares, unless that is None."""
    new = {id(held.arrays): x for held in declared_by(record) if (x := new_array(held)) is not None}
    return jax.tree.map(lambda array: new.get(id(array), array), record) if new else record


def classify_arrays(state: PyTree, params: dict[str, Any]) -> dict[int, StateArray]:
    """What each array of `state` is, by its `id`. Counts and other scalars are left out."""
    found = {}
    for path, array in by_path(state).items():
        owner = owner_by_path(path, params)
        shape = getattr(array, "shape", None)
        is_scalar_moment = owner not in (None, "<root>") and shape == params[owner].shape
        is_key = not is_inexact(array) and shape == (2,) and array.dtype == "uint32"
        if is_scalar_moment or (shape and not is_key):
            found[id(array)] = StateArray(Role.MOMENT, owner, array, declared=False)
    for held in declared(state):
        found |= {id(array): held for array in jax.tree.leaves(held.arrays)}
    return found


def undeclared_classes(state: PyTree, params: dict[str, Any]) -> list[str]:
    """The names of the classes in `state` that have arrays and don't say what those are."""
    held = classify_arrays(state, params)
    holders = {id(x): record for _, record in search.walk(state) for x in jax.tree.leaves(record)}
    silent = (holders.get(key) for key, x in held.items() if not x.declared)
    return sorted({type(record).__name__ for record in silent if record is not None})
