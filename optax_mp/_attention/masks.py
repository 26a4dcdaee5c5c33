"""Which part of an attention's mask is a causal triangle or a window."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optax_mp._attention import mask_inputs
from optax_mp._attention.diagonals import HIDES, Bounds, Diagonals, anything, number
from optax_mp._attention.frames import Frame
from optax_mp._attention.mask_inputs import MaskValue
from optax_mp._attention.recognition import ElementwiseOp

_SHOWS = -1e4  # a key with such a bias still outweighs all that are hidden
_ALIGNMENT = 8


class Band(NamedTuple):
    """A key is surely hidden unless `first <= query - key <= last`.

    Attributes:
        shows_a_key: Whether every query surely has a key that isn't hidden.
    """

    first: int
    last: int
    shows_a_key: bool

    def hides_some(self, frame: Frame) -> bool:
        return self != self.widened(frame)

    def widened(self, frame: Frame) -> "Band":
        """The band that shows every key to every query."""
        return self._replace(first=1 - frame.keys.size, last=frame.queries.size - 1)

    def keys_of(self, queries: range, keys: int) -> range:
        """The keys that these queries may see. If they see none, their softmax is over all keys."""
        start, end = max(queries.start - self.last, 0), min(queries.stop - self.first, keys)
        if start >= end:
            return range(keys)
        return range(start - start % _ALIGNMENT, min(end + -end % _ALIGNMENT, keys))


def _after(
    ops: Sequence[ElementwiseOp], frame: Frame, diagonals: Diagonals, scores: Bounds
) -> Bounds:
    for op in ops:
        mask_value = mask_inputs.mask_value_of(op, frame)
        for side in filter(None, mask_inputs.beside(op, frame)):
            diagonals.bounds(side)
        scores = diagonals.bounds(mask_value, {(mask_value.operands() or [])[op.position]: scores})
    return scores


def band_of(ops: Sequence[ElementwiseOp], frame: Frame, diagonals: Diagonals) -> Band:
    """The band outside which every key is hidden. `ops` lead from the scores to the softmax."""
    offsets, keys = diagonals.offsets, frame.keys.size
    highest = _after(ops, frame, diagonals, anything(None)).high
    live = offsets[np.broadcast_to(~(highest <= HIDES), offsets.shape)]
    first, last = (live if live.size else offsets)[[0, -1]].tolist()
    shown = np.broadcast_to(_after(ops, frame, diagonals, number(0)).low > _SHOWS, offsets.shape)
    before = np.concatenate([[0], shown.cumsum()])  # query q has `keys` diagonals from the q-th on
    return Band(first, last, bool((before[keys:] > before[:-keys]).all()))


def keeps_hidden_weights_zero(
    ops: Sequence[ElementwiseOp], frame: Frame, band: Band, diagonals: Diagonals
) -> bool:
    """Whether the `ops` after the softmax leave a hidden key's weight zero.

    Dropout does, and smoothing doesn't.
    """
    bounds, offsets = _after(ops, frame, diagonals, number(0)), diagonals.offsets
    outside = (offsets < band.first) | (offsets > band.last)
    return not any(np.broadcast_to(x, offsets.shape)[outside].any() for x in bounds[:2])


def constant_within(mask_value: MaskValue, band: Band, diagonals: Diagonals) -> float | None:
    """The value of a mask or a bias, if it has just one throughout the band."""
    bounds, offsets = diagonals.bounds(mask_value), diagonals.offsets
    inside = (band.first <= offsets) & (offsets <= band.last)
    low, high = (np.broadcast_to(x, offsets.shape)[inside] for x in bounds[:2])
    return float(low[0]) if low.min() == high.max() else None
