"""Bounds on a mask or a bias, for each diagonal of the scores.

A comparison of positions and a constant array are worked out exactly. Anything else may have any
value of its dtype, so what isn't proved isn't assumed.
"""

import collections
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from optax_mp._attention.mask_inputs import MaskValue
from optax_mp._core.dtypes import is_floating
from optax_mp._programs import constants
from optax_mp._programs.graph import Value, in_order
from optax_mp._slicing.cuts import Cut

# The one assumption: a score is so far from this that adding it hides a key. -10,000 doesn't.
HIDES = -1e8

_MOVES = constants.COPIES - {"convert_element_type"} | {"reshape", "squeeze", "transpose", "slice"}
_MOVES |= {"broadcast_in_dim", "dynamic_slice"}
# Each rises or falls with each of its operands, so its extremes lie at theirs.
_MONOTONE: dict[str | None, Callable] = {
    **{x: constants.ELEMENTWISE[x] for x in "add sub mul neg max min lt le gt ge".split()},  # noqa: SIM905
    **dict(div=np.divide, tanh=np.tanh, log=np.log, convert_element_type=np.asarray),
}
_LOGICAL: dict[str | None, Callable] = {"and": np.minimum, "or": np.maximum, "not": lambda x: 1 - x}
_COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"


class Bounds(NamedTuple):
    """The least and the greatest value: one number each, or one for each diagonal of the scores.

    Attributes:
        line: `(a, b, c)`, if the value is exactly `a * query + b * key + c`.
    """

    low: Any
    high: Any
    line: np.ndarray | None = None

    @property
    def is_exact(self) -> Any:
        return self.low == self.high


def number(x: float) -> Bounds:
    return Bounds(np.float64(x), np.float64(x), np.array([0, 0, x]) if abs(x) < 2**53 else None)


def anything(dtype: Any) -> Bounds:
    return Bounds(*np.array([0, 1] if dtype == np.bool_ else [-np.inf, np.inf], float))


def _equal(a: Bounds, b: Bounds) -> Bounds:
    surely = a.is_exact & b.is_exact & (a.low == b.low)
    return Bounds(np.float64(surely), np.float64((a.low <= b.high) & (b.low <= a.high)))


def _negated(x: Bounds) -> Bounds:
    return Bounds(1 - x.high, 1 - x.low)


def _at_the_corners(function: Callable, operands: Sequence[Bounds]) -> Bounds:
    corners = [function(*x) for x in itertools.product(*(x[:2] for x in operands))]
    stack = np.array(np.broadcast_arrays(*corners), float)
    lost = np.isnan(stack).any(0)
    return Bounds(np.where(lost, -np.inf, stack.min(0)), np.where(lost, np.inf, stack.max(0)))


def _sum(a: Bounds, b: Bounds) -> Bounds:
    high = np.where(np.minimum(a.high, b.high) <= HIDES, np.minimum(a.high, b.high), np.inf)
    is_unknown = np.maximum(a.high, b.high) == np.inf
    low = np.where(np.minimum(a.low, b.low) == -np.inf, -np.inf, a.low + b.low)
    return Bounds(low, np.where(is_unknown, high, a.high + b.high))


def _product(a: Bounds, b: Bounds) -> Bounds:
    is_zero = (a.is_exact & (a.low == 0) & ~b.is_exact) | (b.is_exact & (b.low == 0) & ~a.is_exact)
    return Bounds(*(np.where(is_zero, 0, x) for x in _at_the_corners(np.multiply, [a, b])[:2]))


def _of_primitive(value: Value, operands: Sequence[Bounds]) -> Bounds:
    name, (a, *others) = value.name, operands
    if name == "select_n" and len(others) == 2:
        low = np.minimum(*(np.where(x, y.low, np.inf) for x, y in zip((1 - a.low, a.high), others)))
        cases = (np.where(x, y.high, -np.inf) for x, y in zip((1 - a.low, a.high), others))
        return Bounds(low, np.maximum(*cases)) if value.sources[0].dtype == bool else anything(None)
    if name == "convert_element_type" and value.dtype == bool:
        return _negated(_equal(a, number(0)))
    if name in ("eq", "ne"):
        return _equal(a, *others) if name == "eq" else _negated(_equal(a, *others))
    if name in ("add", "sub") and is_floating(value.dtype):
        return _sum(a, others[0] if name == "add" else Bounds(-others[0].high, -others[0].low))
    if name == "mul":
        return _product(a, *others)
    if name == "abs":
        return Bounds(np.maximum(0, np.maximum(a.low, -a.high)), np.maximum(-a.low, a.high))
    if name == "div" and not np.all(others[0].is_exact):
        return anything(value.dtype)
    function = (_LOGICAL if value.dtype == bool and name in _LOGICAL else _MONOTONE).get(name)
    return _at_the_corners(function, operands) if function else anything(value.dtype)


def _stored(x: Bounds, dtype: Any) -> Bounds:
    """The bounds after rounding to `dtype`, as the program will.

    An integer that overflows may be anything.
    """
    if dtype == np.bool_:
        return Bounds(np.clip(x.low, 0, 1), np.clip(x.high, 0, 1))
    if is_floating(dtype):
        return Bounds(*(np.asarray(y).astype(dtype).astype(float) for y in x[:2]))
    fits = (x.low >= jnp.iinfo(dtype).min) & (x.high <= jnp.iinfo(dtype).max)
    return Bounds(
        np.where(fits, np.trunc(x.low), -np.inf), np.where(fits, np.trunc(x.high), np.inf)
    )


