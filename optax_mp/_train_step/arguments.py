"""A step's arguments as a list of arrays, and all else about them as a key for its plan."""

import collections
import functools
import math
import numbers
import operator
from collections.abc import Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from optax_mp._core import equinox, nnx
from optax_mp._core.dtypes import is_traced
from optax_mp._core.platforms import Target, default_device
from optax_mp._core.trees import PyTree
from optax_mp._programs.tracing import is_array
from optax_mp._train_step.loops import Arguments, Loop

T = TypeVar("T")

_IN_PLACE = (
    "Pass the model and its nnx.Optimizer themselves, as step(model, optimizer, *batch), to a "
    "train_step(loss) that has no tx."
)
_REMEMBERED = 16  # shapes of batches


def _refuse_objects(tree: PyTree) -> None:
    if nnx.holds_mutable(tree):
        raise TypeError(f"A step of trees can't change an NNX object in place. {_IN_PLACE}")


def refuse_nnx_statistics(params: PyTree) -> None:
    """Refuses other NNX variables among the weights: the optimizer would decay a batch statistic,
    and a random stream would never move.
    """
    for path, x in jax.tree.leaves_with_path(params, is_leaf=nnx.is_variable):
        if nnx.is_variable(x) and not isinstance(x, nnx.imported().Param):
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            raise TypeError(
                f"train_step trains all that is in params, but {name!r} is a {type(x).__name__}, "
                f"and no nnx.Param. {_IN_PLACE}"
            )


@jax.tree_util.register_static
class _Context:
    """Stands for the settings under which it was made."""


@jax.jit
def _context() -> _Context:
    """JAX traces this again, and so makes another, whenever a setting could change a program.

    Those are the default precision of matmuls, the mesh, `jax_enable_x64` and many more.
    """
    return _Context()


def _are_arrays(tree: PyTree) -> list[bool]:
    """Whether each leaf counts as an array.

    A number does, as for `jit`, but in an Equinox model it is a setting.
    """
    found: list[bool] = []
    for node in jax.tree.leaves(tree, is_leaf=equinox.is_model):
        if equinox.is_model(node):
            found += map(is_array, jax.tree.leaves(node))
        else:
            found.append(is_array(node) or isinstance(node, numbers.Number | np.bool_))
    return found


def only_arrays(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x if is_array(x) else None, tree)


@functools.lru_cache(maxsize=4096)
def _type(shape: tuple, dtype: Any, is_weak: bool, sharding: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak, sharding=sharding)


def _types(arrays: Sequence[Any]) -> tuple[jax.ShapeDtypeStruct, ...]:
    """The arrays' shapes, dtypes and shardings.

    What has no place yet, such as a fresh count, will lie on all devices.
    """
    shardings = [
        getattr(x, "sharding", None) if getattr(x, "committed", True) else None for x in arrays
    ]
    placed = [x for x in shardings if x is not None]
    mesh = next((x.mesh for x in placed if isinstance(x, NamedSharding)), None)
    default: Any = jax.sharding.make_single_device_sharding(default_device())
    if mesh is not None or not (mesh := jax.sharding.get_mesh()).empty:
        default = NamedSharding(mesh, PartitionSpec())
    elif placed:
        default = min(placed, key=lambda x: x.memory_kind != "device")
    avals = map(jax.typeof, arrays)
    return tuple(
        _type(x.shape, x.dtype, x.weak_type, y or default) for x, y in zip(avals, shardings)
    )


class Signature(NamedTuple):
    """All that a plan depends on.

    Of the arrays in the `Arguments`, the first `carried` are the weights and the state, which are
    donated.
    """

    loop: Loop
    structure: Any
    settings: tuple[tuple[int, Hashable], ...]  # the leaves that are no arrays, by position
    types: tuple[jax.ShapeDtypeStruct, ...]
    carried: int
    of_the_model: int  # how many arrays of the model state follow those
    context: _Context

    def tree(self, arrays: Sequence[Any]) -> Arguments:
        if not self.settings:
            return self.structure.unflatten(arrays)
        given, settings = iter(arrays), dict(self.settings)
        places = range(self.structure.num_leaves)
        return self.structure.unflatten(
            settings[x] if x in settings else next(given) for x in places
        )

    @property
    def resident_bytes(self) -> int:
        """The bytes of the weights and the state, on one device."""
        return sum(map(bytes_on_a_device, self.types[: self.carried]))

    @property
    def devices(self) -> set[jax.Device]:
        return {device for x in self.types for device in x.sharding.device_set}

    @property
    def target(self) -> Target:
        """The platform and the batch's mesh axes.

        The batch is taken to be the last argument that is cut along its first axis.
        """
        batch = self.types[self.carried + self.of_the_model :]
        specs = (getattr(x.sharding, "spec", ()) for x in reversed(batch))
        axes = next((x[0] for x in specs if x and x[0]), ())
        return Target(next(iter(self.devices)).platform, (axes,) if isinstance(axes, str) else axes)


