"""From a matmul to its softmax, and on to the matmul with the values.

It follows the data, so a spelling doesn't matter: only which axes are summed, and that all steps
in between are elementwise. Nothing else may read a value on the way.
"""

from typing import NamedTuple

import numpy as np

from optax_mp._attention import layouts
from optax_mp._attention.layouts import Factor, Layout
from optax_mp._core.dtypes import is_floating
from optax_mp._programs import constants, jaxprs
from optax_mp._programs.graph import Call, Node, Value, upstream
from optax_mp._slicing import rules

_HINTS = "sharding_constraint", "copy"  # a block can do without them


class ElementwiseOp(NamedTuple):
    """An elementwise node on the way, whose operand at `position` has the scores or the weights."""

    node: Node
    position: int
    layout: Layout


class Chain(NamedTuple):
    ops: list[ElementwiseOp]
    end: Value
    layout: Layout


class Scores(NamedTuple):
    """A matmul's result, on its way to a max over the keys."""

    matmul: Node
    chain: Chain
    keys: Factor
    side: int  # which operand the keys are
    axis_in_operand: int


class ValueMatmul(NamedTuple):
    """The softmax's weights, on their way into the matmul with the values."""

    matmul: Node
    chain: Chain
    side: int  # which operand the values are
    dtype: np.dtype  # of the softmax


def _only_reader(value: Value, call: Call) -> Node | None:
    readers = call.readers[value]
    is_alone = len(readers) == 1 and value not in call.outputs
    return readers[0] if is_alone and readers[0].operands.count(value) == 1 else None


def _is_elementwise(node: Node, value: Value) -> bool:
    is_listed = node.name in rules.ELEMENTWISE or node.name == "pvary"
    if not (is_listed and rules.is_understood(node) and len(node.results) == 1):
        return False
    (result,) = node.results
    is_resharded = node.name in ("reshard", "mesh_cast")
    return result.shape == value.shape and is_floating(result.dtype) and not is_resharded


def _chain(value: Value, layout: Layout, call: Call) -> Chain:
    ops = []
    while node := _only_reader(value, call):
        if (moved := layouts.moved(layout, node)) is not None:
            layout = moved
        elif not _is_elementwise(node, value):
            break
        elif node.name not in _HINTS:
            ops.append(ElementwiseOp(node, node.operands.index(value), layout))
        value = node.results[0]
    return Chain(ops, value, layout)


def free_axes(matmul: Node, side: int) -> list[int]:
    summed, batch = jaxprs.dimension_numbers(matmul.equation)
    rank = len(matmul.operands[side].shape)
    return [axis for axis in range(rank) if axis not in (*summed[side], *batch[side])]


class _Read(NamedTuple):
    """A value with its layout, at the node that reads it."""

    node: Node
    value: Value
    layout: Layout

    @property
    def reduced(self) -> list[Factor]:
        return layouts.flat(self.layout[axis] for axis in self.node.params["axes"])


def _is_a_copy(node: Node, of_a_max: bool) -> bool:
    """Whether the node passes its value on.

    A `stop_gradient` counts, as a softmax's shift needs no derivative.
    """
    if of_a_max and node.name == "max":  # for `initial=-inf`
        floors = (constants.known(x) for x in node.operands if not x.shape)
        return any(x is not None and x == -np.inf for x in floors)
    is_cast = node.name == "convert_element_type" and is_floating(node.results[0].dtype)
    return is_cast or node.name == "pvary" or (of_a_max and node.name == "stop_gradient")


def _reads(value: Value, layout: Layout, call: Call, of_a_max: bool = False) -> list[_Read]:
    """For each reader of a value, the first node that does more than to move its elements."""
    found = []
    for node in call.readers[value]:
        read = _Read(node, value, layout)
        while True:
            moved = layouts.moved(read.layout, read.node)
            is_passed = moved is not None or _is_a_copy(read.node, of_a_max)
            if not (is_passed and (later := _only_reader(read.node.results[0], call))):
                break
            read = _Read(later, read.node.results[0], read.layout if moved is None else moved)
        found.append(read)
    return found


