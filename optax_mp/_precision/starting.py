"""The float32 weights that `cast_and_init` has rounded, for the wrappers that it initializes.

Some optimizers start with a copy of the weights, which should have their low bits too. optax's
`init` takes the parameters and nothing else, so the originals wait here, by their paths.
"""

import contextlib
import contextvars
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from optax_mp._core.dtypes import compute_dtype, is_low_precision, upcast
from optax_mp._core.trees import Leaves

_originals: contextvars.ContextVar[Leaves | None] = contextvars.ContextVar("uncast", default=None)


@contextlib.contextmanager
def cast_from(originals: Leaves) -> Iterator[None]:
    token = _originals.set(originals)
    try:
        yield
    finally:
        _originals.reset(token)


def first_master(path: str, weight: jax.Array) -> jax.Array:
    original = (_originals.get() or {}).get(path)
    if original is None or original.shape != weight.shape or not is_low_precision(weight):
        return upcast(weight)
    return jnp.array(original, compute_dtype(weight.dtype))
