"""Cutting a fused kernel into the matrices that it stands for."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax import lax

from optax_mp._core.sharding import on_auto_axes, replicated_along
from optax_mp._numerics.matrix_axes import MatrixAxes


class Pieces(NamedTuple):
    """A leaf's matrix axes, and the lengths that its first output axis is cut into, if it is."""

    matrix_axes: MatrixAxes
    lengths: tuple[int, ...] = ()

    @classmethod
    def checked(
        cls, path: str, shape: tuple[int, ...], matrix_axes: MatrixAxes, parts: int | Sequence[int]
    ) -> "Pieces":
        length = shape[matrix_axes.outputs[0]]
        outputs = matrix_axes.sizes(shape)[2]
        sizes = [length / parts] * parts if isinstance(parts, int) else list(parts)
        # Where that axis counts heads, the sizes may count output elements.
        lengths = [size * length / outputs for size in sizes] if sum(sizes) == outputs else sizes
        if sum(lengths) != length or any(size % 1 for size in lengths):
            raise ValueError(
                f"split can't cut {path!r} into {parts}: its output axis has length {length}, in "
                f"the shape {shape}. Give a number that divides it or sizes that add up to it, and "
                "check kernel_order."
            )
        return cls(matrix_axes, tuple(map(int, lengths)))

    def cut(self, x: jax.Array) -> list[jax.Array]:
        if not self.lengths:
            return [x]
        axis = self.matrix_axes.outputs[0]
        like = [replicated_along(x, axis)] * len(self.lengths)
        return on_auto_axes(lambda x: list(lax.split(x, self.lengths, axis)), x, like=like)

    def join(self, parts: Sequence[jax.Array], like: jax.Array) -> jax.Array:
        if not self.lengths:
            return parts[0]
        joined = functools.partial(lax.concatenate, dimension=self.matrix_axes.outputs[0])
        return on_auto_axes(joined, list(parts), like=like)
