"""The groups of 64 elements that share a quantization scale."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_mp._core.platforms import by_platform
from optax_mp._core.trees import PyTree
from optax_mp._numerics.packing import round_up

GROUP = 64


class Groups(NamedTuple):
    """How an array of `shape` is cut: as an array of shape `merged`, along `axis` of that."""

    shape: tuple[int, ...]
    merged: tuple[int, ...]
    axis: int

    @classmethod
    def of(cls, shape: tuple[int, ...], down_columns: bool = False) -> "Groups":
        """The groups of a shape: along the trailing axes, merged until they fill a group, or else
        down the columns.

        Leading axes keep their shardings. A TPU copies an array to cut its last axis, but not to
        cut another.
        """
        long = [axis for axis, size in enumerate(shape[:-1]) if size >= GROUP]
        if down_columns and long:
            return cls(shape, shape, long[-1])
        axis = max(len(shape) - 1, 0)
        while axis > 0 and math.prod(shape[axis:]) < GROUP:
            axis -= 1
        return cls(shape, (*shape[:axis], math.prod(shape[axis:])), axis)

    def _with_axis(self, *sizes: int) -> tuple[int, ...]:
        return (*self.merged[: self.axis], *sizes, *self.merged[self.axis + 1 :])

    @property
    def _count(self) -> int:
        return round_up(self.merged[self.axis], GROUP) // GROUP

    @property
    def scale_shape(self) -> tuple[int, ...]:
        """The shape of an array with one value for each group."""
        return self._with_axis(self._count)

    @property
    def within(self) -> int:
        """The axis of `cut(x)` that runs through a group."""
        return self.axis + 1

    def cut(self, x: jax.Array) -> jax.Array:
        x = x.reshape(self.merged)
        if missing := -self.merged[self.axis] % GROUP:
            x = jnp.pad(x, [(0, missing * (axis == self.axis)) for axis in range(x.ndim)])
        return x.reshape(self._with_axis(self._count, GROUP))

    def join(self, groups: jax.Array) -> jax.Array:
        padded = groups.reshape(self._with_axis(self._count * GROUP))
        merged = jax.lax.slice_in_dim(padded, 0, self.merged[self.axis], axis=self.axis)
        return merged.reshape(self.shape)

    def beside(self, each_group: jax.Array) -> jax.Array:
        """A value for each group, ready to broadcast against `cut(x)`."""
        return jnp.expand_dims(each_group, self.within)

    def _spread(self, each_group: jax.Array) -> jax.Array:
        """A value for each group, at each of its elements in the uncut array."""
        return self.join(
            jnp.broadcast_to(self.beside(each_group), self._with_axis(self._count, GROUP))
        )

    def elementwise(
        self, fn: Callable[..., PyTree], arrays: Sequence[jax.Array], *rest: Any
    ) -> PyTree:
        """`fn(spread, *arrays, *rest)`, where `spread` takes a group's value to its elements.

        A CPU vectorizes that only on cut arrays. A GPU updates in place only uncut ones.
        """

        def on_cut(arrays: Sequence[jax.Array], *rest: Any) -> PyTree:
            return jax.tree.map(self.join, fn(self.beside, *map(self.cut, arrays), *rest))

        def on_uncut(arrays: Sequence[jax.Array], *rest: Any) -> PyTree:
            return fn(self._spread, *arrays, *rest)

        return by_platform(arrays, *rest, cpu=on_cut, accelerator=on_uncut)