def _line(name: str | None, operands: Sequence[Bounds]) -> np.ndarray | None:
    a, *others = lines = [x.line for x in operands if x.line is not None] or [np.zeros(3)]
    if len(lines) != len(operands) or operands[0].line is None:
        return None
    if name in ("add", "sub", "neg", "convert_element_type"):
        return _MONOTONE[name](*lines)
    if name == "mul" and not (a[:2].any() and others[0][:2].any()):
        return a * others[0][2] if a[:2].any() else a[2] * others[0]
    return None


class Diagonals:
    """Finds and remembers the bounds for scores of one shape.

    `offsets` has `query - key` for each diagonal.
    """

    def __init__(self, queries: int, keys: int) -> None:
        self._lengths, self.offsets = (queries, keys), np.arange(1 - keys, queries)
        self.known: dict[MaskValue, Bounds] = {}

    def _of_line(self, line: np.ndarray, dtype: Any) -> Bounds:
        ends = line[:2] * (np.array(self._lengths) - 1)
        low, high = line[2] + np.minimum(ends, 0).sum(), line[2] + np.maximum(ends, 0).sum()
        if is_floating(dtype):  # which has only so many whole numbers
            fits = max(-low, high) <= 2 ** jnp.finfo(dtype).nmant and not (line % 1).any()
        else:
            fits = jnp.iinfo(dtype).min <= low and high <= jnp.iinfo(dtype).max
            fits = fits and not (line % 1).any()
        if not fits:
            return anything(dtype)
        if line[0] and line[0] == -line[1]:
            low = high = line[2] + line[0] * self.offsets
        return Bounds(low, high, line)

    def _rows(self, array: np.ndarray, cuts: Sequence[Cut | None]) -> np.ndarray | None:
        """The array as (anything, queries, keys), with length 1 for an axis that it lacks."""
        array, axes = array[..., None, None], []
        for place, (cut, length) in enumerate(zip(cuts, self._lengths)):
            if cut and (cut.outer, cut.inner) != (1, 1):
                return None
            if cut:
                array = array[(slice(None),) * cut.axis + (slice(cut.start, cut.start + length),)]
            axes.append(cut.axis if cut else place - 2)
        array = np.moveaxis(array, axes, (-2, -1))
        return array.reshape(-1, *array.shape[-2:])

    def _of_array(self, mask_value: MaskValue, array: np.ndarray) -> Bounds:
        low, high, rows = float(array.min()), float(array.max()), self._rows(array, mask_value[1:])
        if low == high or rows is None or low != low:
            return number(low) if low == high else anything(array.dtype)
        if mask_value.queries and mask_value.keys:
            lows, highs = np.full(len(self.offsets), high), np.full(len(self.offsets), low)
            for query in range(self._lengths[0]):
                own, row = slice(query, query + self._lengths[1]), rows[:, query, ::-1]
                lows[own] = np.minimum(lows[own], row.min(0))
                highs[own] = np.maximum(highs[own], row.max(0))
            return Bounds(lows, highs)
        vectors = rows.reshape(len(rows), -1).astype(float)
        first, slope = vectors[0, 0], vectors[0, 1 % vectors.shape[1]] - vectors[0, 0]
        if array.dtype != bool and (vectors == first + slope * np.arange(vectors.shape[1])).all():
            line = np.array(
                [slope * bool(mask_value.queries), slope * bool(mask_value.keys), first]
            )
            return self._of_line(line, array.dtype)
        return Bounds(np.float64(low), np.float64(high))

    def _of_iota(self, mask_value: MaskValue) -> Bounds:
        axis, value = mask_value.value.equation.params["dimension"], mask_value.value
        for place, cut in enumerate(mask_value[1:]):
            if cut and (cut.axis, cut.outer, cut.inner) == (axis, 1, 1):
                return self._of_line(np.array([1 - place, place, cut.start], float), value.dtype)
        return _stored(Bounds(np.float64(0), np.float64(value.shape[axis] - 1)), value.dtype)

    def _of(self, mask_value: MaskValue, operands: Sequence[Bounds] | None) -> Bounds:
        value, name = mask_value.value, mask_value.value.name
        if not isinstance(value.dtype, np.dtype) or value.dtype.kind == "c" or not value.size:
            return anything(None)
        if name == "iota":
            return self._of_iota(mask_value)
        if not operands or (not value.shape and constants.known(value) is not None):
            array = (
                constants.known(value) if value.constant is not None or not value.shape else None
            )
            return anything(value.dtype) if array is None else self._of_array(mask_value, array)
        if name in _MOVES:
            return operands[0]
        if name in _COMPARISONS and (line := _line("sub", operands)) is not None:
            operands = [self._of_line(line, np.dtype(np.float64)), number(0)]
        elif value.dtype != bool and (line := _line(name, operands)) is not None:
            exact = self._of_line(line, value.dtype)
            if exact.line is not None:
                return exact
        return _stored(_of_primitive(value, operands), value.dtype)

    def bounds(self, last: MaskValue, given: Mapping[MaskValue, Bounds] | None = None) -> Bounds:
        # What follows from `given` holds for this call alone.
        known = collections.ChainMap(dict(given), self.known) if given else self.known
        operands: dict[MaskValue, Any] = {}

        def needs(mask_value: MaskValue) -> list[MaskValue]:
            name = mask_value.value.name
            is_known = name in (*_MOVES, *_MONOTONE, *_LOGICAL, "select_n", "eq", "ne", "abs")
            operands[mask_value] = (
                mask_value.operands() if is_known and mask_value not in known else None
            )
            return operands[mask_value] or []

        with np.errstate(all="ignore"):
            for mask_value in (x for x in in_order([last], needs) if x not in known):
                known[mask_value] = self._of(
                    mask_value, operands[mask_value] and [known[x] for x in operands[mask_value]]
                )
        return known[last]
