"""Orthogonalizing many leaves: as stacks of like matrices, a few at a time on each device."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from optax_mp._core.dtypes import is_inexact, real_dtype, upcast
from optax_mp._core.platforms import by_hardware, by_platform, in_slices
from optax_mp._core.sharding import on_auto_axes
from optax_mp._numerics.iteration import Coefficients, Iteration, finished, iterate, started
from optax_mp._numerics.matmuls import Matmuls
from optax_mp._numerics.matrix_axes import MatrixAxes

# An accelerator takes on this share of all elements at once, or this many if that is more. With a
# share the temporaries are bounded, and the number of stacks doesn't grow with the model's depth.
_SHARE_AT_ONCE = 1 / 32
_LEAST_ELEMENTS = 2**22


def _in_turns(fn: Callable[[jax.Array], jax.Array], stack: jax.Array, at_once: int) -> jax.Array:
    """`fn` of each matrix, on at most `at_once` at a time. Unlike `lax.map`, it works in place."""
    if at_once >= len(stack):
        return jax.vmap(fn)(stack)
    size = next(size for size in range(at_once, 0, -1) if len(stack) % size == 0)

    def turn(index: jax.Array, stack: jax.Array) -> jax.Array:
        part = lax.dynamic_slice_in_dim(stack, index * size, size)
        done = fn(part[0])[None] if size == 1 else jax.vmap(fn)(part)
        return lax.dynamic_update_slice_in_dim(stack, done, index * size, 0)

    return lax.fori_loop(0, len(stack) // size, turn, stack)


def _mesh_of(x: jax.Array) -> jax.sharding.AbstractMesh:
    mesh = jax.sharding.get_abstract_mesh()
    return jax.typeof(x).sharding.mesh if mesh.empty else mesh


def _devices(x: jax.Array) -> int:
    mesh = _mesh_of(x)
    return math.prod(mesh.shape[axis] for axis in mesh.auto_axes)


def _dealt_out(
    fn: Callable[[jax.Array, Iteration], jax.Array], stack: jax.Array, iteration: Iteration
) -> jax.Array:
    """`fn` of the stack. Each device gets whole matrices, by one all-to-all each way.

    Left to the compiler, a sharded matrix is gathered in every step, on every device.
    """
    mesh, devices = _mesh_of(stack), _devices(stack)
    axes = mesh.auto_axes
    count, rows, _ = stack.shape
    if devices == 1:
        return fn(stack, iteration)
    more_rows = [(0, 0), (0, -rows % devices), (0, 0)]

    def local(part: jax.Array, iteration: Iteration) -> jax.Array:
        part = jnp.pad(part, [(0, -count % devices), (0, 0), (0, 0)])
        whole = lax.all_to_all(part, axes, split_axis=0, concat_axis=1, tiled=True)
        whole = jnp.pad(fn(whole[:, :rows], iteration), more_rows)
        return lax.all_to_all(whole, axes, split_axis=1, concat_axis=0, tiled=True)[:count]

    by_row = PartitionSpec(None, axes)
    spread = jax.shard_map(
        local, mesh=mesh, in_specs=(by_row, PartitionSpec()), out_specs=by_row, axis_names=set(axes)
    )
    return spread(jnp.pad(stack, more_rows), iteration)[:, :rows]


class _Stacker(NamedTuple):
    """Takes a leaf to the stack of its matrices, and back.

    A stack in float16 is normalized and rounded at once, as the momentum is made, so that no
    float32 copy is joined, sent or transposed. Any other is normalized a matrix at a time.
    """

    leaf: jax.Array
    axes: MatrixAxes
    matmuls: Matmuls

    def stack(self, iteration: Iteration) -> jax.Array:
        if self.matmuls.stores_float16:
            return started(self.axes.to_stack(self.leaf, wide=False), iteration, self.matmuls)
        return self.axes.to_stack(self.leaf, wide=True)

    def step(self, matrix: jax.Array, iteration: Iteration) -> jax.Array:
        if not self.matmuls.stores_float16:
            matrix = started(matrix, iteration, self.matmuls)
        return iterate(matrix, iteration, self.matmuls)

    def unstack(self, stack: jax.Array) -> jax.Array:
        done = self.axes.from_stack(stack, self.leaf.shape, wide=not self.matmuls.stores_float16)
        return finished(done, self.leaf.dtype, self.matmuls)


def _orthogonalize_stack(
    stack: jax.Array, iteration: Iteration, stacker: _Stacker, platform: str, all_elements: int
) -> jax.Array:
    (count, rows, columns), matmuls = stack.shape, stacker.matmuls
    if platform == "cpu":  # one large matrix at a time stays in the cache
        at_once = 1 if matmuls.cuts(min(rows, columns)) else count
    else:
        share = 2 * _SHARE_AT_ONCE if matmuls.stores_float16 else _SHARE_AT_ONCE
        working = max(share * all_elements / _devices(stack), _LEAST_ELEMENTS)
        at_once = max(int(working / (rows * columns)), 1)

    travels = _devices(stack) > 1

    def on_each_device(stack: jax.Array, iteration: Iteration) -> jax.Array:
        done = _in_turns(lambda x: stacker.step(x, iteration), stack, at_once)
        # No step follows that would amplify the rounding, so it can travel back in 16 bits.
        return done.astype(matmuls.dtype) if travels and matmuls.is_low_precision else done

    return _dealt_out(on_each_device, stack, iteration)


def _groups(stacks: list[jax.Array], most_elements: float) -> Iterator[list[int]]:
    """The indices of the stacks to join: of one shape and dtype, and not too many."""
    alike = collections.defaultdict(list)
    for index, stack in enumerate(stacks):
        alike[stack.shape[1:], stack.dtype].append(index)
    for members in alike.values():
        first = stacks[members[0]]
        one_for_each_device = first.size // len(first) * _devices(first)
        room = max(most_elements, one_for_each_device)
        count = math.ceil(sum(stacks[index].size for index in members) / room)
        yield from (group.tolist() for group in np.array_split(members, min(count, len(members))))


def _orthogonalize_leaves(
    leaves: list[jax.Array], iteration: Iteration, matrix_axes: Sequence[MatrixAxes], platform: str
) -> list[jax.Array]:
    stackers = [
        _Stacker(x, axes, Matmuls.of(platform, x.dtype, iteration.dtype))
        for x, axes in zip(leaves, matrix_axes)
    ]
    stacks = [x.stack(iteration) for x in stackers]
    all_elements = sum(x.size for x in leaves)
    share = 1 if platform == "cpu" else _SHARE_AT_ONCE
    groups = list(_groups(stacks, max(share * all_elements, _LEAST_ELEMENTS)))
    for group, next_group in itertools.pairwise([*groups, []]):
        joined = jnp.concatenate([stacks[index] for index in group])
        done = _orthogonalize_stack(joined, iteration, stackers[group[0]], platform, all_elements)
        if _devices(done) > 1:  # to hide the all-to-alls, a GPU would start on all stacks at once
            done, waiting = lax.optimization_barrier((done, [leaves[i] for i in next_group]))
            for index, leaf in zip(next_group, waiting):
                stacks[index] = stackers[index]._replace(leaf=leaf).stack(iteration)
        for index, stack in zip(group, lax.split(done, [len(stacks[index]) for index in group])):
            stacks[index] = stack
    return [x.unstack(stack) for x, stack in zip(stackers, stacks)]


def _one_by_one(
    leaves: list[jax.Array], iteration: Iteration, matrix_axes: Sequence[MatrixAxes]
) -> list[jax.Array]:
    """Orthogonalizes each leaf alone, so that `step_in_backward` can take a stack by layers."""

    def on(platform: str) -> Callable:
        def orthogonal(x: jax.Array) -> jax.Array:
            stacker = _Stacker(
                x, MatrixAxes.last_two(2), Matmuls.of(platform, x.dtype, iteration.dtype)
            )
            return stacker.unstack(stacker.step(stacker.stack(iteration)[0], iteration))

        return orthogonal

    def one(matrix: jax.Array) -> jax.Array:
        return by_hardware(matrix, cpu=on("cpu"), accelerator=on("gpu"), tpu=on("tpu"))

    return [
        axes.from_stack(lax.map(one, axes.to_stack(x, wide=False)), x.shape, wide=False)
        for x, axes in zip(leaves, matrix_axes)
    ]


def _on_this_platform(
    matrix_axes: tuple[MatrixAxes, ...], leaves: list[jax.Array], iteration: Iteration
) -> list[jax.Array]:
    def variant(platform: str) -> Callable:
        return functools.partial(_orthogonalize_leaves, matrix_axes=matrix_axes, platform=platform)

    return by_platform(
        leaves, iteration, cpu=variant("cpu"), accelerator=variant("gpu"), tpu=variant("tpu")
    )


_with_exact_derivatives = jax.custom_jvp(_on_this_platform, nondiff_argnums=(0,))


@_with_exact_derivatives.defjvp
def _jvp(matrix_axes: tuple[MatrixAxes, ...], primals: Any, tangents: Any) -> Any:
    """The derivative of the float32 iteration, as nothing would scale a tangent into float16's
    range.
    """

    def exact(leaves: list[jax.Array], iteration: Iteration) -> list[jax.Array]:
        dtype = np.result_type(*(real_dtype(x.dtype) for x in leaves))
        return _on_this_platform(matrix_axes, leaves, dataclasses.replace(iteration, dtype=dtype))

    return _with_exact_derivatives(matrix_axes, *primals), jax.jvp(exact, primals, tangents)[1]


@functools.partial(jax.jit, static_argnums=1)
def _orthogonalize_all(
    leaves: list[jax.Array], matrix_axes: tuple[MatrixAxes, ...], iteration: Iteration
) -> list[jax.Array]:
    run = functools.partial(_with_exact_derivatives, matrix_axes)
    if in_slices.value:
        run = functools.partial(_one_by_one, matrix_axes=matrix_axes)
    return on_auto_axes(run, list(map(upcast, leaves)), iteration, like=leaves)


def orthogonalize_all(
    leaves: Sequence[jax.Array], matrix_axes: Sequence[MatrixAxes], iteration: Iteration
) -> list[jax.Array]:
    """Each leaf, orthogonalized as the matrices that its axes make."""
    # JAX caches its conversion of a NumPy array, and would reuse it after 64-bit mode changes.
    iteration = dataclasses.replace(iteration, table=iteration.table.copy())
    return _orthogonalize_all(list(leaves), tuple(matrix_axes), iteration) if leaves else []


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
        x: An array of rank 2 or more.
        steps: The number of Newton-Schulz steps. None is 5, or the length of a table of
            coefficients with several rows.
        coefficients: The polynomial `a x + b x³ + c x⁵` that each step applies to the singular
            values: "keller", "polar_express", or a row `(a, b, c)` for each step. The last row is
            used for any further steps.
        dtype: The dtype of the inputs of Newton-Schulz's matmuls. None is float32 on a CPU, float16
            on a GPU and bfloat16 on a TPU. float64 and complex matrices keep their own.

    Returns:
        An array of the shape of `x`, in 32 bits or more, whose matrices are nearly orthogonal.

    References:
        Jordan et al., Muon, 2024: <https://kellerjordan.github.io/posts/muon/>

        Amsel et al., The Polar Express, 2025: <https://arxiv.org/abs/2505.16932>

    Examples:
        >>> x = jnp.diag(jnp.array([3e-20, -1e-21]))
        >>> print(omp.newton_schulz(x, coefficients="polar_express", steps=8).round(1).diagonal())
        [ 1. -1.]
    """
    iteration = Iteration.checked(steps, coefficients, dtype)
    x = jnp.asarray(x)
    if x.ndim < 2 or not is_inexact(x):
        raise ValueError(
            f"newton_schulz needs a floating array of rank 2 or more, but got {x.dtype} of shape "
            f"{x.shape}. Reshape or cast it first."
        )
    if not x.size:
        return upcast(x)
    return orthogonalize_all([x], [MatrixAxes.last_two(x.ndim)], iteration)[0]
