"""The operations before a softmax, stated as a scale, biases and masks, which is all that a kernel
can express.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_mp._attention import mask_inputs, masks
from optax_mp._attention.diagonals import HIDES, Diagonals
from optax_mp._attention.frames import Frame, varies
from optax_mp._attention.mask_inputs import Arrays, MaskInputs, MaskValue
from optax_mp._attention.masks import Band
from optax_mp._attention.recognition import ElementwiseOp
from optax_mp._programs import constants
from optax_mp._programs.graph import in_order

NEUTRAL = constants.COPIES - {"stop_gradient"}
_LEAST_SHARED = 8  # the mean of fewer keys is no better a centre than zero
_NEGLIGIBLE = 50  # a key whose bias is this far below a query's largest counts as hidden
_Place = tuple[int, int]  # a op, and one of its operands


@dataclasses.dataclass(frozen=True)
class Terms:
    """The scale, the biases and the masks that, within `band`, give the same softmax as the model's
    operations.

    Attributes:
        factors: What else multiplies a query's scores, with the power 1 or -1.
        biases: With the number that each is multiplied by.
        masks: With the value that lets a key be seen.
        fillers: What the masks put in place of a hidden score, and None for each later bias.
    """

    band: Band
    mask_inputs: MaskInputs
    scale: float = 1.0
    factors: dict[_Place, int] = dataclasses.field(default_factory=dict)
    biases: dict[_Place, float] = dataclasses.field(default_factory=dict)
    masks: dict[_Place, bool] = dataclasses.field(default_factory=dict)
    fillers: list[float | None] = dataclasses.field(default_factory=list)

    def rescaled(self, factor: float) -> "Terms":
        biases = {place: x * factor for place, x in self.biases.items()}
        fillers = [x and x * factor for x in self.fillers]
        return replace(self, scale=self.scale * factor, biases=biases, fillers=fillers)

    def with_filler(self, filler: float | None) -> "Terms":
        return replace(self, fillers=[*self.fillers, filler])

    @property
    def fills_evenly(self) -> bool:
        """Whether a query with no key gets the mean of all values."""
        return len(set(self.fillers)) == 1 and self.fillers[0] not in (None, -jnp.inf)

    def bias(self, arrays: Arrays) -> jax.Array | None:
        found = [x * arrays[op][place] for (op, place), x in self.biases.items()]
        return functools.reduce(jnp.add, found) if found else None

    def mask(self, arrays: Arrays) -> jax.Array | None:
        found = [arrays[op][place] == x for (op, place), x in self.masks.items()]
        return functools.reduce(jnp.logical_and, found) if found else None


class _Operation(NamedTuple):
    """One elementwise operation on the scores, as a rule sees it."""

    index: int  # type: ignore[assignment]  # among all the operations
    name: str
    position: int  # of the scores among its operands
    operands: list[Any]  # a `MaskValue` for each, and None for the scores
    in_band: Callable[[MaskValue], float | None]  # its one value within the band, if it has one
    everywhere: Callable[[MaskValue], float | None]  # the same, for all queries and keys
    hides_keys: bool  # whether the band does

    @property
    def other(self) -> MaskValue:
        """Of two operands, the one that is not the scores."""
        return self.operands[1 - self.position]

    @property
    def place(self) -> _Place:
        return self.index, 1 - self.position


# Each rule gives the terms after an operation, or None if no kernel can express it.


def _select(terms: Terms, op: _Operation) -> Terms | None:
    """`where(mask, scores, filler)`, or the reverse."""
    if len(op.operands) != 3 or op.operands[0].value.dtype != bool:
        return None
    filler = op.everywhere(op.operands[3 - op.position])
    terms = terms.with_filler(filler)
    if op.in_band(op.operands[0]) == op.position - 1:  # the band says all that this mask does
        return terms
    if filler is None:
        return None
    return replace(terms, masks=terms.masks | {(op.index, 0): op.position == 2})


def _shift(terms: Terms, op: _Operation) -> Terms | None:
    """`scores + bias`, or `scores - bias`."""
    if op.name == "sub" and op.position:
        return None
    value = op.in_band(op.other)
    # A constant changes no softmax, unless the scores are lost in it.
    if value is None or abs(value) > _NEGLIGIBLE:
        sign = 1 if op.name == "add" else -1
        return replace(terms.with_filler(None), biases=terms.biases | {op.place: sign})
    return terms.with_filler(None) if value or op.hides_keys else terms


def _scale(terms: Terms, op: _Operation) -> Terms | None:
    """`scores * factor`, or `scores / factor`, with one factor for all keys."""
    if op.name == "div" and op.position:
        return None
    value, power = op.in_band(op.other), -1 if op.name == "div" else 1
    if value is not None and value > 0:
        return terms.rescaled(value**power)
    if terms.fillers or varies(op.other.value, op.other.keys):
        return None
    return replace(terms, factors=terms.factors | {op.place: power})


def _floor(terms: Terms, op: _Operation) -> Terms | None:
    """`maximum(scores, finfo.min)`, which some models apply after they add a mask."""
    value = op.in_band(op.other)
    return terms.with_filler(None) if value is not None and value <= HIDES else None


_RULES: dict[str, Callable[[Terms, _Operation], Terms | None]] = {
    **dict.fromkeys(NEUTRAL, lambda terms, _: terms),
    "select_n": _select,
    "add": _shift,
    "sub": _shift,
    "mul": _scale,
    "div": _scale,
    "max": _floor,
}


def _judged(ops: Sequence[ElementwiseOp], frame: Frame, diagonals: Diagonals) -> list[MaskValue]:
    """The parts of this attention's masks that have bounds. Those of other layers are left out."""

    def is_judged(x: MaskValue) -> bool:
        return bool(x.queries and x.keys) and x in diagonals.known

    beside = (x for op in ops for x in mask_inputs.beside(op, frame) if x and is_judged(x))
    return list(in_order(beside, lambda x: filter(is_judged, x.operands() or [])))


