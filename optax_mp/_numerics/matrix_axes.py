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
