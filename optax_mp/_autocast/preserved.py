"""`preserve_dtypes`: finding the results that are 16-bit arguments, with some elements replaced."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from optax_mp._autocast import graph
from optax_mp._autocast.graph import Call, Value
from optax_mp._autocast.rules import SIXTEEN_BITS
from optax_mp._core import jaxprs


def _elements_from(value: Value) -> list[Value]:
    """The sources whose elements the value has, unchanged."""
    if value.equation is None:
        return value.sources
    name = jaxprs.name(value.equation)
    if jaxprs.dtype_of(value.equation.outvars[0]) != jnp.float32:
        return []
    if name in jaxprs.VIEWS or name in jaxprs.UPDATES:
        return value.sources[:1]
    return value.sources if name in jaxprs.MIXTURES else []


def _versions_of(arguments: set[Value], candidates: set[Value]) -> set[Value]:
    """Those of `candidates` that hold one of `arguments` on every path through loops and branches.

    Candidates are struck out until the rest supports itself, as a loop's carry does.
    """

    def is_supported(value: Value) -> bool:
        needs: Callable = all if value.equation is None else any
        sources = _elements_from(value)
        return value in arguments or (bool(sources) and needs(x in candidates for x in sources))

    while unsupported := {x for x in candidates if not is_supported(x)}:
        candidates = candidates - unsupported
    return candidates


def _route(result: Value, arguments: set[Value]) -> set[Value]:
    """The values on the way from one of `arguments` to `result`, if there is such a way."""
    versions = _versions_of(arguments, graph.upstream([result], _elements_from))
    return graph.upstream({result} & versions, lambda x: versions.intersection(_elements_from(x)))


def held_in_16_bits(call: Call, arguments: Sequence[Any]) -> dict[Value, np.dtype]:
    """The dtype of each value on such a way, so that a cache is updated in place."""
    alike: dict[tuple, set[Value]] = {}
    for value, argument in zip(call.inputs, arguments):
        if argument.dtype in SIXTEEN_BITS:
            alike.setdefault((argument.shape, argument.dtype), set()).add(value)
    held: dict[Value, np.dtype] = {}
    for result, atom in zip(call.outputs, jaxprs.bare(call.program).outvars):
        for dtype in SIXTEEN_BITS:
            if candidates := alike.get((atom.aval.shape, dtype)):
                held |= dict.fromkeys(_route(result, candidates), dtype)
    return held
