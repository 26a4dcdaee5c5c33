"""Picking each row's label out of its logits, with a derivative that XLA can fuse.

The derivative of a gather is a scatter, which needs the whole gradient of the logits in memory, in
float32, before it is rounded. A select by the label fuses with the softmax's own part of it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_mp._core.sharding import explicit
from optax_mp._programs import jaxprs
from optax_mp._programs.jaxprs import Equation, Program

_LEAST_CLASSES = 1024


def picks_one_of_each_row(gather: Equation) -> bool:
    """Whether the gather is a `take_along_axis` along the last axis of a wide float32 array."""
    (logits, indices), numbers = (x.aval for x in gather.invars), gather.params["dimension_numbers"]
    if logits.dtype != jnp.float32 or not isinstance(logits.size, int) or not logits.ndim:
        return False
    rows = [axis for axis, size in enumerate(logits.shape[:-1]) if size > 1]
    partners = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims))
    is_by_rows = all(axis in partners for axis in rows)
    return (
        logits.shape[-1] >= _LEAST_CLASSES
        and numbers.start_index_map == (logits.ndim - 1,)
        and is_by_rows
        and sorted(rows, key=partners.__getitem__) == rows
        and indices.size == gather.outvars[0].aval.size == logits.size // logits.shape[-1]
    )


def are_picked_in(program: Program) -> bool:
    gathers = (x for x in jaxprs.equations(program) if jaxprs.name(x) == "gather")
    return any(map(picks_one_of_each_row, gathers))


def picked(gather: Equation, logits: jax.Array, indices: jax.Array) -> jax.Array:
    @jax.custom_jvp
    def pick(logits: jax.Array, indices: jax.Array) -> jax.Array:
        return jaxprs.bind(gather, [logits, indices])[0]

    @pick.defjvp
    def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        labels, result = primals[1].reshape(*logits.shape[:-1], 1).astype(jnp.int32), pick(*primals)
        if gather.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
            labels = jnp.clip(labels, 0, logits.shape[-1] - 1)
        is_the_label = lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1) == labels
        return result, jnp.where(is_the_label, tangents[0], 0).sum(-1).reshape(result.shape)

    # On Explicit axes the rows could not be reshaped at will.
    return jaxprs.bind(gather, [logits, indices])[0] if explicit(logits) else pick(logits, indices)
