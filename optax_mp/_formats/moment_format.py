"""What a way to store moments must do. A format is one subclass, and one call of `register`."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from optax_mp._core.dtypes import compute_dtype, is_inexact, real_dtype, upcast
from optax_mp._core.sharding import fitted, placed_like
from optax_mp._core.updates import select
from optax_mp._numerics import rounding
from optax_mp._numerics.noise import Rounding, noise_like

Key = jax.Array | None  # seeds the rounding of a format that `needs_noise`


class Momentum(NamedTuple):
    """A stored momentum, of Lion or Muon."""

    values: jax.Array
    scale: jax.Array | None


class Moments(NamedTuple):
    """Adam's stored moments, of one leaf or of all packed leaves."""

    first: jax.Array  # shaped like the leaf
    second: Any  # shaped like the leaf, or None
    statistics: Any  # a NamedTuple of the format's other arrays, of any shapes; or None


class AdamRule(Protocol):
    """Adam's maths, as a pytree. `bias_corrections` has the `corrections` on its last axis."""

    def newest(self, grad: jax.Array) -> jax.Array:
        """What a gradient adds to the first moment."""

    def mean(self, first: jax.Array, grad: jax.Array) -> jax.Array: ...

    def mean_square(self, second: jax.Array, square: jax.Array) -> jax.Array: ...

    def average(
        self, first: jax.Array, second: jax.Array, grad: jax.Array
    ) -> tuple[jax.Array, jax.Array]: ...

    def corrections(self, ages: jax.Array) -> jax.Array:
        """The factors that correct the bias of the first moment, then of the second."""

    def direction(
        self, first: jax.Array, root: jax.Array, grad: jax.Array, bias_corrections: jax.Array
    ) -> jax.Array:
        """`root` is that of the second moment, with its bias corrected."""

    def root(self, second: jax.Array, bias_corrections: jax.Array) -> jax.Array: ...

    def relative_direction(
        self, first: jax.Array, grad: jax.Array, per_root: jax.Array, bias_corrections: jax.Array
    ) -> jax.Array:
        """`direction`, where `first` and `grad` are in units of the second moment's root."""


