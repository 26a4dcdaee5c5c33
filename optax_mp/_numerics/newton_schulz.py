"""Orthogonalizing many leaves: as stacks of like matrices, shared out among the devices."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from optax_mp._core.sharding import on_auto_axes
from optax_mp._core.trees import is_inexact, widen
from optax_mp._numerics.iteration import Coefficients, Iteration, orthogonalize_wide


class Fold(NamedTuple):
    """Which axes of a leaf are a matrix's input and output. The others are a batch."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @classmethod
    def last_two(cls, rank: int) -> "Fold":
        return cls((rank - 2,), (rank - 1,))

    def batch(self, rank: int) -> tuple[int, ...]:
        return tuple(axis for axis in range(rank) if axis not in self.inputs + self.outputs)

    def sizes(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The number of matrices, of their inputs and of their outputs."""
        groups = self.batch(len(shape)), self.inputs, self.outputs
        return tuple(math.prod(shape[axis] for axis in axes) for axes in groups)

    def _wide_order(self, shape: Sequence[int]) -> tuple[int, ...]:
        _, inputs, outputs = self.sizes(shape)
        matrix = self.inputs + self.outputs if inputs <= outputs else self.outputs + self.inputs
        return self.batch(len(shape)) + matrix

    def to_wide(self, x: jax.Array) -> jax.Array:
        count, *sides = self.sizes(x.shape)
        return x.transpose(self._wide_order(x.shape)).reshape(count, *sorted(sides))

    def from_wide(self, stack: jax.Array, shape: Sequence[int]) -> jax.Array:
        order = self._wide_order(shape)
        return stack.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def _shared_out(stack: jax.Array, iteration: Iteration) -> jax.Array:
    """Gives each device whole matrices, by one all-to-all each way.

    Left to the compiler, a sharded matrix is gathered in every step, on every device.
    """
    mesh = jax.sharding.get_abstract_mesh()
    mesh = jax.typeof(stack).sharding.mesh if mesh.empty else mesh
    axes, (count, rows, _) = mesh.auto_axes, stack.shape
    devices = math.prod(mesh.shape[axis] for axis in axes)
    if devices == 1:
        return orthogonalize_wide(stack, iteration)

    def local(part: jax.Array, table: jax.Array) -> jax.Array:
        part = jnp.pad(part, [(0, -count % devices), (0, 0), (0, 0)])
        whole = lax.all_to_all(part, axes, split_axis=0, concat_axis=1, tiled=True)
        whole = orthogonalize_wide(whole[:, :rows], iteration._replace(table=table))
        whole = jnp.pad(whole, [(0, 0), (0, -rows % devices), (0, 0)])
        return lax.all_to_all(whole, axes, split_axis=1, concat_axis=0, tiled=True)[:count]

    by_row = PartitionSpec(None, axes)
    spread = jax.shard_map(
        local, mesh=mesh, in_specs=(by_row, PartitionSpec()), out_specs=by_row, axis_names=set(axes)
    )
    return spread(jnp.pad(stack, [(0, 0), (0, -rows % devices), (0, 0)]), iteration.table)[:, :rows]


@functools.partial(jax.jit, static_argnums=(1, 3))
def _orthogonalize_all(
    leaves: list[jax.Array], folds: tuple[Fold, ...], table: jax.Array, dtype: Any
) -> list[jax.Array]:
    def run(leaves: list[jax.Array], table: jax.Array) -> list[jax.Array]:
        stacks = [fold.to_wide(widen(x)) for x, fold in zip(leaves, folds)]
        alike = collections.defaultdict(list)
        for index, stack in enumerate(stacks):
            alike[stack.shape[1:], stack.dtype].append(index)
        for members in alike.values():
            done = _shared_out(
                jnp.concatenate([stacks[i] for i in members]), Iteration(table, dtype)
            )
            for index, part in zip(members, lax.split(done, [len(stacks[i]) for i in members])):
                stacks[index] = part
        return [fold.from_wide(stack, x.shape) for stack, x, fold in zip(stacks, leaves, folds)]

    return on_auto_axes(run, leaves, table, like=leaves)


def orthogonalize_all(
    leaves: dict[str, jax.Array], folds: dict[str, Fold], iteration: Iteration
) -> dict[str, jax.Array]:
    """The leaves that `folds` names, orthogonalized. Each shape is compiled once."""
    # JAX caches its conversion of a NumPy array, and would reuse it after 64-bit mode changes.
    table = iteration.table.copy()
    results = _orthogonalize_all(
        [leaves[path] for path in folds], tuple(folds.values()), table, iteration.dtype
    )
    return dict(zip(folds, results))


def newton_schulz(
    x: jax.typing.ArrayLike,
    *,
    steps: int | None = None,
    coefficients: Coefficients = "keller",
    dtype: jax.typing.DTypeLike | None = None,
) -> jax.Array:
    """Moves the singular values of the last two axes towards one. Leading axes are a batch.

    Each matrix is first divided by its Frobenius norm, so its magnitude doesn't matter.

    Args:
        x: An array of rank 2 or more. The result has 32 bits or more.
        steps: The number of steps. None is 5, or the length of a table with several rows.
        coefficients: "keller" (Jordan et al., 2024), "polar_express" (Amsel et al., 2025), or a
            row `(a, b, c)` for each step. The last row serves any further steps.
        dtype: The dtype of the matrix products' inputs. None is float32 on a CPU, and bfloat16
            elsewhere. float64 and complex matrices keep their own.

    Example:
        >>> x = jnp.diag(jnp.array([3e-20, -1e-21]))
        >>> print(omp.newton_schulz(x, coefficients="polar_express", steps=8).round(3).diagonal())
        [ 1. -1.]
    """
    iteration, x = Iteration.checked(steps, coefficients, dtype), jnp.asarray(x)
    if x.ndim < 2 or not is_inexact(x):
        raise ValueError(
            f"newton_schulz needs a floating array of rank 2 or more, but got {x.dtype} of shape "
            f"{x.shape}. Reshape or cast it first."
        )
    if not x.size:
        return widen(x)
    return orthogonalize_all({"x": x}, {"x": Fold.last_two(x.ndim)}, iteration)["x"]
