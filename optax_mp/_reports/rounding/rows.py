"""What the report knows of each group of matmuls."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_mp._core.sharding import is_on_a_mesh


class Magnitudes(NamedTuple):
    """The range of some values in the float32 run, leaving out zeros."""

    least: Any = math.inf
    greatest: Any = 0.0
    total: Any = 0.0
    count: Any = 0.0
    underflowing: Any = 0.0

    @classmethod
    def of(cls, x: jax.Array, dtype: Any) -> "Magnitudes":
        """The rows go through one reduction, which takes no memory and compiles to one kernel."""
        size = jnp.abs(jnp.atleast_1d(x).astype(jnp.float32))
        is_seen = size > 0
        underflows = is_seen & (size <= float(jnp.finfo(dtype).smallest_subnormal) / 2)
        counts = is_seen.astype(jnp.float32), underflows.astype(jnp.float32)
        terms = [jnp.where(is_seen, size, jnp.inf), size, size, *counts]
        combiners = lax.min, lax.max, lax.add, lax.add, lax.add

        def combined(these: list, those: list) -> list[jax.Array]:
            return [combine(a, b) for combine, a, b in zip(combiners, these, those)]

        if is_on_a_mesh(x):  # a joint reduction doesn't shard
            least, greatest, *sums = terms
        else:
            starts = list(map(np.float32, cls()))
            least, greatest, *sums = lax.reduce(terms, starts, combined, [size.ndim - 1])
        return cls(least.min(initial=np.inf), greatest.max(initial=0), *(x.sum() for x in sums))

    @classmethod
    def joined(cls, parts: Sequence["Magnitudes"]) -> "Magnitudes":
        least, greatest, *sums = (np.concatenate(x, None, dtype=float) for x in zip(cls(), *parts))
        return cls(float(least.min()), float(greatest.max()), *(float(x.sum()) for x in sums))


class Ranges(NamedTuple):
    inputs: Magnitudes = Magnitudes()
    results: Magnitudes = Magnitudes()

    @classmethod
    def joined(cls, parts: Sequence["Ranges"]) -> "Ranges":
        inputs, results = [x.inputs for x in parts], [x.results for x in parts]
        return cls(Magnitudes.joined(inputs), Magnitudes.joined(results))


class Row(NamedTuple):
    """A group of like matmuls. Its magnitudes are those of the forward pass in float32."""

    name: str
    layers: int
    kept: int  # how many of the layers `keep` selects
    share: float
    error: float  # with this group alone downcast
    ranges: Ranges

    @property
    def greatest_input(self) -> float:
        return self.ranges.inputs.greatest

    @property
    def greatest_result(self) -> float:
        return self.ranges.results.greatest

    @property
    def underflow(self) -> float:
        return sum(x.underflowing for x in self.ranges) / max(sum(x.count for x in self.ranges), 1)
