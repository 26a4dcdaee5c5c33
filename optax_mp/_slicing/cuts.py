"""Where the rows lie that a loop runs over, and taking them out of an array."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Cut(NamedTuple):
    """The axis is read as three, `(outer, size, inner)`, and the rows lie along the middle one.

    So rows stay rows when a reshape merges their axis with others. Row 0 lies at `start`.
    """

    axis: int
    outer: int
    size: int
    inner: int
    start: int = 0

    @classmethod
    def along(cls, axis: int, shape: Sequence[int]) -> "Cut":
        return cls(axis, 1, shape[axis], 1)

    def is_whole(self, shape: Sequence[int]) -> bool:
        """Whether the rows are all indices of the axis."""
        return self == Cut.along(self.axis, shape)

    def on(self, axis: int) -> "Cut":
        return self._replace(axis=axis)

    def with_axis(self, shape: Sequence[int], *sizes: int) -> tuple[int, ...]:
        return (*shape[: self.axis], *sizes, *shape[self.axis + 1 :])

    def block_shape(self, shape: Sequence[int], rows: int) -> tuple[int, ...]:
        return self.with_axis(shape, self.outer * rows * self.inner)

    def positions(self, rows: jax.Array) -> jax.Array:
        """Where the elements of a block with these rows lie, along the whole axis."""
        outer, inner = (jnp.arange(n, dtype=rows.dtype) for n in (self.outer, self.inner))
        middle = outer[:, None] * self.size + (self.start + rows)[None]
        return (middle[:, :, None] * self.inner + inner[None, None]).reshape(-1)

    def opened(self, x: jax.Array) -> jax.Array:
        """`x` with the three axes apart. The rows then run along `axis + 1`."""
        return x.reshape(self.with_axis(x.shape, self.outer, -1, self.inner))

    def closed(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[: self.axis], -1, *x.shape[self.axis + 3 :])

    def rows(self, x: jax.Array, rows: jax.Array) -> jax.Array:
        """The block of any rows, by a gather."""
        return jnp.take(x, self.positions(rows), self.axis)

    def row(self, x: jax.Array, index: jax.Array) -> jax.Array:
        """The block of one row."""
        if self.outer == 1:
            first = (self.start + index) * self.inner
            return lax.dynamic_slice_in_dim(
                x, first, self.inner, self.axis, allow_negative_indices=False
            )
        return self.closed(
            lax.dynamic_slice_in_dim(self.opened(x), self.start + index, 1, self.axis + 1)
        )