def terms_of(
    ops: Sequence[ElementwiseOp], frame: Frame, band: Band, diagonals: Diagonals
) -> Terms | ElementwiseOp:
    """The terms that `ops` amount to, or the first of them that no kernel can express."""
    in_band = functools.partial(masks.constant_within, band=band, diagonals=diagonals)
    everywhere = functools.partial(in_band, band=band.widened(frame))
    values = {x: in_band(x) for x in _judged(ops, frame, diagonals)}
    terms = Terms(
        band, MaskInputs(frame, {x: value for x, value in values.items() if value is not None})
    )
    for index, op in enumerate(ops):
        name, operands = op.node.name, mask_inputs.beside(op, frame)
        seen = _Operation(
            index, name, op.position, operands, in_band, everywhere, band.hides_some(frame)
        )
        after = (
            _RULES[name](terms, seen) if name in _RULES and (operands or name in NEUTRAL) else None
        )
        if after is None or (
            after.masks and any(x is not None and x > HIDES for x in after.fillers)
        ):
            return op
        terms = after
    return terms


def centre(keys: jax.Array, frame: Frame, mask: Any, bias: Any) -> jax.Array:
    """The mean of the keys that every query sees, to take from all, as in SageAttention.

    Keys often share an offset that is far larger than their differences, and only those count. A
    hidden key must have no part in the mean, or it would change the others' roundings.
    """
    shifts = jnp.zeros([1] * len(frame.factors)) if bias is None else bias
    shifts = shifts if mask is None else jnp.where(mask, shifts, -jnp.inf)
    hidden = shifts < shifts.max(-1, keepdims=True) - _NEGLIGIBLE
    shared = ~hidden.any(range(len(frame.batch), hidden.ndim - 1))[..., None]
    shared = jnp.broadcast_to(shared, (*shared.shape[:-2], frame.keys.size, 1))
    count = shared.sum(-2, keys.dtype, keepdims=True)
    mean = jnp.where(shared, keys, 0).sum(-2, keepdims=True) / jnp.maximum(count, 1)
    return jax.lax.stop_gradient(jnp.where(count >= _LEAST_SHARED, mean, 0))
