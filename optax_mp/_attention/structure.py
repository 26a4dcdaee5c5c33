"""Masks that cuDNN can take as a few integers: a row's length, or where its documents begin."""

from collections.abc import Iterator

from optax_mp._attention import mask_inputs, masks
from optax_mp._attention.diagonals import Diagonals
from optax_mp._attention.frames import Frame, varies
from optax_mp._attention.mask_inputs import MaskValue
from optax_mp._attention.terms import Terms
from optax_mp._programs import constants
from optax_mp._programs.graph import in_order

_MOVES = constants.COPIES - {"convert_element_type"} | {"reshape", "squeeze", "transpose"}
_MOVES |= {"broadcast_in_dim"}
# For a comparison that holds for the first few keys: which operand is the key's position.
_POSITION = {"lt": 0, "le": 0, "gt": 1, "ge": 1}


def _varies(mask_value: MaskValue) -> tuple[bool, bool]:
    """Whether the value may vary along the queries, and whether along the keys."""
    return varies(mask_value.value, mask_value.queries), varies(mask_value.value, mask_value.keys)


def _conditions(mask_value: MaskValue, truth: bool) -> Iterator[tuple[MaskValue, bool]]:
    """The conditions that must all hold for the mask to equal `truth`, each with its own truth."""
    name, operands = mask_value.value.name, mask_value.operands() or []
    of_booleans = bool(operands) and all(x.value.dtype == bool for x in operands)
    # Linen keeps its masks as floats, of which zero is false.
    is_a_cast = name == "convert_element_type" and (of_booleans or mask_value.value.dtype == bool)
    is_a_test = name == "ne" and constants.is_zero(mask_value.value.sources[1])
    if operands and (name in _MOVES or is_a_cast or is_a_test):
        yield from _conditions(operands[0], truth)
    elif name == "not" and of_booleans:
        yield from _conditions(operands[0], not truth)
    elif name == ("and" if truth else "or") and of_booleans:
        yield from (x for operand in operands for x in _conditions(operand, truth))
    else:
        yield mask_value, truth


def _masks(own: Terms, frame: Frame) -> list[tuple[MaskValue, bool]]:
    places = ((mask_inputs.beside(frame.ops[op], frame)[x], y) for (op, x), y in own.masks.items())
    return [(mask_value, truth) for mask_value, truth in places if mask_value]


def _holds_for_the_first_keys(mask_value: MaskValue, truth: bool, diagonals: Diagonals) -> bool:
    operands = mask_value.operands()
    if mask_value.value.name not in _POSITION or not operands:
        return False
    side = _POSITION[mask_value.value.name] if truth else 1 - _POSITION[mask_value.value.name]
    line = diagonals.bounds(operands[side]).line
    is_the_position = line is not None and line[0] == 0 and line[1] > 0
    return is_the_position and not any(_varies(operands[1 - side]))


def is_a_length(own: Terms, frame: Frame, diagonals: Diagonals) -> bool:
    """Whether each query is proved to see no key, or those below a length that they all share."""
    return bool(own.masks) and all(
        masks.constant_within(mask_value, own.band, diagonals) == truth
        or not _varies(mask_value)[1]
        or _holds_for_the_first_keys(mask_value, truth, diagonals)
        for mask in _masks(own, frame)
        for mask_value, truth in _conditions(*mask)
    )


def compares_documents(own: Terms, frame: Frame, diagonals: Diagonals) -> bool:
    """Whether a number of each query's is compared with one of each key's, other than its position.

    This only says that offsets are worth trying. Each call checks them against the mask itself.
    """

    def earlier(mask_value: MaskValue) -> list[MaskValue]:
        return (all(mask_value[1:]) and mask_value.operands()) or []

    def is_such(mask_value: MaskValue) -> bool:
        operands = earlier(mask_value) if mask_value.value.name in ("eq", "ne") else []
        is_outer = sorted(map(_varies, operands)) == [(False, True), (True, False)]
        return is_outer and all(diagonals.bounds(x).line is None for x in operands)

    return any(map(is_such, in_order((x for x, _ in _masks(own, frame)), earlier)))
