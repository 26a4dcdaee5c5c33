"""Running the exits of a stretch in a loop over blocks of rows."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_mp._blockwise.planning import Planner
from optax_mp._core.dtypes import SIXTEEN_BITS
from optax_mp._core.sharding import mesh_size
from optax_mp._slicing import rules
from optax_mp._slicing.cuts import Cut
from optax_mp._slicing.piece import Piece, Slice, Step


def _block_count(length: int, least: int, devices: int) -> int:
    """At least so many. One that divides the rows spares a second program for the rest of them."""
    for multiple in (devices, 1):
        for count in range(least, 2 * least + 1):
            if length % (count * multiple) == 0:
                return count
    return length // (length // least)


class Blocks:
    """Block `i` has every `count`-th row from `i` on, so that on a mesh all devices work on each.

    The rows that are left over make one last block.
    """

    def __init__(self, length: int, count: int) -> None:
        self.length, self.count, self.each = length, count, length // count
        self.even = self.each * count

    def _rows(self, x: jax.Array, cut: Cut, first: int, end: int) -> jax.Array:
        return lax.slice_in_dim(
            cut.opened(x), cut.start + first, cut.start + end, axis=cut.axis + 1
        )

    def split(self, x: jax.Array, cut: Cut) -> jax.Array:
        """The blocks, along a new first axis."""
        rows, axis = self._rows(x, cut, 0, self.even), cut.axis + 1
        blocks = rows.reshape(*rows.shape[:axis], self.each, self.count, *rows.shape[axis + 1 :])
        return jnp.moveaxis(blocks, axis + 1, 0).reshape(
            self.count, *cut.block_shape(x.shape, self.each)
        )

    def rest(self, x: jax.Array, cut: Cut) -> jax.Array:
        return cut.closed(self._rows(x, cut, self.even, self.length))

    def join(self, blocks: jax.Array, rest: jax.Array | None, cut: Cut) -> jax.Array:
        apart = jnp.moveaxis(cut.on(cut.axis + 1).opened(blocks), 0, cut.axis + 2)
        rows = apart.reshape(*apart.shape[: cut.axis + 1], self.even, *apart.shape[cut.axis + 3 :])
        return cut.closed(
            rows if rest is None else jnp.concatenate([rows, cut.opened(rest)], cut.axis + 1)
        )


def _widened(x: Any) -> Any:
    """What all blocks read enters the loop in float32, as its gradient is a sum over them."""
    return x.astype(jnp.float32) if getattr(x, "dtype", None) in SIXTEEN_BITS else x


class Loop:
    """A task of `dag.Run`, which takes over the results of the `exits`."""

    after = None

    def __init__(self, planner: Planner, exits: list[Step], max_bytes: float) -> None:
        self._exits, self._piece = exits, Piece(exits, planner.computes)
        self._length = exits[0].cut.size
        widest = max(x.bytes for x in planner.stretch.wide)
        self._least_blocks = min(math.ceil(widest / max_bytes), self._length)
        self.operands = list(dict.fromkeys(x.var for x in self._piece.reads))
        self.results = [x for step in exits for x in step.node.results]

    def run(self, operands: Sequence[Any]) -> list[Any]:
        given = dict(zip(self.operands, operands))
        devices = mesh_size([x for x in operands if isinstance(x, jax.Array)])
        blocks = Blocks(self._length, _block_count(self._length, self._least_blocks, devices))
        by_block = [(x, x.cut) for x in self._piece.reads if x.cut]
        shared = {x: _widened(given[x.var]) for x in self._piece.reads if not x.cut}

        def block(rows: jax.Array, slices: list[Any]) -> list[list[Any]]:
            read: dict[Slice, Any] = {x: value for (x, _), value in zip(by_block, slices)}
            for x, value in shared.items():
                read[x] = value if value is given[x.var] else value.astype(x.var.aval.dtype)
            results = self._piece.run(read, rows)
            return [results[step] for step in self._exits]

        numbers = jnp.arange(self._length, dtype=jnp.int32)
        arrays = [
            (numbers, Cut.along(0, numbers.shape)),
            *((jnp.asarray(given[x.var]), cut) for x, cut in by_block),
        ]
        rows, *slices = (blocks.split(*x) for x in arrays)
        # In a loop, XLA can't merge the two passes anyway.
        in_the_loop = jax.checkpoint(block, prevent_cse=False)
        main = lax.map(lambda x: in_the_loop(*x), (rows, slices))
        rest: list[Any] = [[None] * len(x) for x in main]
        if blocks.even < self._length:
            rows, *slices = (blocks.rest(*x) for x in arrays)
            rest = jax.checkpoint(block)(rows, slices)

        results = []
        for step, stacks, lasts in zip(self._exits, main, rest):
            if step.is_partial:
                parts = [
                    x if y is None else jnp.concatenate([x, y[None]]) for x, y in zip(stacks, lasts)
                ]
                results += rules.finish(
                    step.node, parts, [given[x] for x in step.node.operands if not x.shape]
                )
            else:
                results += [blocks.join(x, y, step.cut) for x, y in zip(stacks, lasts)]
        return results
