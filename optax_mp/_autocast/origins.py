"""Where each value comes from: from the arguments of the user's function, from constants, or from
both.
"""

import enum
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_mp._autocast import primitives
from optax_mp._core.dtypes import is_floating, is_traced
from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Call, Node, Value
from optax_mp._programs.jaxprs import Equation

_FEW = 16  # a sum of so few zeros and ones is still exact in 16 bits


class Source(enum.IntEnum):
    """What a value depends on, in rising order.

    A result has the greatest source among its operands.
    """

    ZEROS_AND_ONES = enum.auto()  # a mask or a one-hot
    FIXED = enum.auto()  # made from integers, comparisons and scalars, as positions are
    CLOSED_OVER = enum.auto()  # made from a float32 array that is a constant of the program
    VARIABLE = enum.auto()


class Argument(NamedTuple):
    path: str
    rank: int  # of two arguments, the one with the lower rank is more likely a weight
    size: Any


class Origin(NamedTuple):
    source: Source
    argument: Argument | None = None  # the one that it is a view or an elementwise function of
    is_activation: bool = False  # whether a matmul or a lookup lies on the way to it


FIXED, COMPUTED = Origin(Source.FIXED), Origin(Source.VARIABLE, is_activation=True)


def of_argument(x: Any, path: str, rank: int) -> Origin:
    source = Source.ZEROS_AND_ONES if x.dtype == np.bool_ else Source.FIXED
    return Origin(
        Source.VARIABLE if is_floating(x.dtype) else source,
        Argument(path, rank, math.prod(x.shape)),
    )


def of_constant(x: Any, aval: Any) -> Origin:
    """The origin of a literal, or of an array that the function closes over."""
    dtype: Any = getattr(aval, "dtype", None)
    if is_traced(x) or isinstance(x, jax.Ref):
        return Origin(Source.VARIABLE) if is_floating(dtype) else _by_dtype(dtype, Source.FIXED)
    if not is_floating(dtype) and aval.shape:
        return _by_dtype(dtype, Source.FIXED)
    if aval.shape:
        return Origin(Source.VARIABLE if dtype.itemsize < 4 else Source.CLOSED_OVER)
    is_number = is_floating(dtype) or jnp.issubdtype(dtype, jnp.integer)
    return (
        Origin(Source.ZEROS_AND_ONES)
        if is_number and np.asarray(x).item() in (0, 1)
        else _by_dtype(dtype, Source.FIXED)
    )


def _by_dtype(dtype: Any, otherwise: Source) -> Origin:
    return Origin(Source.ZEROS_AND_ONES if dtype == np.bool_ else otherwise)


def _keeps_zeros_and_ones(equation: Equation, name: str) -> bool:
    if name == "reduce_sum":
        terms = math.prod(equation.invars[0].aval.shape[axis] for axis in equation.params["axes"])
        return isinstance(terms, int) and terms <= _FEW
    if name in jaxprs.MATMULS:
        terms = jaxprs.dimensions(equation).terms
        return isinstance(terms, int) and terms <= _FEW
    return name in primitives.MIXTURES or name in ("mul", "max", "min")


def _source(equation: Equation, name: str, operands: Sequence[Origin], dtype: Any) -> Source:
    if dtype == np.bool_:
        return Source.ZEROS_AND_ONES
    if name in jaxprs.VIEWS or name == "gather":
        source = operands[0].source
    else:
        source = max((x.source for x in operands), default=Source.FIXED)
        if source is Source.ZEROS_AND_ONES and not _keeps_zeros_and_ones(equation, name):
            return Source.FIXED
    return source if is_floating(dtype) else min(source, Source.FIXED)


def _largest(arguments: list[Argument]) -> Argument | None:
    """The operand that counts as the weight: of `gain * direction` or `integers * scale`, the
    larger one.
    """
    known = [x for x in arguments if isinstance(x.size, int)] or arguments[:1]
    return max(known, key=lambda x: (x.size, -x.rank), default=None)


def of_result(equation: Equation, operands: Sequence[Origin], dtype: Any) -> Origin:
    name = jaxprs.name(equation)
    source = _source(equation, name, operands, dtype)
    if name in jaxprs.VIEWS:
        return operands[0] if source is operands[0].source else operands[0]._replace(source=source)
    is_lookup = name == "gather" and source is Source.VARIABLE
    if name in jaxprs.MATMULS or is_lookup or any(x.is_activation for x in operands):
        return COMPUTED if source is Source.VARIABLE else Origin(source, None, True)
    if name in primitives.REDUCTIONS:
        return Origin(source)
    return Origin(source, _largest([x.argument for x in operands if x.argument]))


def of_any(options: Sequence[Origin]) -> Origin:
    """The origin of a value that may be any of these, as a loop's carry or the result of a branch
    may.
    """
    return Origin(max(x.source for x in options), None, True)


def is_variable(value: Value) -> bool:
    return value.origin.source is Source.VARIABLE


def _of(value: Value) -> Origin | None:
    """The value's origin, or None for what a loop's body will give, before its first trip."""
    if value.origin is None and value.constant is not None:
        value.origin = of_constant(value.constant, value.aval)
    return value.origin


def _join(value: Value) -> None:
    """Sets the origin of a value that is any one of its sources."""
    known = list(filter(None, map(_of, value.sources))) or [COMPUTED]
    value.origin = of_any(known) if len(value.sources) > 1 else known[0]


def _enter(node: Node) -> None:
    """Fills in the origins inside a call.

    A loop's carry that starts as a constant may turn variable, so this takes several rounds.
    """
    inputs = [x for call in reversed(node.calls) for x in call.inputs if x not in node.operands]
    before = None
    while True:
        for x in inputs:
            _join(x)
        if before == (before := [x.origin for x in inputs]):
            return
        for call in node.calls:
            fill_in(call)


def fill_in(call: Call, of_inputs: Iterable[Origin] = ()) -> None:
    """Gives each value of the call its origin."""
    for value, origin in zip(call.inputs, of_inputs):
        value.origin = origin
    for node in call.nodes:
        for x in node.operands:
            _of(x)
        if node.calls:
            _enter(node)
        for x in node.results:
            if x.name:
                x.origin = of_result(node.equation, [y.origin for y in x.sources], x.dtype)
            else:
                _join(x)
    for x in call.outputs:
        _of(x)