def elements_on_a_device(x: jax.ShapeDtypeStruct) -> int:
    is_on_the_host = jax.typeof(x).memory_space == jax.memory.Space.Host
    return 0 if is_on_the_host else math.prod(x.sharding.shard_shape(x.shape))


def bytes_on_a_device(x: jax.ShapeDtypeStruct) -> int:
    return elements_on_a_device(x) * x.dtype.itemsize


def taken_apart(loop: Loop, tree: Arguments) -> tuple[list, Signature]:
    _refuse_objects(tree)
    leaves, structure = jax.tree.flatten(tree)
    flags = _are_arrays(tree)
    arrays = [x for x, is_taken in zip(leaves, flags) if is_taken]
    if any(map(is_traced, arrays)):
        raise TypeError("train_step's step is jitted already. Call it outside jit, grad and scan.")
    settings = tuple((place, x) for place, x in enumerate(leaves) if not flags[place])
    for _, setting in settings:
        if not isinstance(setting, Hashable):
            raise TypeError(
                f"train_step got a {type(setting).__name__}, which is no array and can't be "
                "hashed. Pass arrays, in dictionaries, lists or other pytrees."
            )
    carried, with_the_model = (sum(flags[: len(jax.tree.leaves(tree[:n]))]) for n in (2, 3))
    counts = carried, with_the_model - carried
    return arrays, Signature(
        loop, structure, settings, _types(arrays), *counts, _context.eval_shape()
    )


_PLACED_TYPE = operator.attrgetter("aval", "sharding", "committed")


def _mark(x: Any) -> Any:
    """All that `_types` reads of an array or a number. For anything else, it equals nothing."""
    if hasattr(x, "aval") and not is_traced(x):
        return _PLACED_TYPE(x)
    return (
        (type(x), jax.typeof(x))
        if isinstance(x, np.ndarray | np.generic | int | float)
        else object()
    )


def _marks(arrays: Sequence[Any]) -> list[Any]:
    try:
        return list(map(_PLACED_TYPE, arrays))
    except AttributeError:
        return list(map(_mark, arrays))


class Recent(Generic[T]):
    """What was found for the last few signatures, to look up at a fraction of their cost.

    A step's results share their types and shardings with its earlier results. So lists of those
    compare by identity, where a signature would hash every one in Python.
    """

    def __init__(self) -> None:
        self._entries: collections.deque[list[Any]] = collections.deque(maxlen=_REMEMBERED)

    @staticmethod
    def _marks(arrays: Sequence[Any], signature: Signature) -> tuple[list[Any], list[Any]]:
        """The batch's come first, as they are the few that tell two signatures apart."""
        count = signature.carried + signature.of_the_model
        return _marks(arrays[count:]), _marks(arrays[:count])

    def add(self, arrays: Sequence[Any], signature: Signature, found: T) -> None:
        self._entries.appendleft([signature, self._marks(arrays, signature), found])

    def get(self, loop: Loop, tree: Arguments) -> tuple[list[Any], Signature, T] | None:
        leaves, structure = jax.tree.flatten(tree)
        context, marks = _context.eval_shape(), dict[tuple, Any]()
        for entry in self._entries:
            signature, known, found = entry
            if (signature.context, signature.structure, signature.loop) != (
                context,
                structure,
                loop,
            ):
                continue
            settings = dict(signature.settings)
            if not all(_is_same_setting(leaves[place], x) for place, x in settings.items()):
                continue
            arrays = [x for i, x in enumerate(leaves) if i not in settings] if settings else leaves
            if (places := tuple(settings)) not in marks:
                marks[places] = self._marks(arrays, signature)
            if marks[places] == known:
                entry[1] = marks[places]
                return arrays, signature, found
        return None


def _is_same_setting(new: Any, old: Any) -> bool:
    return type(new) is type(old) and new == old
