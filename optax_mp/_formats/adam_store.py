"""Adam's state, and the way between it and plain arrays."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_mp._core import checks
from optax_mp._core.trees import (
    Leaves,
    PyTree,
    as_field,
    by_path,
    field_entries,
    flatten,
    mirror,
    real_dtype,
    replace,
    trainable,
    unboxed,
)
from optax_mp._formats import codes
from optax_mp._formats.layout import Layout

PACKED = "<packed>"  # stands for a path, where the flat arrays are treated like one more leaf


class Packed(optax.MaskedNode):
    """Marks a leaf whose moments lie in the flat arrays."""

    __slots__ = ()


class LayoutArrays(NamedTuple):
    """The arrays that mean something only under one layout."""

    packed_first: jax.Array | None
    packed_second: jax.Array | None
    joined_at: jax.Array  # for each leaf, the count at which its moments were zero
    grids: dict[str, codes.Grid] | None


class AdamState(NamedTuple):
    """The state of `scale_by_adam`.

    The one key of `by_layout` is the layout's fingerprint. As part of the tree's structure, it
    makes a mismatch an error in a checkpoint library and at trace time.
    """

    count: jax.Array  # type: ignore[assignment]  # optax's name, though tuple has it too
    first_moments: PyTree
    second_moments: PyTree
    by_layout: dict[str, LayoutArrays]


class Moments(NamedTuple):
    """The stored moments of one leaf, or of all packed leaves."""

    first: jax.Array
    second: jax.Array
    grid: codes.Grid | None

    def decoded(self) -> tuple[jax.Array, jax.Array]:
        if self.grid is None:
            return self.first, self.second
        return codes.decode_moments(self.first, self.second, self.grid)


def _zeros(like: jax.Array, dtype: np.dtype, places: Layout) -> Moments:
    if places.quantized(dtype):
        zeros = jnp.zeros_like(like, jnp.int8), jnp.zeros_like(like, jnp.uint8)
        return Moments(*zeros, codes.empty_grid(like))
    return Moments(jnp.zeros_like(like, dtype), jnp.zeros_like(like, real_dtype(dtype)), None)


def _by_layout(places: Layout, stored: dict[str, Moments], joined_at: jax.Array) -> Any:
    first, second, _ = stored.get(PACKED, (None, None, None))
    grids = {path: m.grid for path, m in stored.items() if m.grid is not None}
    arrays = LayoutArrays(first, second, joined_at, grids or None)
    return as_field({places.fingerprint: arrays} if places else {})


def fresh(params: PyTree, places: Layout) -> AdamState:
    own = {path: x for path, x in trainable(params).items() if places[path].offset is None}
    stored = {path: _zeros(x, places[path].dtype, places) for path, x in own.items()}
    marks = dict.fromkeys(places.packed, Packed())
    first = mirror(params, marks | {path: m.first for path, m in stored.items()})
    second = mirror(params, marks | {path: m.second for path, m in stored.items()})
    if places.packed:
        stored[PACKED] = _zeros(jnp.zeros(places.packed_size), np.dtype(np.float32), places)
    by_layout = _by_layout(places, stored, jnp.zeros(len(places), jnp.int32))
    return AdamState(jnp.zeros((), jnp.int32), first, second, by_layout)


def packed_paths(state: AdamState) -> list[str]:
    return [path for path, x in flatten(state.first_moments)[0].items() if isinstance(x, Packed)]


def layout_of(state: AdamState, leaves: Leaves) -> Layout:
    """The layout that `state` was made with, given parameters that include its own."""
    packed, own = packed_paths(state), by_path(state.first_moments)
    mine = {*packed, *own}
    kept = {path: x for path, x in leaves.items() if path in mine}
    _check_paths(state, kept)
    moments, alignment, _ = next(iter(state.by_layout)).split("_") if mine else ("float32", 4, "")
    return Layout(kept, packed, moments, int(alignment))


def _check_paths(state: AdamState, leaves: Any) -> None:
    # The state doesn't know the shapes of packed leaves; its fingerprint covers them.
    known = {path: leaves.get(path, np.zeros(())) for path in packed_paths(state)}
    known |= by_path(state.first_moments)
    checks.same_leaves("the parameters", leaves, "Adam's state", known, checks.OTHER_TREE)


def read(state: AdamState, places: Layout) -> tuple[dict[str, Moments], jax.Array]:
    """The stored moments by path, and `joined_at`. Refuses a state made for another layout."""
    _check_paths(state, places)
    if not places:
        return {}, jnp.zeros(0, jnp.int32)
    if places.fingerprint not in state.by_layout:
        raise ValueError(
            f"Adam's state has the layout {next(iter(state.by_layout))}, but these parameters "
            f"have {places.fingerprint}: moments, pack_below or alignment differ, or the shape "
            f"of a packed leaf, such as one of {places.packed[:5]}. {checks.OTHER_TREE}"
        )
    arrays = state.by_layout[places.fingerprint]
    first, second = by_path(state.first_moments), by_path(state.second_moments)
    if places.packed:
        first[PACKED], second[PACKED] = unboxed(arrays.packed_first), unboxed(arrays.packed_second)
    grids = {p: codes.Grid(*map(unboxed, grid)) for p, grid in field_entries(arrays.grids).items()}
    stored = {path: Moments(first[path], second[path], grids.get(path)) for path in first}
    return stored, unboxed(arrays.joined_at)


def write(
    state: AdamState, places: Layout, stored: dict[str, Moments], joined_at: jax.Array
) -> AdamState:
    return state._replace(
        first_moments=replace(state.first_moments, {p: m.first for p, m in stored.items()}),
        second_moments=replace(state.second_moments, {p: m.second for p, m in stored.items()}),
        by_layout=_by_layout(places, stored, joined_at),
    )