def _keys(chain: Chain, call: Call) -> list[Factor]:
    """The factors that a max is taken over."""
    for read in _reads(chain.end, chain.layout, call, of_a_max=True):
        if jaxprs.is_of_jax(read.node.equation, "softmax"):
            return _keys(Chain([], read.value, read.layout), read.node.calls[0])
        if read.node.name == "reduce_max":
            return read.reduced
    return []


def scores_of(matmul: Node, call: Call) -> Scores | None:
    if matmul.name != "dot_general" or not is_floating(matmul.results[0].dtype):
        return None
    start = layouts.of_shape(matmul.results[0].shape)
    chain = _chain(matmul.results[0], start, call)
    free = [(side, axis) for side in (0, 1) for axis in free_axes(matmul, side)]
    places = dict(zip(start[len(start) - len(free) :], free))
    keys = tuple(_keys(chain, call))
    return Scores(matmul, chain, keys[0], *places[keys]) if keys and keys in places else None


def _against_its_rows(
    start: Chain, keys: Factor, call: Call, reduction: str, operation: str
) -> Chain | None:
    """`operation(x, reduction(x over the keys))`, if nothing else reads `x`."""
    is_max, x, layout = reduction == "reduce_max", start.end, start.layout
    readers = _reads(x, layout, call)
    reduced = [y for y in _reads(x, layout, call, is_max) if y.node.name == reduction]
    main = [y for y in readers if y.node.name == operation and y.node.operands[0] is y.value]
    if (len(readers), len(reduced), len(main)) != (2, 1, 1) or reduced[0].reduced != [keys]:
        return None
    (node, _, before), (last, _, layout) = reduced[0], main[0]
    rows = tuple(own for axis, own in enumerate(before) if axis not in node.params["axes"])
    ends = [(y.node, y.layout) for y in _reads(node.results[0], rows, call, is_max)]
    is_in_line = ends == [(last, tuple(() if own == (keys,) else own for own in layout))]
    is_returned = x in call.outputs or node.results[0] in call.outputs
    return Chain([], last.results[0], layout) if is_in_line and not is_returned else None


def softmax_of(scores: Scores, call: Call) -> Chain | None:
    """The result of `e / sum(e)` for `e = exp(x - max(x))`, if nothing else reads the scores."""
    logits = scores.chain
    if (own := _only_reader(logits.end, call)) and jaxprs.is_of_jax(own.equation, "softmax"):
        inside = softmax_of(scores, own.calls[0])
        is_its_result = inside and own.calls[0].outputs == [inside.end]
        return inside._replace(end=own.results[0]) if inside and is_its_result else None
    shifted = _against_its_rows(logits, scores.keys, call, "reduce_max", "sub")
    power = shifted and _only_reader(shifted.end, call)
    if not (shifted and power and power.name == "exp"):
        return None
    powers = shifted._replace(end=power.results[0])
    return _against_its_rows(powers, scores.keys, call, "reduce_sum", "div")


def value_matmul_of(scores: Scores, weights: Chain, call: Call) -> ValueMatmul | None:
    chain = _chain(weights.end, weights.layout, call)
    matmul = _only_reader(chain.end, call)
    if matmul is None or matmul.name != "dot_general":
        return None
    side = matmul.operands.index(chain.end)
    summed = jaxprs.dimension_numbers(matmul.equation)[0][side]
    sums_the_keys = layouts.flat(chain.layout[axis] for axis in summed) == [scores.keys]
    return ValueMatmul(matmul, chain, 1 - side, weights.end.dtype) if sums_the_keys else None


def reaches_a_matmul(weights: Value, call: Call) -> bool:
    """Whether the value goes into a matmul, as an attention's weights do and a loss's softmax
    doesn't.
    """

    def later(x: Value) -> list[Value]:
        return [y for node in call.readers[x] for y in node.results if y.size == weights.size]

    return any(y.name == "dot_general" for x in upstream([weights], later) for y in call.readers[x])
