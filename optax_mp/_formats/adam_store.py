"""Adam's state, and the way between it and each leaf's plain moments."""

import functools
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_mp._core import channel, checks
from optax_mp._core.dtypes import widen
from optax_mp._core.fields import as_field, field_entries, unboxed
from optax_mp._core.holdings import Held, Role, each_leaf
from optax_mp._core.platforms import fence
from optax_mp._core.sharding import copied_to, varying_like
from optax_mp._core.trees import Leaves, PyTree, by_path, flatten, mirror, path_id, replace
from optax_mp._core.updates import trainable
from optax_mp._formats.codes import Grid
from optax_mp._formats.layout import PACKED, Layout, LayoutOptions
from optax_mp._formats.moment_format import Averager, Key, MomentFormat, Moments
from optax_mp._numerics.noise import salt
from optax_mp._numerics.packing import block_owners, pack, unpack, unstack


class Packed(optax.MaskedNode):
    """Marks a leaf whose moments lie in the flat arrays."""

    __slots__ = ()


class LayoutArrays(NamedTuple):
    """The arrays that mean something only under one layout."""

    packed_first: jax.Array | None
    packed_second: jax.Array | None
    joined_at: jax.Array  # for each leaf, the count at which its moments were zero
    grids: dict[str, Grid] | None


class AdamState(NamedTuple):
    """The state of `scale_by_adam`.

    The one key of `by_layout` is the layout's fingerprint. As part of the tree's structure, it
    makes a mismatch an error in a checkpoint library and at trace time.
    """

    count: jax.Array  # type: ignore[assignment]  # optax's name, though tuple has it too
    first_moments: PyTree
    second_moments: PyTree
    by_layout: dict[str, LayoutArrays]

    def holdings(self) -> list[Held]:
        held = each_leaf(Role.MOMENT, self.first_moments)
        held += each_leaf(Role.MOMENT, self.second_moments)
        for arrays in field_entries(self.by_layout).values():
            held.append(Held(Role.MOMENT, None, (arrays.packed_first, arrays.packed_second)))
            held.append(Held(Role.BOOKKEEPING, None, arrays.joined_at))
            for path, grid in field_entries(arrays.grids).items():
                held.append(Held(Role.MOMENT, None if path == PACKED else path, grid))
        return held


class Rule(Averager, Protocol):
    """An optimizer's maths, as a pytree. `gains` has what `corrections` gave on its last axis."""

    def corrections(self, ages: jax.Array) -> jax.Array: ...

    def direction(
        self, first: jax.Array, second: jax.Array, grad: jax.Array, gains: jax.Array
    ) -> jax.Array: ...


class History(NamedTuple):
    """One leaf's moments, and the number of steps behind them."""

    first: jax.Array
    second: jax.Array
    age: Any


class _Contents(NamedTuple):
    """A state's arrays, out of their boxes. `PACKED` is the path of the flat arrays."""

    stored: dict[str, Moments]
    joined_at: jax.Array
    fingerprint: str


def _as_by_layout(contents: _Contents) -> Any:
    first, second, _ = contents.stored.get(PACKED, (None, None, None))
    grids = {path: m.grid for path, m in contents.stored.items() if m.grid is not None}
    arrays = LayoutArrays(first, second, contents.joined_at, grids or None)
    return as_field({contents.fingerprint: arrays} if contents.stored else {})


def fresh(params: PyTree, options: LayoutOptions) -> AdamState:
    leaves = trainable(params)
    places = options.of(leaves)
    stored = {path: places.format_of(path).zeros_pair(leaves[path]) for path in places.own}
    marks = dict.fromkeys(places.packed, Packed())
    first = mirror(params, marks | {path: m.first for path, m in stored.items()})
    second = mirror(params, marks | {path: m.second for path, m in stored.items()})
    if places.packed:
        flat = places.format.zeros_pair(jnp.zeros(places.packed_size))
        stored[PACKED] = varying_like(flat, [leaves[path] for path in places.packed])
    contents = _Contents(stored, jnp.zeros(len(places), jnp.int32), places.fingerprint)
    return AdamState(jnp.zeros((), jnp.int32), first, second, _as_by_layout(contents))


def _packed_paths(state: AdamState) -> list[str]:
    return [path for path, x in flatten(state.first_moments)[0].items() if isinstance(x, Packed)]


def _layout_of(state: AdamState, weights: Leaves) -> Layout:
    """The layout that `state` was made with, given parameters that include its own."""
    packed = _packed_paths(state)
    mine = {*packed, *by_path(state.first_moments)}
    leaves = {path: x for path, x in weights.items() if path in mine}
    _check_paths(state, leaves)
    name, alignment, _ = next(iter(state.by_layout)).rsplit("_", 2) if mine else ("float32", 4, "")
    return Layout(leaves, packed, name, int(alignment))


def _check_paths(state: AdamState, leaves: Any) -> None:
    # The state doesn't know the shapes of packed leaves; its fingerprint covers them.
    known = {path: leaves.get(path, np.zeros(())) for path in _packed_paths(state)}
    known |= by_path(state.first_moments)
    checks.same_leaves("the parameters", leaves, "Adam's state", known, checks.OTHER_TREE)


