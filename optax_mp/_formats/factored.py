"""A matrix's second moment as one row and one column, and its first moment in 8 bits.

The factoring is Adafactor's (Shazeer and Stern, 2018), but for one thing: the columns' statistics
are those of the gradient with each row divided by its root mean square. So a few large rows, such
as the frequent tokens of an embedding, don't decide the columns for all others.

The first moment is stored as its ratio to the root of the second. That is near 1 whatever the
gradient's size, so it needs no scale, and the step is elementwise.

As saved, `rows` and `columns` have the leaf's rank, with length 1 along the axes that they are a
mean over. The columns are negative between `carry_over` and the next step. The second moment `v`
is `rows * columns / mean(columns)`. The first moment is `r * sqrt(v)`, where `r` has the sign of
the stored int8 `q`, and `|r| + 2⁻⁹` has the float32 bits of `2⁻⁹` plus `|q| * 2²⁰`.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_mp._core.dtypes import upcast
from optax_mp._core.platforms import by_platform, following, kept_apart, opaque, reduce_together
from optax_mp._core.sharding import (
    is_on_a_mesh,
    mean_like,
    mesh_size,
    placed_like,
    varying_like,
    zeros_beside,
)
from optax_mp._core.updates import select
from optax_mp._formats.moment_format import AdamRule, Floats, Key, MomentFormat, Moments
from optax_mp._numerics.noise import dither_like
from optax_mp._numerics.norms import safe_sqrt
from optax_mp._numerics.rounding import from_bits, to_bits

# The greatest step of an element, in units of the learning rate. Where a gradient doesn't factor,
# as with one large element in a small row and a small column, it could be hundreds.
STEP_BOUND = 3.0
_LARGEST_ROOT = 1e19  # a larger gradient counts as this, whose square is a finite float32
_LEAST_ROOT = 2.0**-63  # that of float32's least normal number
_LEAST_ROW = 64  # the norms of shorter rows are a good part of the gradient's own size
_MOST_LAYERS = 128  # a longer axis is taken for a matrix's rows

_ROWS_AT_ONCE = range(512, 15, -1)  # the first that divides a matrix's rows
_CPU_TILE = 16  # LLVM unrolls a reduction of this length

# A byte holds the sign, four bits of the exponent and three of the mantissa of `|ratio| + _OFFSET`,
# as in the µ-law. That is as fine as float8_e4m3, and needs no hardware for it.
_OFFSET = np.float32(2**-9)
_DROPPED = 20  # of float32's 23 bits of mantissa
_LARGEST_RATIO = 119.0


class Factors(NamedTuple):
    """The second moment's row and column factors.

    Each has the leaf's rank, with length 1 along the axes that it is a mean over.

    The columns of a moment that was carried over are negative until the next step, which gives them
    the bias of their age: only the step knows the decay rate.
    """

    rows: jax.Array
    columns: jax.Array


def _encode(ratio: jax.Array, limit: Any, key: Any) -> jax.Array:
    """Rounds stochastically, or a slow momentum would freeze."""
    ratio = lax.stop_gradient(ratio)
    size = jnp.minimum(jnp.abs(ratio), lax.stop_gradient(limit))
    dither = (dither_like(ratio, key) >> (32 - _DROPPED)).astype(jnp.int32)
    level = (to_bits(size + _OFFSET) + dither >> _DROPPED) - (_OFFSET.view(np.int32) >> _DROPPED)
    return jnp.where(ratio < 0, -level, level).astype(jnp.int8)


def _decode(quantized: jax.Array) -> jax.Array:
    # Shifted first, or a GPU would take the absolute value of a byte, in five instructions.
    signed = quantized.astype(jnp.int32) << _DROPPED
    size = from_bits(jnp.abs(signed) + _OFFSET.view(np.int32)) - _OFFSET
    return from_bits(to_bits(size) | (signed & -(2**31)))


def _reciprocal(x: jax.Array, least: float = _LEAST_ROOT**2) -> jax.Array:
    """`1 / x`, but zero for a row or a column that has had no gradient. A NaN stays."""
    is_zero = x < least
    return jnp.where(is_zero, 0, 1 / jnp.where(is_zero, 1, x))


def _bounded_mean(squares: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.minimum(mean_like(squares, like), _LARGEST_ROOT**2)


def _tile_means(squares: jax.Array, axis: int) -> jax.Array:
    """`squares`, made shorter along `axis` by means of equally many elements, where that pays.

    A CPU writes a plain reduction's input to memory, but not that of a joint one over two halves.
    """
    if squares.shape[axis] % (2 * _CPU_TILE) or is_on_a_mesh(squares):
        return squares
    tiles = squares.reshape(*squares.shape[:axis], 2, _CPU_TILE, -1, *squares.shape[axis + 1 :])
    sums = reduce_together(list(jnp.unstack(tiles, axis=axis)), np.float32(0), lax.add, axis)
    return (sums[0] + sums[1]) / (2 * _CPU_TILE)


def _row_means(grad: jax.Array, like: Factors) -> jax.Array:
    """The mean squares. Each is shrunk by a power of two first, so that their sum stays finite."""
    if like.rows.shape == grad.shape:
        return _bounded_mean(jnp.square(grad), like.rows)
    room = np.float32(2 ** math.ceil(math.log2(grad.size // like.rows.size)))
    last = max(axis for axis, length in enumerate(like.rows.shape) if length != grad.shape[axis])
    means = by_platform(
        grad * (grad * opaque(1 / room)),
        cpu=lambda x: mean_like(_tile_means(x, last), like.rows),
        accelerator=lambda x: mean_like(x, like.rows),
    )
    return jnp.minimum(means * room, _LARGEST_ROOT**2)


def _block_means(squares: jax.Array, axis: int) -> jax.Array:
    """The means of blocks of rows, where the rows allow it.

    A GPU's compiler sums up to 2048 rows in one stage, and for that writes the squares to memory.
    """
    leading, (rows, *columns) = squares.shape[:axis], squares.shape[axis:]
    devices = mesh_size(squares)  # no block may lie on two of them
    if at_once := next((n for n in _ROWS_AT_ONCE if rows % (n * devices) == 0), None):
        blocks = squares.reshape(*leading, -1, at_once, *columns)
        return lax.optimization_barrier(blocks.mean(axis + 1))
    return squares


def _column_means(squares: jax.Array, like: Factors) -> jax.Array:
    axis = int(np.argmax(np.subtract(like.rows.shape, like.columns.shape)))
    return by_platform(
        squares,
        cpu=lambda x: _bounded_mean(_tile_means(x, axis), like.columns),
        accelerator=lambda x: _bounded_mean(_block_means(x, axis), like.columns),
    )


def _roots(factors: Factors) -> tuple[jax.Array, jax.Array]:
    """Two vectors, whose outer product is the root of the second moment."""
    columns = jnp.abs(factors.columns)
    level = mean_like(columns, factors.rows)
    return safe_sqrt(factors.rows), safe_sqrt(columns * _reciprocal(level))


@dataclasses.dataclass(frozen=True)
class Factored(MomentFormat):
    """The format of factored moments. A leaf that is no large matrix keeps float32 moments."""

    name: str
    least_size: int = 8192
    least_side: int = 16
    stacked: tuple[int, ...] = ()
    dtypes = np.dtype(np.int8), np.dtype(np.float32)
    needs_noise = True

    @property
    def for_small_leaves(self) -> MomentFormat:
        return Floats(self.name, (np.dtype(np.float32), np.dtype(np.float32)))

    def for_layers(self, axes: tuple[int, ...]) -> "Factored":
        return dataclasses.replace(self, stacked=axes)

    def _layers_first(self, shape: tuple[int, ...]) -> list[int]:
        return [*self.stacked, *(axis for axis in range(len(shape)) if axis not in self.stacked)]

    def _matrix_axis(self, shape: tuple[int, ...]) -> int | None:
        """The last axis that begins a large matrix, of a shape that has the layers first.

        So the heads of an attention kernel `(in, heads, size)` are columns, and so is the window of
        a kernel `(out, in, 3, 3)`.
        """
        least_rows = self.least_side * (4 if len(shape) == 2 else 1)
        axes = [
            axis
            for axis in range(len(self.stacked), len(shape) - 1)
            if shape[axis] >= least_rows and math.prod(shape[axis + 1 :]) >= self.least_side
        ]
        large = [axis for axis in axes if math.prod(shape[axis:]) >= self.least_size]
        return large[-1] if large else next(iter(axes), None)

    def _factor_shapes(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        order = self._layers_first(shape)
        shapes = self._with_layers_first(tuple(shape[axis] for axis in order))
        return tuple(tuple(x[order.index(axis)] for axis in range(len(x))) for x in shapes)

    def _with_layers_first(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        """The axes before the rows are layers or experts, and those after them are columns.

        Layers must not share their columns. So where the rows could be layers, each gets factors of
        its own or, if it is no matrix, its whole second moment.
        """
        axis = self._matrix_axis(shape)
        assert axis is not None
        if len(shape) == 2:
            may_be_layers = shape[0] <= _MOST_LAYERS and shape[1] > 4 * shape[0]
        else:
            is_convolution = len(shape) == 4 and max(shape[2:]) < self.least_side // 2
            may_be_layers = shape[axis] <= _MOST_LAYERS and axis < len(shape) - 2
            may_be_layers &= not is_convolution
        if may_be_layers:
            later = [
                later
                for later in range(axis + 1, len(shape) - 1)
                if min(shape[later], math.prod(shape[later + 1 :])) >= self.least_side // 2
            ]
            if not later:
                return shape, (1,) * len(shape)
            axis = later[-1]
        leading, rows, columns = shape[:axis], shape[axis], shape[axis + 1 :]
        return (*leading, rows, *[1] * len(columns)), (*leading, 1, *columns)

    def suits(self, shape: tuple[int, ...]) -> bool:
        moved = tuple(shape[axis] for axis in self._layers_first(shape))
        return math.prod(shape) >= self.least_size and self._matrix_axis(moved) is not None

    def holds(self, stored: Any) -> bool:
        return isinstance(stored[-1], Factors)

    def reads_rows(self, statistics: Any) -> bool:
        if not isinstance(statistics, Factors) or statistics.rows.shape[-1] != 1:
            return False
        return statistics.columns.shape[-1] >= _LEAST_ROW

    def check_fits(self, path: str, stored: Moments) -> None:
        if jax.sharding.get_abstract_mesh().manual_axes:
            return  # the shapes are those of a shard
        shape, saved = stored.first.shape, tuple(x.shape for x in stored.statistics)
        if not self.suits(shape) or saved != self._factor_shapes(shape):
            raise ValueError(
                f"The saved factors of {path!r} take an axis for rows that may count layers, or "
                "were made with another stacked=. Convert the state once: "
                "state = optax_mp.carry_over(state, params, tx.init(params), params)."
            )

    def zeros_pair(self, like: jax.Array) -> Moments:
        shapes = self._factor_shapes(like.shape)
        factors = Factors(*(zeros_beside(like, shape, jnp.float32) for shape in shapes))
        return Moments(jnp.zeros_like(like, jnp.int8), None, varying_like(factors, like))

    def encode_pair(self, first: jax.Array, second: jax.Array, key: Key, like: Moments) -> Moments:
        first, second = first.astype(jnp.float32), second.astype(jnp.float32)
        rows = _row_means(safe_sqrt(second), like.statistics)
        factors = Factors(rows, -mean_like(second * _reciprocal(rows), like.statistics.columns))
        of_row, of_column = map(_reciprocal, _roots(factors))
        return Moments(_encode(first * of_row * of_column, _LARGEST_RATIO, key), None, factors)

    def decode_pair(self, stored: Moments) -> tuple[jax.Array, jax.Array]:
        root = jnp.multiply(*_roots(stored.statistics))
        return _decode(stored.first) * root, root * root

    def step_pair(
        self,
        stored: Moments,
        grad: jax.Array,
        rule: AdamRule,
        bias_corrections: jax.Array,
        key: Key,
        run: jax.Array | None,
        row_norms: jax.Array | None,
    ) -> tuple[Moments, jax.Array]:
        grad = placed_like(upcast(grad).astype(jnp.float32), stored.first)
        old, (first_gain, second_gain) = stored.statistics, bias_corrections[:2].astype(jnp.float32)
        if row_norms is None:
            means = _row_means(grad, old)
        else:
            means = _bounded_mean(jnp.square(row_norms * grad.shape[-1] ** -0.5), old.rows)
        rows = rule.mean_square(old.rows, means)
        per_row = kept_apart(_reciprocal(safe_sqrt(rows * second_gain)), bias_corrections)
        squares = _column_means(jnp.square(grad * per_row), old)
        # `1 / second_gain` is the weight of all steps so far, this one among them.
        newest = rule.mean_square(jnp.zeros_like(squares), squares)
        earlier = 1 / second_gain - rule.mean_square(jnp.float32(0), jnp.float32(1))
        aged = newest - jnp.maximum(earlier, 0) * old.columns
        columns = jnp.where(old.columns < 0, aged, rule.mean_square(old.columns, squares))
        factors = select(run, Factors(rows, columns), old)

        # The elements are stepped in units of their root, and all else is worked out on vectors.
        per_root = [_reciprocal(x, _LEAST_ROOT) for x in _roots(factors)]
        carried = [before * x for before, x in zip(_roots(old), per_root)]
        carried[0] = rule.mean(carried[0], jnp.float32(0))
        limit = jnp.minimum(STEP_BOUND * jnp.sqrt(second_gain) / first_gain, _LARGEST_RATIO)
        per_root, carried, limit = kept_apart((per_root, carried, limit), bias_corrections)

        per_element = per_root[0] * per_root[1]
        relative = (
            lax.clamp(np.float32(-_LARGEST_ROOT), grad, np.float32(_LARGEST_ROOT)) * per_element
        )
        ratio = _decode(stored.first) * carried[0] * carried[1] + rule.newest(relative)
        quantized = select(run, _encode(ratio, limit, key), stored.first)
        direction = rule.relative_direction(ratio, relative, per_element, bias_corrections)
        direction = jnp.clip(direction, -STEP_BOUND, STEP_BOUND)
        if row_norms is None:  # whoever has measured them has seen an inf, which the bound hides
            direction += 0 * grad
        return Moments(quantized, None, factors), following(direction, quantized)