class MomentFormat(abc.ABC):
    """A way to store Adam's two moments. It must be hashable, as a frozen dataclass is.

    Zeros take the sharding of the weight, and the other methods keep that of their input.
    """

    name: str
    dtypes: tuple[np.dtype, np.dtype]  # of the first moment or the momentum, and of the second
    needs_noise: bool
    has_scales = False

    @property
    def for_small_leaves(self) -> "MomentFormat":
        """The format of the packed leaves, and of those for which `suits` is false."""
        return self

    def suits(self, shape: tuple[int, ...]) -> bool:
        return True

    def for_layers(self, axes: tuple[int, ...]) -> "MomentFormat":
        """The format for a leaf whose `axes` count layers or experts."""
        return self

    def for_dtype(self, dtype: np.dtype) -> Any:
        """The format for a leaf of `dtype`. float64 and complex moments are never cut short."""
        computed_in = compute_dtype(dtype)
        return (
            self
            if computed_in == np.float32
            else Floats(self.name, (computed_in, real_dtype(computed_in)))
        )

    def holds(self, stored: Any) -> bool:
        """Whether these `Moments`, or this `Momentum`, were stored in this format."""
        if isinstance(stored, Momentum):
            return stored.values.dtype == self.dtypes[0]
        return bool(is_inexact(stored.first) == jnp.issubdtype(self.dtypes[0], jnp.inexact))

    def reads_rows(self, statistics: Any) -> bool:
        """Whether a step with these statistics has a use for `row_norms`."""
        return False

    def check_fits(self, path: str, stored: Moments) -> None:
        """Raises if a saved state can be read, but must not be stepped as it is."""
        return None

    def sharding(self, of_weight: NamedSharding, shape: tuple[int, ...]) -> NamedSharding:
        """The sharding of a stored array of `shape`.

        By default its axes are the weight's, perhaps shorter.
        """
        return fitted(of_weight, shape)

    @property
    def compute_dtype(self) -> np.dtype:
        """The dtype of the decoded momentum, or first moment."""
        return compute_dtype(self.dtypes[0])

    def pair_bytes(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The bytes of the first moment and of the second, for a leaf of `shape`."""
        first, *rest = jax.tree.leaves(_stored_shapes(self, shape))
        return first.size * first.dtype.itemsize, sum(x.size * x.dtype.itemsize for x in rest)

    @abc.abstractmethod
    def zeros_pair(self, like: jax.Array) -> Moments: ...

    @abc.abstractmethod
    def encode_pair(
        self, first: jax.Array, second: jax.Array, key: Key, like: Moments
    ) -> Moments: ...

    @abc.abstractmethod
    def decode_pair(self, stored: Moments) -> tuple[jax.Array, jax.Array]: ...

    def _advance_pair(
        self, stored: Moments, grad: jax.Array, rule: AdamRule, key: Key
    ) -> tuple[Moments, Any]:
        """The moments after `grad`, as they are stored and exactly."""
        exact = rule.average(*self.decode_pair(stored), grad)
        return self.encode_pair(exact[0], exact[1], key, stored), exact

    def _for_the_direction(self, stored: Moments, exact: Any) -> tuple[jax.Array, jax.Array]:
        """The moments as they are stored, which keeps the exact ones out of memory."""
        first, second = map(rounding.straight_through, exact, self.decode_pair(stored))
        return first, second

    def step_pair(
        self,
        stored: Moments,
        grad: jax.Array,
        rule: AdamRule,
        bias_corrections: jax.Array,
        key: Key,
        run: jax.Array | None,
        row_norms: jax.Array | None,
    ) -> tuple[Moments, jax.Array]:
        """The moments after `grad` if `run`, or else the old ones; and Adam's direction.

        `row_norms` are those of `grad` along its last axis, if someone has measured them.
        """
        grad = placed_like(upcast(grad).astype(self.compute_dtype), stored.first)
        new, exact = self._advance_pair(stored, grad, rule, key)
        stored = select(run, new, stored)
        first, second = self._for_the_direction(stored, exact)
        return stored, rule.direction(
            first, rule.root(second, bias_corrections), grad, bias_corrections
        )


@functools.lru_cache(maxsize=1024)
def _stored_shapes(storage: MomentFormat, shape: tuple[int, ...]) -> Moments:
    return jax.eval_shape(storage.zeros_pair, jax.ShapeDtypeStruct(shape, jnp.float32))


class MomentumFormat(MomentFormat):
    """One that can store a signed momentum alone too, for Lion and Muon."""

    @abc.abstractmethod
    def zeros(self, like: jax.Array) -> Momentum: ...

    @abc.abstractmethod
    def encode(self, momentum: jax.Array, key: Key, like: Momentum) -> Momentum: ...

    @abc.abstractmethod
    def decode(self, stored: Momentum) -> jax.Array: ...

    def advance(
        self, stored: Momentum, grad: jax.Array, rule: Callable, key: Key
    ) -> tuple[Momentum, jax.Array]:
        """`rule(momentum, grad)`, with the first of its results, the new momentum, encoded."""
        new, direction = rule(self.decode(stored), grad)
        return self.encode(new, key, stored), direction


@dataclasses.dataclass(frozen=True)
class Floats(MomentumFormat):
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
        noise = noise_like(x, key, Rounding.SECOND_MOMENT if index else Rounding.FIRST_MOMENT)
        return rounding.stochastic(x.astype(jnp.float32), dtype, noise)

    def zeros(self, like: jax.Array) -> Momentum:
        return Momentum(jnp.zeros_like(like, self.dtypes[0]), None)

    def encode(self, momentum: jax.Array, key: Key, like: Momentum) -> Momentum:
        return Momentum(self._rounded(momentum, 0, key), None)

    def decode(self, stored: Momentum) -> jax.Array:
        return stored.values.astype(self.compute_dtype)

    def zeros_pair(self, like: jax.Array) -> Moments:
        first, second = (jnp.zeros_like(like, dtype) for dtype in self.dtypes)
        return Moments(first, second, None)

    def encode_pair(self, first: jax.Array, second: jax.Array, key: Key, like: Moments) -> Moments:
        return Moments(self._rounded(first, 0, key), self._rounded(second, 1, key), None)

    def decode_pair(self, stored: Moments) -> tuple[jax.Array, jax.Array]:
        first, second = (
            x.astype(compute_dtype(dtype)) for x, dtype in zip(stored[:2], self.dtypes)
        )
        return first, second
