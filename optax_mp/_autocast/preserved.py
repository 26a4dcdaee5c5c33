"""`preserve_dtypes`: finding the results that are 16-bit arguments, with some elements replaced."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from optax_mp._autocast import primitives
from optax_mp._autocast.matmul_graph import MatmulGraph
from optax_mp._core.dtypes import SIXTEEN_BITS, is_floating, is_traced
from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Value, upstream


def _elements_from(value: Value) -> Sequence[Value]:
    """The sources whose elements the value has, unchanged."""
    if value.equation is None:
        return value.sources
    if getattr(value.aval, "dtype", None) != jnp.float32:
        return []
    if value.name in jaxprs.VIEWS or value.name in primitives.UPDATES:
        return value.sources[:1]
    return value.sources if value.name in primitives.MIXTURES else []


def _overflows(value: Value, dtype: np.dtype) -> bool:
    """Whether it takes elements from a constant that `dtype` can't hold, such as a mask's -1e9."""
    constants = (x.viewed().constant for x in value.sources if is_floating(x.aval.dtype))
    sizes = (
        np.abs(np.asarray(x, np.float64)) for x in constants if x is not None and not is_traced(x)
    )
    return any((np.isfinite(size) & (size > float(jnp.finfo(dtype).max))).any() for size in sizes)


def _versions_of(arguments: set[Value], candidates: set[Value], dtype: np.dtype) -> set[Value]:
    """Those of `candidates` that hold one of `arguments` on every path through loops and branches.

    Candidates are struck out until the rest supports itself, as a loop's carry does.
    """
    versions = {x for x in candidates if not _overflows(x, dtype)}
    readers = collections.defaultdict(list)
    for value in versions:
        for source in _elements_from(value):
            readers[source].append(value)
    doubted = list(versions - arguments)
    while doubted:
        value = doubted.pop()
        sources = _elements_from(value)
        needs: Callable = all if value.equation is None else any
        if value in versions and not (sources and needs(x in versions for x in sources)):
            versions.remove(value)
            doubted += readers[value]
    return versions


def _routes(results: set[Value], arguments: set[Value], dtype: np.dtype) -> set[Value]:
    """The values on the ways from one of `arguments` to one of `results`."""
    versions = _versions_of(arguments, upstream(results, _elements_from), dtype)
    return upstream(results & versions, lambda x: versions.intersection(_elements_from(x)))


def held_in_16_bits(call: MatmulGraph, arguments: Sequence[Any]) -> dict[Value, np.dtype]:
    """The values on the way from a 16-bit argument to a result, with their dtypes.

    They stay in 16 bits, so that a cache is updated in place.
    """
    alike: dict[tuple, set[Value]] = {}
    for value, argument in zip(call.inputs, arguments):
        if argument.dtype in SIXTEEN_BITS:
            alike.setdefault((argument.shape, argument.dtype), set()).add(value)
    held: dict[Value, np.dtype] = {}
    for (shape, dtype), inputs in alike.items():
        results = {x for x in call.outputs if x.aval.shape == shape}
        held |= dict.fromkeys(_routes(results, inputs, dtype), dtype)
    return held
