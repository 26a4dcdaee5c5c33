"""Reading a leaf as a stack of matrices."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np


class MatrixAxes(NamedTuple):
    """Which axes of a leaf are a matrix's input and output. The others are a batch."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @classmethod
    def last_two(cls, rank: int) -> "MatrixAxes":
        return cls((rank - 2,), (rank - 1,))

    def among(self, stacked: Sequence[int], rank: int) -> "MatrixAxes":
        """The same axes of one layer, in a leaf of that rank which also has the `stacked` ones."""
        others = [axis for axis in range(rank) if axis not in stacked]
        return MatrixAxes(*(tuple(others[axis] for axis in axes) for axes in self))

    def batch(self, rank: int) -> tuple[int, ...]:
        return tuple(axis for axis in range(rank) if axis not in self.inputs + self.outputs)

    def sizes(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The number of matrices, of their inputs and of their outputs."""
        groups = self.batch(len(shape)), self.inputs, self.outputs
        return tuple(math.prod(shape[axis] for axis in axes) for axes in groups)

    def _sides(self, shape: Sequence[int], wide: bool) -> list[tuple[int, ...]]:
        """The axes of a matrix's rows and of its columns: the fewer first, or as they lie."""
        sides = [self.inputs, self.outputs]
        return (
            sorted(sides, key=lambda x: math.prod(shape[i] for i in x)) if wide else sorted(sides)
        )

    def to_stack(self, x: jax.Array, wide: bool) -> jax.Array:
        """The leaf as (matrices, rows, columns). If `wide`, each has no more rows than columns."""
        groups = self.batch(x.ndim), *self._sides(x.shape, wide)
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in groups]
        return x.transpose(sum(groups, ())).reshape(sizes)

    def from_stack(self, stack: jax.Array, shape: Sequence[int], wide: bool) -> jax.Array:
        order = sum(self._sides(shape, wide), self.batch(len(shape)))
        return stack.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
