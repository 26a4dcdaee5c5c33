"""cuDNN on a mesh: each device attends to its own rows and heads, under `shard_map`.

Left to the partitioner, the call fails unless all its operands happen to be sharded alike, and its
program has a pointer in it that defeats the compilation cache.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, PartitionSpec

from optax_mp._core import platforms

Axes = tuple[str, ...]


def _names(entry: Any) -> Axes:
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


class Split(NamedTuple):
    """The mesh's axes that the batch is cut along, and those that the heads are."""

    mesh: AbstractMesh
    batch: Axes = ()
    heads: Axes = ()

    def _spec(self, name: str, x: jax.Array) -> PartitionSpec:
        batch = self.batch if self.batch and x.shape[0] > 1 else None
        if x.ndim != 4:  # lengths or offsets
            return PartitionSpec(batch)
        axis = 1 if name in ("mask", "bias") else 2
        heads = self.heads if self.heads and x.shape[axis] > 1 else None
        return PartitionSpec(batch, *[None] * (axis - 1), heads)

    def run(self, fn: Callable[..., jax.Array], arrays: Mapping[str, jax.Array]) -> jax.Array:
        """`fn(**arrays)`, on each device's part of them."""
        own_axes = frozenset(self.mesh.axis_names) - frozenset(self.mesh.manual_axes)
        if self.mesh.size <= 1 or not own_axes:
            return fn(**arrays)
        specs = {name: self._spec(name, x) for name, x in arrays.items()}
        on_each_device = jax.shard_map(
            lambda arrays: fn(**arrays),
            mesh=self.mesh,
            in_specs=(specs,),
            out_specs=specs["query"],
            axis_names=own_axes,
            check_vma=False,  # cuDNN's results don't say along which axes they vary
        )
        return on_each_device({name: self._placed(x, specs[name]) for name, x in arrays.items()})

    def _placed(self, x: jax.Array, spec: PartitionSpec) -> jax.Array:
        """Reshards an operand, as `shard_map` wants the Explicit axes in its type already."""
        explicit = self.mesh.explicit_axes
        entries = [
            tuple(name for name in _names(each) if name in explicit) or None for each in spec
        ]
        return (
            jax.reshard(x, jax.NamedSharding(self.mesh, PartitionSpec(*entries))) if explicit else x
        )


def split_of(mesh: AbstractMesh, rows: int, heads: int, typed: Mapping[str, str]) -> Split | None:
    """How to cut the call over the mesh, or None if some axis divides neither the rows nor the
    keys' heads.

    Any split gives the same numbers. The one that the model has already costs no traffic, but only
    Explicit axes show it: `typed` has "batch" or "heads" for those. An Auto axis is tried on the
    batch first if the step's batch lies along it. With no such hint, only the last of several axes
    is tried on the heads first, as that is where meshes have tensor parallelism.
    """
    left, found = {"batch": rows, "heads": heads}, dict[str, Axes](batch=(), heads=())
    axes = [x for x in mesh.axis_names if mesh.shape[x] > 1 and x not in mesh.manual_axes]
    of_the_batch = platforms.target.value.batch_axes or axes[: max(len(axes) - 1, 1)]
    for axis in axes:
        if axis in mesh.explicit_axes:
            options = [typed[axis]] if axis in typed else []
        else:
            options = ["batch", "heads"] if axis in of_the_batch else ["heads", "batch"]
        chosen = next((x for x in options if left[x] % mesh.shape[axis] == 0), None)
        if chosen:
            left[chosen] //= mesh.shape[axis]
            found[chosen] += (axis,)
        elif options:
            return None
    return Split(mesh, **found)
