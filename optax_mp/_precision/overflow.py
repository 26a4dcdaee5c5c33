"""The overflow check, and the record that it leaves."""

from collections.abc import Collection, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from optax_mp._core.checks import OTHER_TREE, Number
from optax_mp._core.dtypes import multiply, upcast
from optax_mp._core.trees import Leaves, path_id
from optax_mp._numerics.norms import Norm, leaf_norms, row_norms, total


class Verdict(NamedTuple):
    overflow: jax.Array
    norm: Norm  # of the unscaled gradients
    nonfinite_leaves: jax.Array  # for each leaf, its `path_id` if it is not finite, or else zero
    row_norms: Leaves  # of the unscaled gradients that were measured `by_rows`


class Call(NamedTuple):
    """Whether one call of `update` counts, or is skipped. A call of weight 0 does neither."""

    counts: jax.Array
    skipped: jax.Array
    moves_scale: jax.Array | None  # None if it always does


class Record(NamedTuple):
    """The skips in all and in a row, and the leaves at fault in the last one."""

    total: jax.Array
    in_a_row: jax.Array
    nonfinite_leaves: jax.Array


def raised(flag: Number | None, axis_name: Hashable | None = None) -> jax.Array:
    """Whether any element of `flag` is true, on any device of the axis."""
    if flag is None:
        return jnp.zeros((), bool)
    here = jnp.any(jnp.asarray(flag, bool))
    return here if axis_name is None else lax.pmax(here.astype(jnp.int32), axis_name) > 0


def _ids(leaves: Leaves) -> np.ndarray:
    return np.array([path_id(path) for path in leaves], np.uint32)


def inspect(
    grads: Leaves,
    reciprocal: Number,
    found_overflow: Number | None,
    axis_name: Hashable | None = None,
    weight: jax.Array | None = None,
    by_rows: Collection[str | None] = (),
) -> Verdict:
    """Reads the scaled gradients once: a finite norm is the finite check.

    The norm of a leaf in `by_rows` is that of its rows' norms, which the optimizer needs too.
    """
    rows = {
        path: row_norms(x).value
        for path, x in grads.items()
        if path in by_rows and x.dtype.itemsize <= 4
    }
    norms = leaf_norms([rows.get(path, x) for path, x in grads.items()])
    if weight is not None and axis_name is not None:
        # A mean over no tokens is NaN, and must not make the devices that have some skip.
        norms = norms._replace(root=jnp.where(weight == 0, 0, norms.root))
    root, scale = total(norms)
    norm = Norm(multiply(root, reciprocal), scale)
    overflow = raised(~jnp.isfinite(norm.value) | raised(found_overflow), axis_name)
    rows = {path: multiply(x, reciprocal) for path, x in rows.items()}
    return Verdict(overflow, norm, _at_fault(grads, jnp.isfinite(norms.root), axis_name), rows)


def _at_fault(grads: Leaves, is_finite: jax.Array, axis_name: Hashable | None) -> jax.Array:
    ids = jnp.where(is_finite, np.uint32(0), _ids(grads)) if grads else jnp.zeros(1, jnp.uint32)
    return ids if axis_name is None else lax.pmax(ids, axis_name)


def zero_nonfinite(grads: Leaves, axis_name: Hashable | None) -> tuple[Leaves, jax.Array]:
    """The gradients in 32 bits with zeros for each inf and NaN, and the leaves that had some."""
    grads = {path: upcast(x) for path, x in grads.items()}
    is_finite = jnp.array([jnp.isfinite(x).all() for x in grads.values()], bool)
    zeroed = {path: jnp.where(jnp.isfinite(x), x, 0) for path, x in grads.items()}
    return zeroed, _at_fault(grads, is_finite, axis_name)


def judge(
    verdict: Verdict,
    skip_step: Number | None = None,
    weight: jax.Array | None = None,
    axis_name: Hashable | None = None,
) -> Call:
    if skip_step is None and weight is None:
        return Call(~verdict.overflow, verdict.overflow, None)
    refused = raised(skip_step, axis_name)
    judged = ~refused
    if weight is not None:
        refused |= raised(~jnp.isfinite(weight) | (weight < 0), axis_name)
        judged = ~refused & raised(weight > 0, axis_name)
    return Call(judged & ~verdict.overflow, refused | (judged & verdict.overflow), judged)


def reported_norm(verdict: Verdict, axis_name: Hashable | None) -> jax.Array:
    """The greatest norm on the axis, in float32. It is not finite after an overflow."""
    norm = verdict.norm.value.astype(jnp.float32)
    if axis_name is not None:
        norm = lax.pmax(lax.stop_gradient(norm), axis_name)
    return jnp.where(verdict.overflow & jnp.isfinite(norm), jnp.inf, norm)


def empty_record(leaves: Leaves) -> Record:
    nonfinite_leaves = jnp.zeros(max(len(leaves), 1), jnp.uint32)  # Orbax refuses an empty array
    return Record(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), nonfinite_leaves)


def record(old: Record, verdict: Verdict, call: Call) -> Record:
    if old.nonfinite_leaves.shape != verdict.nonfinite_leaves.shape:
        raise ValueError(
            f"The state was made for {old.nonfinite_leaves.size} floating leaves, but the "
            f"gradients have {verdict.nonfinite_leaves.size}. {OTHER_TREE}"
        )
    in_a_row = jnp.where(call.counts, 0, old.in_a_row)
    return Record(
        jnp.where(call.skipped, optax.safe_increment(old.total), old.total),
        jnp.where(call.skipped, optax.safe_increment(in_a_row), in_a_row),
        jnp.where(call.skipped, verdict.nonfinite_leaves, old.nonfinite_leaves),
    )
