"""An attention in one order of axes, whatever the model's: batch, groups, queries, keys."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from optax_mp._attention import layouts
from optax_mp._attention.layouts import Factor, Layout
from optax_mp._attention.recognition import ElementwiseOp, Scores, ValueMatmul, free_axes
from optax_mp._core.sharding import placed_like
from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Node, Value, in_order
from optax_mp._slicing import rules
from optax_mp._slicing.cuts import Cut

_ONE_HEAD = Factor(-1, 1)  # for an attention with no axis of heads


def varies(value: Value, cut: Cut | None) -> bool:
    """Whether the value may differ between the rows of the cut.

    It is False only where that is proved.
    """
    doubts: list[tuple[Value, Cut]] = []

    def earlier(piece: tuple[Value, Cut]) -> list[tuple[Value, Cut]]:
        node, cut = piece[0].node, piece[1]
        is_plain = node and not node.calls and node.name not in ("dot_general", "random_bits")
        cuts = rules.operand_cuts(node, cut) if node and is_plain and not doubts else None
        if not node or cuts is None or node.params.get("dimension") == cut.axis:  # as an iota
            doubts.append(piece)
            return []
        return [(x, own) for x, own in zip(node.operands, cuts) if own]

    list(in_order([(value, cut)] if cut else [], earlier))
    return bool(doubts)


class Placed(NamedTuple):
    value: Value
    layout: Layout

    def varies_along(self, factor: Factor) -> bool:
        return varies(self.value, layouts.cut_of(self.layout, factor))

    @property
    def features(self) -> list[Factor]:
        return sorted((x for x in layouts.flat(self.layout) if x.stride < 0), reverse=True)


def _features(sizes: Sequence[int]) -> list[tuple[Factor, ...]]:
    return [(Factor(-2 - index, n),) if n != 1 else () for index, n in enumerate(sizes)]


def _operand(matmul: Node, side: int, batch: Sequence, free: Sequence, summed: Sequence) -> Placed:
    """From the factors of its three kinds of axes."""
    summed_axes, batch_axes = (x[side] for x in jaxprs.dimension_numbers(matmul.equation))
    axes = dict(
        zip([*batch_axes, *free_axes(matmul, side), *summed_axes], [*batch, *free, *summed])
    )
    return Placed(matmul.operands[side], tuple(axes[axis] for axis in sorted(axes)))


def _query_and_key(scores: Scores) -> list[Placed]:
    matmul, axes = scores.matmul, list(layouts.of_shape(scores.matmul.results[0].shape))
    summed, batch = jaxprs.dimension_numbers(matmul.equation)
    features = _features([matmul.operands[0].shape[axis] for axis in summed[0]])
    first, second = len(batch[0]), len(batch[0]) + len(free_axes(matmul, 0))
    free = axes[first:second], axes[second:]
    mask_inputs = 1 - scores.side, scores.side
    return [_operand(matmul, side, axes[:first], free[side], features) for side in mask_inputs]


def _value_and_result(value_matmul: ValueMatmul) -> list[Placed]:
    matmul, side, layout = value_matmul.matmul, value_matmul.side, value_matmul.chain.layout
    of_weights = (x[1 - side] for x in jaxprs.dimension_numbers(matmul.equation))
    summed, batch = ([layout[axis] for axis in axes] for axes in of_weights)
    rows = [layout[axis] for axis in free_axes(matmul, 1 - side)]
    features = _features([matmul.operands[side].shape[axis] for axis in free_axes(matmul, side)])
    result = (*batch, *rows, *features) if side else (*batch, *features, *rows)
    return [_operand(matmul, side, batch, features, summed), Placed(matmul.results[0], result)]


def _repeats(heads: Factor, operands: Sequence[Placed]) -> Factor:
    """The fastest part of a factor, along which the operands only repeat, as keys do for grouped
    queries.
    """
    options = (Factor(heads.stride, n) for n in range(heads.size, 1, -1) if heads.size % n == 0)
    repeated = (x for x in options if not any(y.varies_along(x) for y in operands))
    return next(repeated, Factor(heads.stride, 1))


class Frame(NamedTuple):
    """The axes of an attention, by their roles.

    The last of the `batch` factors counts the keys' heads, and the queries along `groups` share
    their keys.

    Attributes:
        operands: The query, the key and, if it is a whole attention, the value and the result.
    """

    batch: list[Factor]
    groups: list[Factor]
    queries: Factor
    keys: Factor
    operands: list[Placed]
    ops: list[ElementwiseOp]

    @property
    def factors(self) -> list[Factor]:
        return [*self.batch, *self.groups, self.queries, self.keys]

    def arranged(self, x: Any, layout: Layout, order: Sequence[Factor]) -> jax.Array:
        return layouts.arranged(x, layouts.parts(layout, self.factors), order)

    def _order(self, index: int) -> list[Factor]:
        rows = [self.keys] if index in (1, 2) else [*self.groups, self.queries]
        return [*self.batch, *rows]

    def taken(self, arrays: Sequence[Any]) -> list[jax.Array]:
        """The operands as (*batch, *groups, queries, features) or (*batch, keys, features)."""
        found = []
        for index, (x, own) in enumerate(zip(arrays, self.operands)):
            x = self.arranged(x, own.layout, [*(order := self._order(index)), *own.features])
            found.append(x.reshape(*x.shape[: len(order)], math.prod(x.shape[len(order) :])))
        return found

    def restored(self, x: jax.Array, index: int) -> jax.Array:
        """The inverse of `taken`, for one of the `operands`."""
        value, layout = own = self.operands[index]
        parts = layouts.parts(layout, self.factors)
        x = layouts.arranged(x, [*self._order(index), *own.features], parts)
        x = jax.numpy.broadcast_to(x, layouts.sizes(parts)).reshape(value.shape)
        return placed_like(x.astype(value.dtype), jaxprs.zeros_like(value))


def frame_of(scores: Scores, value_matmul: ValueMatmul | None = None) -> Frame | None:
    """The attention's frame, or None unless keys and values have the same batch and one axis of
    tokens.
    """
    if not isinstance(scores.matmul.results[0].size, int):
        return None
    operands = _query_and_key(scores) + (_value_and_result(value_matmul) if value_matmul else [])
    chains = [scores.chain, *([value_matmul.chain] if value_matmul else [])]
    ops = [op for chain in chains for op in chain.ops]
    seen = [x.layout for x in operands] + [x.layout for x in chains] + [x.layout for x in ops]
    fine = layouts.finest(x for layout in seen for x in layouts.flat(layout) if x.stride > 0)
    if fine is None or scores.keys not in fine:
        return None
    of_query, of_key, *of_value = (
        [x for x in layouts.parts(own.layout, fine) if x.stride > 0] for own in operands[:3]
    )
    batch = [x for x in of_query if x in of_key]
    rows = [x for x in of_query if x not in batch]
    if not rows or any({*x} != {*batch, scores.keys} for x in (of_key, *of_value)):
        return None
    rows.remove(queries := max(reversed(rows), key=lambda x: x.size))
    if batch and (repeats := _repeats(batch[-1], operands[1:3])).size > 1:
        heads = Factor(repeats.stride * repeats.size, batch.pop().size // repeats.size)
        batch, rows = [*batch, heads if heads.size > 1 else _ONE_HEAD], [repeats, *rows]
    return Frame(batch or [_ONE_HEAD], rows, queries, scores.keys, operands, ops)
