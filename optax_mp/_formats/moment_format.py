"""What a way to store moments must do, for one signed momentum and for Adam's pair."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from optax_mp._core.dtypes import real_dtype, wide_dtype, widen
from optax_mp._core.sharding import placed_like
from optax_mp._core.updates import select
from optax_mp._formats import codes
from optax_mp._numerics import rounding
from optax_mp._numerics.noise import noise_like

Key = jax.Array | None  # seeds the rounding of a format that `needs_noise`


class Momentum(NamedTuple):
    """A stored momentum."""

    values: jax.Array
    scale: jax.Array | None


class Moments(NamedTuple):
    """Adam's stored moments, of one leaf or of all packed leaves."""

    first: jax.Array
    second: jax.Array
    grid: codes.Grid | None


class Averager(Protocol):
    def average(
        self, first: jax.Array, second: jax.Array, grad: jax.Array
    ) -> tuple[jax.Array, jax.Array]: ...


class MomentFormat(abc.ABC):
    """Zeros take the sharding of the weight, and the other methods keep that of their input."""

    name: str
    dtypes: tuple[np.dtype, np.dtype]  # of the first moment or the momentum, and of the second
    needs_noise: bool
    has_scales = False

    def for_dtype(self, dtype: np.dtype) -> "MomentFormat":
        """The format for a leaf of `dtype`. float64 and complex moments are never cut short."""
        wide = wide_dtype(dtype)
        return self if wide == np.float32 else Floats(self.name, (wide, real_dtype(wide)))

    @property
    def wide_dtype(self) -> np.dtype:
        """That of the decoded momentum, or first moment."""
        return wide_dtype(self.dtypes[0])

    def pair_bytes(self, shape: tuple[int, ...]) -> tuple[int, int]:
        first, second = (math.prod(shape) * dtype.itemsize for dtype in self.dtypes)
        return first, second

    @abc.abstractmethod
    def zeros(self, like: jax.Array) -> Momentum: ...

    @abc.abstractmethod
    def encode(self, momentum: jax.Array, key: Key, like: Momentum) -> Momentum: ...

    @abc.abstractmethod
    def decode(self, stored: Momentum) -> jax.Array: ...

    @abc.abstractmethod
    def zeros_pair(self, like: jax.Array) -> Moments: ...

    @abc.abstractmethod
    def encode_pair(
        self, first: jax.Array, second: jax.Array, key: Key, like: Moments
    ) -> Moments: ...

    @abc.abstractmethod
    def decode_pair(self, stored: Moments) -> tuple[jax.Array, jax.Array]: ...

    def holds(self, stored: Momentum) -> bool:
        """Whether a saved momentum is in this format. Its state records no name."""
        return stored.values.dtype == self.dtypes[0]

    def advance(
        self, stored: Momentum, grad: jax.Array, rule: Callable, key: Key
    ) -> tuple[Momentum, jax.Array]:
        """`rule(momentum, grad)`, with the first of its results, the new momentum, encoded."""
        new, direction = rule(self.decode(stored), grad)
        return self.encode(new, key, stored), direction

    def _advance_pair(
        self, stored: Moments, grad: jax.Array, rule: Averager, key: Key
    ) -> tuple[Moments, Any]:
        exact = rule.average(*self.decode_pair(stored), grad)
        return self.encode_pair(exact[0], exact[1], key, stored), exact

    def advance_pair(
        self, stored: Moments, grad: jax.Array, rule: Averager, key: Key, run: jax.Array | None
    ) -> tuple[Moments, jax.Array, jax.Array]:
        """The moments after `grad` if `run`, as they are stored and as floats.

        The floats are decoded from what is stored, which keeps the exact ones out of memory.
        """
        grad = placed_like(widen(grad).astype(self.wide_dtype), stored.first)
        new, exact = self._advance_pair(stored, grad, rule, key)
        stored = select(run, new, stored)
        first, second = map(rounding.straight_through, exact, self.decode_pair(stored))
        return stored, first, second


@dataclasses.dataclass(frozen=True)
class Floats(MomentFormat):
    """Floating moments. In 16 bits they round stochastically, or a slow one would freeze."""

    name: str
    dtypes: tuple[np.dtype, np.dtype]

    @property
    def needs_noise(self) -> bool:  # type: ignore[override]
        return any(dtype.itemsize < 4 for dtype in self.dtypes)

    def _rounded(self, x: jax.Array, index: int, key: Key) -> jax.Array:
        dtype = self.dtypes[index]
        if dtype.itemsize >= 4:
            return x.astype(dtype)
        assert key is not None
        # Rounding takes the top 16 bits at most, so each moment gets its own half.
        return rounding.stochastic(x.astype(jnp.float32), dtype, noise_like(x, key) << 16 * index)

    def zeros(self, like: jax.Array) -> Momentum:
        return Momentum(jnp.zeros_like(like, self.dtypes[0]), None)

    def encode(self, momentum: jax.Array, key: Key, like: Momentum) -> Momentum:
        return Momentum(self._rounded(momentum, 0, key), None)

    def decode(self, stored: Momentum) -> jax.Array:
        return stored.values.astype(self.wide_dtype)

    def zeros_pair(self, like: jax.Array) -> Moments:
        first, second = (jnp.zeros_like(like, dtype) for dtype in self.dtypes)
        return Moments(first, second, None)

    def encode_pair(self, first: jax.Array, second: jax.Array, key: Key, like: Moments) -> Moments:
        return Moments(self._rounded(first, 0, key), self._rounded(second, 1, key), None)

    def decode_pair(self, stored: Moments) -> tuple[jax.Array, jax.Array]:
        first, second = (x.astype(wide_dtype(dtype)) for x, dtype in zip(stored[:2], self.dtypes))
        return first, second
