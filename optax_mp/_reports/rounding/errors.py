"""How far one run is from float32's: each result and each gradient on its own."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_mp._numerics.norms import axis_norms

_CHANGED = 2.0**-16  # a relative change that is beyond float32's own rounding
# A masked element is one that no rounding changes: above the first size, and the second times any
# that it does.
_LEAST_MASK, _MASK_RATIO = 1e3, 100
_NOISE = 0.1  # a gradient that float32's own rounding moves this far is zero on paper

Outcome = dict[str, jax.Array]  # by name: "the result", "the gradient of dense/kernel"
GRADIENT = "the gradient of "


class Error(NamedTuple):
    size: float
    where: str


@jax.jit
def _largest_live(actual: jax.Array, expected: jax.Array) -> jax.Array:
    changed = ~(jnp.abs(actual - expected) <= _CHANGED * jnp.abs(expected)) & (actual != expected)
    changed &= jnp.isfinite(expected)
    largest = jnp.max(jnp.abs(expected), where=changed, initial=0)
    return jnp.maximum(_MASK_RATIO * largest, _LEAST_MASK)


@jax.jit
def _norms(actual: Outcome, expected: Outcome, limits: Outcome) -> dict[str, jax.Array]:
    """The norms of each difference, and of the live elements."""

    def norm(x: jax.Array) -> jax.Array:
        return axis_norms(x, tuple(range(x.ndim))).value.reshape(())

    def both(name: str, x: jax.Array) -> jax.Array:
        is_live = jnp.abs(x) <= limits.get(name, jnp.inf)
        gap = jnp.where(
            is_live | ~jnp.isfinite(actual[name]) & (actual[name] != x), actual[name] - x, 0
        )
        return jnp.stack([norm(gap), norm(jnp.where(is_live, x, 0))])

    return {name: both(name, x) for name, x in expected.items()}


class Judge:
    """Measures runs against `expected`.

    Masked logits, at -1e9, would hide any error of the others. `all_downcast`, the run that is
    furthest off, tells them apart. And any rounding would be a large share of a gradient that is
    zero on paper, as that of the keys' bias is. `again`, a float32 run that rounds otherwise, finds
    those.
    """

    def __init__(self, expected: Outcome, again: Outcome, all_downcast: Outcome) -> None:
        self._expected = expected
        self._limits = {
            name: _largest_live(all_downcast[name], x)
            for name, x in expected.items()
            if not name.startswith(GRADIENT) and x.size
        }
        self._zero_gradients = {
            name
            for name, (gap, size) in self._measured(again).items()
            if name.startswith(GRADIENT) and gap >= _NOISE * size
        }

    def _measured(self, outcome: Outcome) -> dict[str, list[float]]:
        norms = jax.device_get(_norms(outcome, self._expected, self._limits))
        return {name: pair.tolist() for name, pair in norms.items()}

    def worst(self, outcome: Outcome) -> Error:
        def relative(name: str, gap: float, size: float) -> float:
            if not math.isfinite(gap):
                return math.inf
            if gap == 0 or name in self._zero_gradients:
                return 0.0
            return gap / size if size else math.inf

        errors = [Error(relative(k, *pair), k) for k, pair in self._measured(outcome).items()]
        # Of equal errors, a result's is the cause of a gradient's.
        return max(errors, key=lambda x: (x.size, not x.where.startswith(GRADIENT)))
