"""The ways to keep a 16-bit weight's float32 value, its master."""

import abc
import functools

import jax
import jax.numpy as jnp
import numpy as np

from optax_mp._core.dtypes import upcast
from optax_mp._core.sharding import placed_like
from optax_mp._core.updates import select
from optax_mp._formats.recognition import format_of
from optax_mp._numerics import rounding
from optax_mp._numerics.noise import Rounding, noise_like

Kept = jax.Array | None  # what a format keeps beside a weight


class MasterFormat(abc.ABC):
    """A step calls `read`, adds the update, and calls `reachable` and then `write`."""

    kept_dtype: np.dtype | None = None
    needs_noise = False

    def for_dtype(self, dtype: np.dtype) -> "MasterFormat":
        """The format for weights of `dtype` when this one is asked for."""
        return self

    def holds(self, stored: Kept) -> bool:
        return str(self.kept_dtype) == str(None if stored is None else stored.dtype)

    @abc.abstractmethod
    def read(self, weight: jax.Array, kept: Kept) -> jax.Array:
        """The master, in float32."""

    def reachable(self, weight: jax.Array, master: jax.Array, key: jax.Array | None) -> jax.Array:
        """The master that the format holds after a step from `weight` towards `master`."""
        return master

    def unmoved(self, weight: jax.Array, kept: Kept) -> jax.Array:
        """What stands for the result of `reachable` when no step is taken."""
        return self.read(weight, kept)

    @abc.abstractmethod
    def write(
        self, master: jax.Array, dtype: np.dtype, kept: Kept = None, ran: jax.Array | None = None
    ) -> tuple[jax.Array, Kept]:
        """The value of the stored weight, as float32, and what to keep beside it.

        If `ran` is false, `master` came from `unmoved`, and `kept` must stay bit for bit.
        """

    def adopt(self, master: jax.Array, weight: jax.Array) -> Kept:
        """What to keep beside `weight` for `master`, which counts only where it rounds to it."""
        best = upcast(weight)
        # The formats break ties differently. One float32 step towards the weight settles a tie.
        for candidate in (jnp.nextafter(master, best), master):
            fits = self.write(candidate, weight.dtype)[0] == upcast(weight)
            best = jnp.where(fits, candidate, best)
        return self.write(best, weight.dtype)[1]

    def start(self, weight: jax.Array) -> Kept:
        """What to keep when the master is the weight itself."""
        return None if self.kept_dtype is None else jnp.zeros_like(weight, self.kept_dtype)


class Full(MasterFormat):
    """Keeps the master. Where the stored weight is no longer its rounding, the weight wins."""

    kept_dtype = np.dtype(np.float32)

    def start(self, weight: jax.Array) -> Kept:
        return upcast(weight)

    def read(self, weight: jax.Array, kept: Kept) -> jax.Array:
        assert kept is not None
        stored = upcast(placed_like(weight, kept))
        return jnp.where(rounding.nearest(kept, weight.dtype) == stored, kept, stored)

    def unmoved(self, weight: jax.Array, kept: Kept) -> jax.Array:
        assert kept is not None
        return kept

    def write(
        self, master: jax.Array, dtype: np.dtype, kept: Kept = None, ran: jax.Array | None = None
    ) -> tuple[jax.Array, Kept]:
        return rounding.nearest(master, dtype), master


class Remainder(MasterFormat):
    """Keeps the 16 bits of the master that a bfloat16 weight lacks."""

    kept_dtype = np.dtype(np.int16)

    def for_dtype(self, dtype: np.dtype) -> MasterFormat:
        return self if dtype == jnp.bfloat16 else FORMATS["full"]

    def read(self, weight: jax.Array, kept: Kept) -> jax.Array:
        assert kept is not None
        return rounding.join(placed_like(weight, kept), kept)

    def reachable(self, weight: jax.Array, master: jax.Array, key: jax.Array | None) -> jax.Array:
        # After a step that cancels 16 bits of the weight, a float32 update can't land on the
        # rounded master. The master goes where it lands, or the remainder would fit no weight.
        start = upcast(placed_like(weight, master))
        # As `write` rounds, in two instructions. It needs no guards where the weight shrinks.
        rounded = rounding.from_bits((rounding.to_bits(master) + 0x8000) & -0x10000)
        landed = start + (rounded - start)
        misses = (jnp.abs(master) < jnp.abs(start)) & (landed != rounded)
        return rounding.straight_through(master, jnp.where(misses, landed, master))

    def write(
        self, master: jax.Array, dtype: np.dtype, kept: Kept = None, ran: jax.Array | None = None
    ) -> tuple[jax.Array, Kept]:
        # The weight follows from the selected remainder, so that a TPU writes both in one pass.
        remainder = select(ran, rounding.low_bits(master), kept)
        return rounding.without(master, remainder), remainder


class Stochastic(MasterFormat):
    """Keeps nothing. Each step is rounded without bias, and the weight is its own master."""

    needs_noise = True

    def read(self, weight: jax.Array, kept: Kept) -> jax.Array:
        return upcast(weight)

    def reachable(self, weight: jax.Array, master: jax.Array, key: jax.Array | None) -> jax.Array:
        assert key is not None
        # The update is taken from it in float32, so a GPU drops this cast.
        noise = noise_like(master, key, Rounding.WEIGHT)
        return rounding.stochastic_value(master, weight.dtype, noise).astype(weight.dtype)

    def unmoved(self, weight: jax.Array, kept: Kept) -> jax.Array:
        return weight

    def write(
        self, master: jax.Array, dtype: np.dtype, kept: Kept = None, ran: jax.Array | None = None
    ) -> tuple[jax.Array, Kept]:
        if master.dtype == dtype:  # `reachable` has rounded it
            return master.astype(jnp.float32), None
        return rounding.nearest(master, dtype), None


FORMATS: dict[str, MasterFormat] = {
    "full": Full(),
    "remainder": Remainder(),
    "stochastic": Stochastic(),
}


def keeping(kept: Kept) -> MasterFormat:
    """The format that keeps such an array."""
    return format_of(kept, FORMATS.values())


@functools.partial(jax.jit, static_argnums=0)
def read(master_format: MasterFormat, weight: jax.Array, kept: Kept) -> jax.Array:
    """`master_format.read`, traced once for each shape."""
    return master_format.read(weight, kept)
