"""Attention with no mask, whose keys are centred before they are rounded, as in SageAttention.

Keys often share an offset that is far larger than their differences, and only those count. The
mean is over all keys, so with a mask it would let a masked token change the others' roundings.
"""

import math
from typing import NamedTuple

from optax_mp._autocast import primitives, uses
from optax_mp._autocast.survey import Matmul, Survey
from optax_mp._autocast.uses import Uses
from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Node, Value

_UNARY = {"convert_element_type", "stop_gradient", "copy", "name", "sharding_constraint", "tanh"}
_LEAST_QUERIES = 16  # for fewer, the pass over the keys would cost more than the matmul


class Keys(NamedTuple):
    side: int  # which operand of the matmul they are
    axis: int  # the one that runs over the tokens


def _is_uniform(value: Value) -> bool:
    return not value.viewed().aval.shape


def _reshaped_axis(result: Value, axis: int) -> int | None:
    """The axis of a reshape's operand that became `axis`, if it is still whole."""
    new, old = result.aval.shape, result.sources[0].aval.shape
    wanted = new[axis], math.prod(new[axis + 1 :])
    return next((i for i, n in enumerate(old) if (n, math.prod(old[i + 1 :])) == wanted), None)


def _step_back(value: Value, axis: int) -> tuple[Value, int | None] | None:
    """The operand that holds the scores, and the axis there, if the step treats all keys alike."""
    name = value.name
    if name in _UNARY or (
        name is None and len(value.sources) == 1 and value.sources[0].shape == value.shape
    ):
        return value.sources[0], axis
    if name == "transpose":
        return value.sources[0], value.equation.params["permutation"][axis]
    if name in ("reshape", "squeeze", "broadcast_in_dim"):
        is_plain = value.aval.size == value.sources[0].aval.size
        is_plain &= name != "reshape" or value.equation.params["dimensions"] is None
        return (value.sources[0], _reshaped_axis(value, axis)) if is_plain else None
    if name in ("mul", "div", "add", "sub"):
        scores = [x for x in value.sources if not _is_uniform(x)]
        return (scores[0], axis) if len(scores) == 1 else None
    return None


def _unmasked_scores(choice: Node) -> tuple[Value, int] | None:
    """The matmul's result and its axis, if this is the max of a softmax straight over those."""
    axes = choice.equation.params.get("axes", ())
    if jaxprs.name(choice.equation) != "reduce_max" or len(axes) != 1:
        return None
    value, axis = choice.operands[0], axes[0]
    while value.name != "dot_general":
        earlier = _step_back(value, axis)
        if earlier is None or earlier[1] is None:
            return None
        value, axis = earlier
    return value, axis


def _keys(matmul: Matmul, result_axis: int) -> Keys | None:
    summed, batch = jaxprs.dimension_numbers(matmul.equation)
    free = [
        Keys(side, axis)
        for side, operand in enumerate(matmul.operands)
        for axis in range(operand.aval.ndim)
        if axis not in (*summed[side], *batch[side])
    ]
    if result_axis < len(batch[0]) or matmul.equation.params.get("out_sharding") is not None:
        return None
    keys, sides = free[result_axis - len(batch[0])], jaxprs.sides(matmul.equation)
    queries = sides.rows if keys.side else sides.columns
    return keys if not isinstance(queries, int) or queries >= _LEAST_QUERIES else None


def keys_to_centre(call: Survey, found: Uses) -> dict[Matmul, Keys]:
    attentions = {x.result: x for x in call.matmuls if uses.is_attention(x, found)}
    axes: dict[Value, set[int]] = {}
    otherwise_compared: list[Value] = []
    for choice in (x for x in call.walk() if x.name in primitives.CHOICES) if attentions else ():
        if scores := _unmasked_scores(choice):
            axes.setdefault(scores[0], set()).add(scores[1])
        else:
            otherwise_compared += choice.operands
    maybe_masked = uses.before(otherwise_compared)
    keys = {
        attentions[scores]: _keys(attentions[scores], *axis)
        for scores, axis in axes.items()
        if scores in attentions and scores not in maybe_masked and len(axis) == 1
    }
    return {matmul: x for matmul, x in keys.items() if x is not None}
