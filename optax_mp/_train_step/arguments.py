"""A step's arguments as a list of arrays, and all else about them as a key for its plan."""

import functools
import math
import numbers
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from optax_mp._core import equinox, nnx
from optax_mp._core.dtypes import is_traced
from optax_mp._core.platforms import Target, default_device
from optax_mp._core.trees import PyTree
from optax_mp._programs.tracing import is_array

_SPLIT = (
    "If the model has only parameters, pass params from graph, params = nnx.split(model), and call "
    "nnx.merge(graph, params) in the loss. With batch statistics or dropout, write the step under "
    "nnx.jit, with optax_mp.value_and_grad(optax_mp.autocast(loss), optimizer)."
)


def _refuse_objects(tree: PyTree) -> None:
    if nnx.holds_mutable(tree):
        raise TypeError(
            f"train_step takes trees, and can't change an NNX object in place. {_SPLIT}"
        )


def refuse_nnx_statistics(params: PyTree) -> None:
    """The optimizer would decay a batch statistic, and a random stream would never move."""
    for path, x in jax.tree.leaves_with_path(params, is_leaf=nnx.is_variable):
        if nnx.is_variable(x) and not isinstance(x, nnx.imported().Param):
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            raise TypeError(
                f"train_step trains all that is in params, but {name!r} is a {type(x).__name__}, "
                f"and no nnx.Param. {_SPLIT}"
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
    """A number is an array, as for `jit`, but in an Equinox model it is a setting."""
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
    """What has no place of its own yet, such as a fresh count, will lie on all devices."""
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
    """Of the tree `(params, state, batch, extra)`, whose first `carried` arrays are donated."""

    structure: Any
    settings: tuple[tuple[int, Hashable], ...]  # the leaves that are no arrays, by position
    types: tuple[jax.ShapeDtypeStruct, ...]
    carried: int
    context: _Context

    def tree(self, arrays: Sequence[Any]) -> PyTree:
        given, settings = iter(arrays), dict(self.settings)
        places = range(self.structure.num_leaves)
        return self.structure.unflatten(
            settings[x] if x in settings else next(given) for x in places
        )

    @property
    def resident_bytes(self) -> int:
        """Of the weights and the state, on one device."""
        return sum(map(bytes_on_a_device, self.types[: self.carried]))

    @property
    def devices(self) -> set[jax.Device]:
        return {device for x in self.types for device in x.sharding.device_set}

    @property
    def target(self) -> Target:
        """The batch is taken to be the last argument that is cut along its first axis."""
        specs = (getattr(x.sharding, "spec", ()) for x in reversed(self.types[self.carried :]))
        axes = next((x[0] for x in specs if x and x[0]), ())
        return Target(next(iter(self.devices)).platform, (axes,) if isinstance(axes, str) else axes)


def elements_on_a_device(x: jax.ShapeDtypeStruct) -> int:
    is_on_the_host = jax.typeof(x).memory_space == jax.memory.Space.Host
    return 0 if is_on_the_host else math.prod(x.sharding.shard_shape(x.shape))


def bytes_on_a_device(x: jax.ShapeDtypeStruct) -> int:
    return elements_on_a_device(x) * x.dtype.itemsize


def taken_apart(params: PyTree, state: PyTree, batch: tuple, extra: dict) -> tuple[list, Signature]:
    _refuse_objects(tree := (params, state, batch, extra))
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
    carried = sum(flags[: len(jax.tree.leaves((params, state)))])
    return arrays, Signature(structure, settings, _types(arrays), carried, _context.eval_shape())
