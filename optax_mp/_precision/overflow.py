"""The overflow check, and the record that it leaves."""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from optax_mp._core.checks import OTHER_TREE, Number
from optax_mp._core.trees import Leaves, multiply, path_id
from optax_mp._numerics.norms import Norm, leaf_norms, total


class Verdict(NamedTuple):
    overflow: jax.Array
    norm: Norm  # of the unscaled gradients
    culprits: jax.Array  # for each leaf, its `path_id` if it is not finite, and zero otherwise


def _ids(leaves: Leaves) -> np.ndarray:
    return np.array([path_id(path) for path in leaves], np.uint32)


def inspect(
    grads: Leaves,
    reciprocal: Number,
    found_overflow: Number | None,
    axis_name: Hashable | None = None,
) -> Verdict:
    """Reads the scaled gradients once: a finite norm is the finite check."""
    norms = leaf_norms(list(grads.values()))
    root, unit = total(norms)
    norm = Norm(multiply(root, reciprocal), unit)
    overflow = ~jnp.isfinite(norm.value)
    if found_overflow is not None:
        overflow |= jnp.any(jnp.asarray(found_overflow, bool))
    culprits = jnp.where(jnp.isfinite(norms.root), np.uint32(0), _ids(grads))
    culprits = culprits if grads else jnp.zeros(1, jnp.uint32)
    if axis_name is not None:
        overflow = lax.pmax(overflow.astype(jnp.int32), axis_name) > 0
        culprits = lax.pmax(culprits, axis_name)
    return Verdict(overflow, norm, culprits)


def empty_record(leaves: Leaves) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The overflows in all and in a row, and the culprits of the last one."""
    culprits = jnp.zeros(max(len(leaves), 1), jnp.uint32)  # Orbax refuses an empty array
    return jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), culprits


def record_overflow(
    verdict: Verdict, in_all: jax.Array, in_a_row: jax.Array, culprits: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    if culprits.shape != verdict.culprits.shape:
        raise ValueError(
            f"The state was made for {culprits.size} floating leaves, but the gradients have "
            f"{verdict.culprits.size}. {OTHER_TREE}"
        )
    return (
        jnp.where(verdict.overflow, optax.safe_increment(in_all), in_all),
        jnp.where(verdict.overflow, optax.safe_increment(in_a_row), 0),
        jnp.where(verdict.overflow, verdict.culprits, culprits),
    )
