"""Dealing rows out into blocks, and running a function on one block after another."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_mp._core.dtypes import SIXTEEN_BITS
from optax_mp._programs.precision import wanted_multiple
from optax_mp._slicing.cuts import Cut


def block_count(length: int, least: float, multiple: int = 1, unseen: int = 1) -> int:
    """A number of blocks that is about `least` or more.

    One that divides the rows spares a second program for the rest.

    A block's rows must be a `multiple`, and had better be one of the `unseen` devices too, and of
    what float8's kernels want.
    """
    shared = multiple * unseen
    most = length // (shared if length % shared == 0 else multiple)
    fewest = max(1, min(math.ceil(least), most))
    for each in (math.lcm(shared, unseen * wanted_multiple.value), shared, multiple):
        for count in range(fewest, (2 * fewest if multiple == 1 else most) + 1):
            if length % (count * each) == 0:
                return count
    return length // (length // fewest)


def saves_nothing(*_: Any, **__: Any) -> bool:
    """The policy of our own checkpoints. `save_matmuls` tells them from a user's by it."""
    return False


def recomputed_whole(fn: Callable, prevent_cse: bool = True) -> Callable:
    return jax.checkpoint(fn, policy=saves_nothing, prevent_cse=prevent_cse)


def _widened(x: Any) -> Any:
    return x.astype(jnp.float32) if getattr(x, "dtype", None) in SIXTEEN_BITS else x


class Blocks(NamedTuple):
    """Block `i` has every `count`-th row from `i` on, so that on a mesh all devices work on each.

    The rows that are left over make one last block.
    """

    length: int
    count: int  # type: ignore[assignment]

    @property
    def _even(self) -> int:
        return self.length - self.length % self.count

    def _rows(self, x: jax.Array, cut: Cut, first: int, end: int) -> jax.Array:
        opened = cut.opened(jnp.asarray(x))
        return lax.slice_in_dim(opened, cut.start + first, cut.start + end, axis=cut.axis + 1)

    def _split(self, x: jax.Array, cut: Cut) -> jax.Array:
        """The blocks, along a new first axis."""
        rows, axis, each = self._rows(x, cut, 0, self._even), cut.axis + 1, self._even // self.count
        blocks = rows.reshape(*rows.shape[:axis], each, self.count, *rows.shape[axis + 1 :])
        return jnp.moveaxis(blocks, axis + 1, 0).reshape(
            self.count, *cut.block_shape(x.shape, each)
        )

    def map(self, fn: Callable, arrays: Sequence[tuple[Any, Cut]], shared: Sequence[Any]) -> Any:
        """`fn(rows, blocks, shared)` for each block, which its derivative computes again.

        Returns:
            The even blocks' results along a new first axis, and the last block's, or None.
        """
        # What all blocks read enters the loop in float32, as its gradient is a sum over them.
        wide = list(map(_widened, shared))

        def block(inputs: list[Any]) -> Any:
            narrow = [x if x is y else x.astype(y.dtype) for x, y in zip(wide, shared)]
            return fn(inputs[0], inputs[1:], narrow)

        numbers = jnp.arange(self.length, dtype=jnp.int32)
        arrays = [(numbers, Cut.along(0, numbers.shape)), *arrays]
        # In a loop, XLA can't merge the two passes anyway.
        in_the_loop = recomputed_whole(block, prevent_cse=self.count == 1)
        stacks = lax.map(in_the_loop, [self._split(*x) for x in arrays])
        if self._even == self.length:
            return stacks, None
        rest = [cut.closed(self._rows(x, cut, self._even, self.length)) for x, cut in arrays]
        return stacks, recomputed_whole(block)(rest)

    def joined(self, stack: jax.Array, last: jax.Array | None, cut: Cut) -> jax.Array:
        """The whole array, from what `map` gave for it."""
        apart = jnp.moveaxis(cut.on(cut.axis + 1).opened(stack), 0, cut.axis + 2)
        rows = apart.reshape(*apart.shape[: cut.axis + 1], self._even, *apart.shape[cut.axis + 3 :])
        if last is not None:
            rows = jnp.concatenate([rows, cut.opened(last)], cut.axis + 1)
        return cut.closed(rows)