def _check_fingerprint(state: AdamState, places: Layout) -> str:
    (saved,) = state.by_layout
    # With nothing packed the hash adds nothing to `_check_paths`, and under `shard_map` it is of
    # other shapes than the shards'.
    unpacked = not places.packed and not _packed_paths(state)
    same_options = saved.rpartition("_")[0] == places.fingerprint.rpartition("_")[0]
    if saved == places.fingerprint or (unpacked and same_options):
        return saved
    suspects = (places.packed or _packed_paths(state))[:5]
    shapes = f", or the shape of a packed leaf, such as one of {suspects}" if suspects else ""
    remedy = checks.OTHER_TREE
    if jax.sharding.get_abstract_mesh().manual_axes:
        remedy = "Packed leaves can't be cut by shard_map: pass pack_below=0, or call init inside."
    raise ValueError(
        f"Adam's state has the layout {saved}, but these parameters have {places.fingerprint}: "
        f"moments, mu_dtype, pack_below or alignment differ{shapes}. {remedy}"
    )


def _read(state: AdamState, places: Layout) -> _Contents:
    """Refuses a state that was made for another layout."""
    _check_paths(state, places)
    if not places:
        return _Contents({}, jnp.zeros(0, jnp.int32), "")
    fingerprint = _check_fingerprint(state, places)
    arrays = state.by_layout[fingerprint]
    first, second = by_path(state.first_moments), by_path(state.second_moments)
    if places.packed:
        first[PACKED] = unboxed(arrays.packed_first)
        second[PACKED] = unboxed(arrays.packed_second)
    grids = {path: Grid(*map(unboxed, grid)) for path, grid in field_entries(arrays.grids).items()}
    stored = {path: Moments(first[path], second[path], grids.get(path)) for path in first}
    for path, moments in stored.items():
        for array, dtype in zip(moments[:2], places.format_of(path).dtypes):
            checks.not_narrowed(path, array, dtype)
    return _Contents(stored, unboxed(arrays.joined_at), fingerprint)


def _write(state: AdamState, count: jax.Array, contents: _Contents) -> AdamState:
    stored = contents.stored
    first = replace(state.first_moments, {path: m.first for path, m in stored.items()})
    second = replace(state.second_moments, {path: m.second for path, m in stored.items()})
    return AdamState(count, first, second, _as_by_layout(contents))


@functools.partial(jax.jit, static_argnums=0)
def _step_leaf(
    form: MomentFormat,
    rule: Rule,
    stored: Moments,
    grad: jax.Array,
    gains: jax.Array,
    key: Key,
    run: jax.Array | None,
) -> tuple[Moments, jax.Array]:
    stored, first, second = form.advance_pair(stored, grad, rule, key, run)
    return stored, rule.direction(first, second, widen(grad).astype(first.dtype), gains)


def step(rule: Rule, grads: Leaves, state: AdamState, places: Layout) -> tuple[Leaves, AdamState]:
    """Each leaf's direction, and the new state. The packed leaves step as one."""
    contents = _read(state, places)
    count = optax.safe_increment(state.count)
    gains = rule.corrections((count - contents.joined_at).astype(float))
    run = channel.will_run(state.count)

    def step_leaf(path: str, grad: jax.Array, gains: jax.Array) -> jax.Array:
        form = places.format_of(path)
        key = salt(count, path_id(path)) if form.needs_noise else None
        stored, direction = _step_leaf(form, rule, contents.stored[path], grad, gains, key, run)
        contents.stored[path] = stored
        return direction

    is_own = np.array([slot.offset is None for slot in places.values()], bool)
    own_gains = zip(places.own, unstack(gains[is_own]))
    directions = {path: step_leaf(path, grads[path], gain) for path, gain in own_gains}
    if places.packed:
        small = [grads[path] for path in places.packed]
        owners = block_owners([x.size for x in small], places.block)
        # Unfenced, the powers would be taken for each block, not for each leaf.
        flat_gains = fence(gains[~is_own], count)[owners].repeat(places.block, 0)
        flat = step_leaf(PACKED, pack(small, places.block, np.dtype(np.float32)), flat_gains)
        directions.update(zip(places.packed, unpack(flat, small, places.block)))
    if run is not None:
        channel.settle(contents.stored)
    return directions, _write(state, count, contents)


def histories(state: AdamState, weights: Leaves) -> dict[str, History]:
    """The plain moments of each leaf of `state`, given parameters that include its own."""
    places = _layout_of(state, weights)
    contents = _read(state, places)
    plain = {path: places.format_of(path).decode_pair(m) for path, m in contents.stored.items()}
    if places.packed:
        like = [weights[path] for path in places.packed]
        parts = [unpack(flat, like, places.block) for flat in plain.pop(PACKED)]
        plain.update(zip(places.packed, zip(*parts)))
    ages = np.asarray(unboxed(state.count) - contents.joined_at)
    return {path: History(*plain[path], age) for path, age in zip(places, ages)}


def with_histories(
    state: AdamState, weights: Leaves, count: jax.Array, given: dict[str, History]
) -> AdamState:
    """The inverse of `histories`, in the layout and on the devices of `state`."""
    places = _layout_of(state, weights)
    contents = _read(state, places)

    def moment(index: int, path: str, like: jax.Array) -> jax.Array:
        if path != PACKED:
            return copied_to(given[path][index], like, cast=False)
        small = [copied_to(given[p][index], like, cast=False) for p in places.packed]
        return pack(small, places.block, np.dtype(np.float32))

    for path, like in contents.stored.items():
        first, second = (moment(index, path, like.first) for index in range(2))
        encode = jax.jit(places.format_of(path).encode_pair)
        contents.stored[path] = encode(first, second, salt(path_id(path)), like)
    joined_at = jnp.array([int(count) - int(given[path].age) for path in places], jnp.int32)
    return _write(state, count, contents._replace(joined_at=joined_at))
