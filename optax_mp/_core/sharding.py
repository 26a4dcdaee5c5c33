"""Shardings: deriving one from a weight's, and keeping types right on Explicit meshes."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from optax_mp._core.dtypes import is_traced
from optax_mp._core.trees import PyTree


def explicit(x: Any) -> NamedSharding | None:
    """The sharding in the type of `x`, if its mesh has Explicit axes."""
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def mesh_size(tree: PyTree) -> int:
    """The devices of the largest mesh in the context or in the type of a leaf; 1 with none."""
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree)]
    return max(1, *(mesh.size for mesh in [jax.sharding.get_abstract_mesh(), *meshes]))


def is_on_a_mesh(tree: PyTree) -> bool:
    return mesh_size(tree) > 1


def _varying_axes(x: Any) -> frozenset:
    return jax.typeof(x).manual_axis_type.varying


def varying_like(tree: PyTree, others: PyTree) -> PyTree:
    """Under `shard_map`, `tree` typed as varying along each axis that any of `others` does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree

    wanted = frozenset().union(*map(_varying_axes, jax.tree.leaves(others)))

    def vary(x: Any) -> Any:
        missing = tuple(sorted(wanted - _varying_axes(x)))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(vary, tree)


def agreeing(branches: list[Callable], *args: Any) -> list[Callable]:
    """The branches of a conditional, changed so that under `shard_map` their results vary along the
    same axes, as JAX demands.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return branches
    types = [jax.eval_shape(fn, *args) for fn in branches]

    def varied(fn: Callable) -> Callable:
        return lambda *args: jax.tree.map(lambda x, *each: varying_like(x, each), fn(*args), *types)

    return list(map(varied, branches))


def replicated(x: jax.Array) -> jax.Array:
    sharding = explicit(x)
    return x if sharding is None else jax.reshard(x, sharding.update(spec=PartitionSpec()))


def replicated_along(x: jax.Array, axis: int) -> Any:
    """The type of `x`, but whole along `axis` on an Explicit mesh, for `like=`."""
    sharding = explicit(x)
    if sharding is None:
        return x
    spec = [None if index == axis else names for index, names in enumerate(sharding.spec)]
    return jax.ShapeDtypeStruct(
        x.shape, x.dtype, sharding=sharding.update(spec=PartitionSpec(*spec))
    )


def placed_like(x: jax.Array, like: Any) -> jax.Array:
    """`x` with the Explicit sharding of `like`. On Auto axes the compiler decides."""
    sharding = explicit(like)
    if sharding is None or sharding == explicit(x):
        return x
    if not is_traced(like):
        sharding = getattr(like, "sharding", sharding)
    return jax.reshard(x, sharding)


def _without_reduced_axes(x: Any) -> Any:
    """On Auto axes each device gets the whole gradient, which must not pass for its own part."""
    sharding = explicit(x)
    if sharding is None or not sharding.spec.reduced:
        return x
    return jax.reshard(x, sharding.spec.update(reduced=frozenset()))


def on_auto_axes(fn: Callable[..., PyTree], *args: PyTree, like: PyTree) -> PyTree:
    """`fn(*args)`, sharded like `like`, with the compiler placing everything in between.

    On Explicit axes JAX refuses to reshape, stack or contract sharded arrays unaided.
    """
    meshes = [s.mesh for s in map(explicit, jax.tree.leaves((like, args))) if s is not None]
    if not meshes:
        return fn(*args)
    specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, like)
    with jax.sharding.use_abstract_mesh(meshes[0].abstract_mesh):
        run = jax.sharding.auto_axes(fn, axes=meshes[0].explicit_axes, out_sharding=specs)
        return run(*jax.tree.map(_without_reduced_axes, args))


def fitted(sharding: NamedSharding, shape: tuple[int, ...]) -> NamedSharding:
    """`sharding` for a summary of its array: each axis stays sharded if it still divides."""

    def divides(size: int, axes: Any) -> bool:
        names = (axes,) if isinstance(axes, str) else axes or ()
        return size % math.prod(sharding.mesh.shape[name] for name in names) == 0

    spec = [axes if divides(size, axes) else None for size, axes in zip(shape, sharding.spec)]
    return sharding.update(spec=PartitionSpec(*spec))


def mean_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """The mean of `x` over the axes where `like` has length 1.

    Under `shard_map` it is also over the devices that hold other parts of `x`, but the same `like`.
    """
    mean = x.mean([axis for axis, size in enumerate(like.shape) if size == 1], keepdims=True)
    if jax.sharding.get_abstract_mesh().manual_axes:
        across = tuple(sorted(_varying_axes(x) - _varying_axes(like)))
        mean = jax.lax.pmean(mean, across) if across else mean
    return placed_like(mean, like) if mean.shape == like.shape else mean


def zeros_beside(weight: Any, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Zeros for a summary of `weight`, on the devices that hold the weight."""
    traced = is_traced(weight)
    sharding = explicit(weight) if traced else getattr(weight, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return jnp.zeros(shape, dtype)
    if traced:
        return jnp.zeros(shape, dtype, out_sharding=fitted(sharding, shape))
    return jnp.zeros(shape, dtype, device=fitted(sharding, shape))


def on_device(x: Any) -> Any:
    """`x` in the device's own memory, where it can be computed with."""
    if not isinstance(x, jax.Array) or jax.typeof(x).memory_space == jax.memory.Space.Device:
        return x
    return jax.device_put(x, jax.memory.Space.Device)


def copied_to(x: Any, like: Any, *, cast: bool = True) -> jax.Array:
    """A copy of `x` on the devices of `like` and, with `cast`, in its dtype."""
    dtype = getattr(like, "dtype", None) if cast else None
    x = on_device(x)
    if is_traced(like) or not isinstance(like, jax.Array):
        return jnp.array(x, dtype)
    if like.committed:
        return jax.device_put(jnp.array(x, dtype), like.sharding)
    # An array that was never placed must stay free to follow the weights to their devices.
    return jnp.array(np.asarray(x) if getattr(x, "committed", False) else x, dtype)
