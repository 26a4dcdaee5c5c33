"""Working out, in NumPy, the values of a program that depend on none of its inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from optax_mp._core.dtypes import is_traced
from optax_mp._programs.graph import Value, in_order

# Each gives its operand's elements as they are, but perhaps for their dtype.
COPIES = {"convert_element_type", "copy", "name", "pvary", "reshard", "sharding_constraint"}
COPIES |= {"stop_gradient"}
ELEMENTWISE: dict[str, Callable] = {
    **dict.fromkeys(COPIES, np.asarray),
    **dict(add=np.add, sub=np.subtract, mul=np.multiply, neg=np.negative, abs=np.abs),
    **dict(max=np.maximum, min=np.minimum, eq=np.equal, ne=np.not_equal),
    **dict(lt=np.less, le=np.less_equal, gt=np.greater, ge=np.greater_equal),
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **dict(sqrt=np.sqrt, rsqrt=lambda x: 1 / np.sqrt(x), pow=np.power),
    "div": lambda a, b: np.trunc(a / b) if a.dtype.kind in "iu" else a / b,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
}


def elementwise(value: Value, operands: Sequence[np.ndarray]) -> np.ndarray:
    """Applies the primitive of `value`, which is one of `ELEMENTWISE`, to other operands."""
    with np.errstate(all="ignore"):
        return np.asarray(ELEMENTWISE[value.name or "copy"](*operands)).astype(value.dtype)


def _broadcast(x: np.ndarray, axes: Sequence[int], shape: tuple[int, ...]) -> np.ndarray:
    sizes = dict(zip(axes, x.shape))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _computed(value: Value, operands: list[Any]) -> np.ndarray | None:
    name, shape = value.name, value.shape
    if name is None:
        return operands[0] if len(operands) == 1 and operands[0].shape == shape else None
    params = value.equation.params
    if name in ELEMENTWISE:
        return elementwise(value, operands)
    if name == "iota":
        axis = params["dimension"]
        return _broadcast(np.arange(shape[axis]).astype(value.dtype), [axis], shape)
    if name == "broadcast_in_dim":
        return _broadcast(operands[0], params["broadcast_dimensions"], shape)
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return operands[0].reshape(shape)
    return None


def known(value: Value) -> np.ndarray | None:
    """The value's elements, or None if they depend on an input or on a primitive that isn't listed
    here.
    """
    found: dict[Value, Any] = {}
    for x in in_order([value], lambda x: x.sources):
        if x.constant is not None:
            is_array = isinstance(x.dtype, np.dtype) and not is_traced(x.constant)
            found[x] = np.asarray(x.constant, x.dtype) if is_array else None
        else:
            is_ready = all(y in found for y in x.sources)  # not so in a loop
            found[x] = _computed(x, [found[y] for y in x.sources]) if is_ready else None
        if found[x] is None:
            return None
    return found[value]


def is_zero(value: Value) -> bool:
    """Whether it is a zero in every element, as `zeros_like` makes it."""
    source = value.viewed()
    if source.name is None and len(source.sources) > 1 and source.node is not None:
        return all(map(is_zero, source.sources))  # from each branch
    scalar = None if source.shape else known(source)
    return scalar is not None and not scalar.any()
