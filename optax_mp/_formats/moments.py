"""The ways to store an optimizer's moments: one signed momentum, or Adam's pair."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from optax_mp._core import checks
from optax_mp._core.platforms import anew
from optax_mp._core.sharding import on_auto_axes, placed_like, zeros_beside
from optax_mp._core.trees import real_dtype, select, wide_dtype, widen
from optax_mp._formats import codes
from optax_mp._formats.groups import Groups
from optax_mp._numerics import rounding
from optax_mp._numerics.noise import noise_like

Key = jax.Array | None  # seeds the rounding of a format that `needs_noise`
_LARGEST_ROOT = 1e19  # its square is a finite float32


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


@dataclasses.dataclass(frozen=True)
class Int8(MomentFormat):
    """8-bit codes, with a grid for each group.

    A step reads the codes and the gradient twice: to fit the grids, and to code the new moments.
    That moves fewer bytes than keeping the new moments in float32 in between.
    """

    name: str
    down_columns: bool
    dtypes = np.dtype(np.int8), np.dtype(np.uint8)
    needs_noise = True
    has_scales = True

    def _groups(self, x: jax.Array) -> Groups:
        return Groups.of(x.shape, self.down_columns)

    def pair_bytes(self, shape: tuple[int, ...]) -> tuple[int, int]:
        each = math.prod(shape) + 4 * math.prod(Groups.of(shape, self.down_columns).grid_shape)
        return each, each

    def zeros(self, like: jax.Array) -> Momentum:
        scale = zeros_beside(like, self._groups(like).grid_shape, jnp.float32)
        return Momentum(jnp.zeros_like(like, jnp.int8), scale)

    def holds(self, stored: Momentum) -> bool:
        return (
            stored.scale is not None
            and stored.scale.shape == self._groups(stored.values).grid_shape
        )

    def _encode(self, momentum: jax.Array, scale: jax.Array, key: Any) -> Momentum:
        return Momentum(
            codes.encode_signed(self._groups(momentum).spread, momentum, scale, key), scale
        )

    def encode(self, momentum: jax.Array, key: Key, like: Momentum) -> Momentum:
        def encode(momentum: jax.Array, key: Key) -> Momentum:
            groups = self._groups(momentum)
            return self._encode(momentum, codes.fit_scale(groups, groups.cut(momentum)), key)

        return on_auto_axes(encode, momentum.astype(jnp.float32), key, like=like)

    def decode(self, stored: Momentum) -> jax.Array:
        decode = functools.partial(codes.decode_signed, self._groups(stored.values).spread)
        return on_auto_axes(decode, *stored, like=stored.values)

    def advance(
        self, stored: Momentum, grad: jax.Array, rule: Callable, key: Key
    ) -> tuple[Momentum, jax.Array]:
        def advance(stored: Any, grad: jax.Array, rule: Callable, key: Key) -> Any:
            groups = self._groups(grad)
            old = codes.decode_signed(groups.beside, groups.cut(stored.values), anew(stored.scale))
            scale = codes.fit_scale(groups, rule(old, groups.cut(grad))[0])
            new, direction = rule(self.decode(stored), grad)
            return self._encode(new, scale, key), direction

        return on_auto_axes(advance, stored, grad, rule, key, like=(stored, grad))

    def zeros_pair(self, like: jax.Array) -> Moments:
        shape = self._groups(like).grid_shape
        grid = (zeros_beside(like, shape, dtype) for dtype in (jnp.float32, jnp.int16, jnp.int16))
        first, second = (jnp.zeros_like(like, dtype) for dtype in self.dtypes)
        return Moments(first, second, codes.Grid(*grid))

    def _encode_pair(self, pair: Any, grid: codes.Grid, key: Any) -> Moments:
        first, second = pair
        return Moments(
            *codes.encode_moments(self._groups(first).spread, first, second, grid, key), grid
        )

    def encode_pair(self, first: jax.Array, second: jax.Array, key: Key, like: Moments) -> Moments:
        def encode(pair: Any, key: Key, old: codes.Grid) -> Moments:
            groups = self._groups(first)
            grid = codes.first_grid(groups, groups.cut(pair[0]), groups.cut(pair[1]), old)
            return self._encode_pair(pair, grid, key)

        pair = first.astype(jnp.float32), second.astype(jnp.float32)
        return on_auto_axes(encode, pair, key, like.grid, like=like)

    def decode_pair(self, stored: Moments) -> tuple[jax.Array, jax.Array]:
        decode = functools.partial(codes.decode_moments, self._groups(stored.first).spread)
        return on_auto_axes(decode, *stored, like=stored[:2])

    def _advance_pair(
        self, stored: Moments, grad: jax.Array, rule: Averager, key: Key
    ) -> tuple[Moments, Any]:
        def advance(stored: Any, grad: jax.Array, rule: Averager, key: Key) -> Any:
            def average(first: jax.Array, second: jax.Array, grad: jax.Array) -> Any:
                # An infinite second moment would take the codes of its whole group with it.
                bounded = jnp.clip(grad, -_LARGEST_ROOT, _LARGEST_ROOT)
                return rule.average(first, second, jnp.where(jnp.isinf(grad), grad, bounded))

            groups = self._groups(grad)
            first, second, cut_grad = map(groups.cut, (stored.first, stored.second, grad))
            grid = codes.next_grid(groups, first, second, stored.grid, cut_grad, average)
            exact = average(*self.decode_pair(stored), grad)
            return self._encode_pair(exact, grid, key), exact

        return on_auto_axes(advance, stored, grad, rule, key, like=(stored, (grad, grad)))


def _floats(name: str, first: Any, second: Any) -> Floats:
    return Floats(name, (np.dtype(first), np.dtype(second)))


FORMATS: dict[str, MomentFormat] = {
    form.name: form
    for form in (
        _floats("float32", jnp.float32, jnp.float32),
        _floats("bfloat16", jnp.bfloat16, jnp.bfloat16),
        Int8("int8", down_columns=False),
        Int8("int8_columns", down_columns=True),
    )
}
# What `mu_dtype` chooses: a narrow first moment beside a float32 second one.
_BY_MU_DTYPE: dict[str, MomentFormat] = {
    dtype: _floats(f"mu-{dtype}", dtype, jnp.float32) for dtype in ("bfloat16", "float16")
}


def chosen(moments: str, mu_dtype: Any = None) -> MomentFormat:
    """The format that these arguments ask for."""
    form = FORMATS[checks.choice("moments", moments, FORMATS)]
    if mu_dtype is None or (dtype := checks.float_dtype("mu_dtype", mu_dtype)) == form.dtypes[0]:
        return form
    if moments != "float32" or dtype.name not in _BY_MU_DTYPE:
        raise ValueError(
            f"mu_dtype={dtype.name} can't go with moments={moments!r}. It may be float32, bfloat16 "
            "or float16 beside moments='float32'; the other formats set both moments themselves."
        )
    return _BY_MU_DTYPE[dtype.name]


def named(name: str) -> MomentFormat:
    """The format whose `name` a state has recorded."""
    return next(form for form in (*FORMATS.values(), *_BY_MU_DTYPE.values()) if form.name == name)


def format_of(stored: Momentum) -> MomentFormat:
    """The format of a saved momentum."""
    dtype = stored.values.dtype
    known = (form for form in FORMATS.values() if form.holds(stored))
    return next(known, Floats("float32", (dtype, dtype)))
