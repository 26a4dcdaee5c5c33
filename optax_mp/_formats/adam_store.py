"""Adam's state, and the way between it and each leaf's plain moments."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_mp._core import checks
from optax_mp._core.fields import as_field, as_tree_field, field_entries, unboxed
from optax_mp._core.platforms import fence
from optax_mp._core.sharding import copied_to, varying_like
from optax_mp._core.state_arrays import Kind, Plain, Role, StateArray
from optax_mp._core.trees import Leaves, PyTree, by_path, flatten, path_id, replace
from optax_mp._core.updates import select, trainable
from optax_mp._formats.layout import PACKED, Layout
from optax_mp._formats.layout_options import LayoutOptions
from optax_mp._formats.moment_format import AdamRule, Key, MomentFormat, Moments
from optax_mp._formats.moments import named
from optax_mp._formats.recognition import format_of
from optax_mp._numerics.noise import salt, salted
from optax_mp._numerics.packing import block_owners, pack, unpack, unstack


class Packed(optax.MaskedNode):
    """Marks a leaf whose moments lie in the flat arrays."""

    __slots__ = ()


class LayoutArrays(NamedTuple):
    """The arrays that mean something only under one layout."""

    packed_first: jax.Array | None
    packed_second: jax.Array | None
    joined_at: jax.Array  # for each leaf, the count at which its moments were zero
    grids: dict[str, Any] | None  # by path, the format's statistics


class AdamState(NamedTuple):
    """The state of `scale_by_adam`.

    The one key of `by_layout` is the layout's fingerprint. As part of the tree's structure, it
    makes a mismatch an error in a checkpoint library and at trace time.
    """

    count: jax.Array  # type: ignore[assignment]  # optax's name, though tuple has it too
    first_moments: PyTree
    second_moments: PyTree
    by_layout: dict[str, LayoutArrays]

    def kind(self) -> Kind:
        return Kind.DIRECTION

    def family(self) -> str:
        return "adam"

    def holdings(self) -> list[StateArray]:
        if not field_entries(self.by_layout):
            return []
        (arrays,), storage = self.by_layout.values(), named(_options_of(self)[0])
        first, second = by_path(self.first_moments), by_path(self.second_moments)
        statistics = field_entries(arrays.grids)
        own: dict[str, tuple] = {
            path: (x, second.get(path), statistics.get(path)) for path, x in first.items()
        }
        own |= dict.fromkeys(_packed_paths(self), ())
        packed = arrays.packed_first, arrays.packed_second, statistics.get(PACKED)
        return [
            StateArray(Role.BOOKKEEPING, None, arrays, encoded=True),  # but for what follows
            StateArray(Role.MOMENT, None, packed, encoded=True),
            *(
                StateArray(
                    Role.MOMENT,
                    path,
                    x,
                    True,
                    storage.sharding,
                    by_rows=bool(x) and storage.reads_rows(x[-1]),
                )
                for path, x in own.items()
            ),
        ]

    def to_plain(self, weights: Leaves) -> Plain:
        return Plain(unboxed(self.count), _histories(self, weights))

    def from_plain(self, weights: Leaves, plain: Plain) -> "AdamState":
        return _with_histories(self, weights, *plain)


class History(NamedTuple):
    """One leaf's moments, and the number of steps behind them."""

    first: jax.Array
    second: jax.Array
    age: Any


class _Contents(NamedTuple):
    """A state's arrays, out of their boxes. `PACKED` is the path of the flat arrays."""

    stored: dict[str, Moments]
    formats: dict[str, MomentFormat]
    joined_at: jax.Array
    fingerprint: str


def _as_by_layout(contents: _Contents) -> Any:
    first, second, _ = contents.stored.get(PACKED, (None, None, None))
    grids = {path: m.statistics for path, m in contents.stored.items() if m.statistics is not None}
    arrays = LayoutArrays(first, second, contents.joined_at, grids or None)
    return as_field({contents.fingerprint: arrays} if contents.stored else {})


def fresh(params: PyTree, options: LayoutOptions) -> AdamState:
    leaves = trainable(params)
    places = options.of(leaves)
    stored = {path: places.format_of(path).zeros_pair(leaves[path]) for path in places.own}
    marks = dict.fromkeys(places.packed, Packed())
    first = as_tree_field(params, marks | {path: m.first for path, m in stored.items()})
    seconds = {path: m.second for path, m in stored.items() if m.second is not None}
    second = as_tree_field(params, marks | seconds)
    if places.packed:
        flat = places.format_of(PACKED).zeros_pair(jnp.zeros(places.packed_size))
        stored[PACKED] = varying_like(flat, [leaves[path] for path in places.packed])
    contents = _Contents(stored, {}, jnp.zeros(len(places), jnp.int32), places.fingerprint)
    return AdamState(jnp.zeros((), jnp.int32), first, second, _as_by_layout(contents))


def _packed_paths(state: AdamState) -> list[str]:
    return [path for path, x in flatten(state.first_moments)[0].items() if isinstance(x, Packed)]


def _options_of(state: AdamState) -> tuple[str, int]:
    """The name of a state's format, and its alignment."""
    name, alignment, _ = next(iter(state.by_layout)).rsplit("_", 2)
    return name, int(alignment)


def _layout_of(state: AdamState, weights: Leaves) -> Layout:
    """The layout that `state` was made with, given parameters that include its own."""
    packed = _packed_paths(state)
    mine = {*packed, *by_path(state.first_moments)}
    leaves = {path: x for path, x in weights.items() if path in mine}
    _check_paths(state, leaves)
    return Layout(leaves, packed, *(_options_of(state) if mine else ("float32", 4)))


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
    """Takes a state's arrays out of their boxes.

    It refuses a state that was made for another layout.
    """
    _check_paths(state, places)
    if not places:
        return _Contents({}, {}, jnp.zeros(0, jnp.int32), "")
    fingerprint = _check_fingerprint(state, places)
    arrays = state.by_layout[fingerprint]
    first, second = by_path(state.first_moments), by_path(state.second_moments)
    if places.packed:
        first[PACKED] = unboxed(arrays.packed_first)
        second[PACKED] = unboxed(arrays.packed_second)
    statistics = {p: type(x)(*map(unboxed, x)) for p, x in field_entries(arrays.grids).items()}
    stored = {path: Moments(x, second.get(path), statistics.get(path)) for path, x in first.items()}
    formats = {}
    for path, moments in stored.items():
        # By what is stored, and not by the leaf's shape, which `shard_map` may have cut since init.
        storage = places.format if path == PACKED else places.chosen_for(path)
        formats[path] = format_of(moments, (storage, storage.for_small_leaves))
        for array, dtype in zip(moments[:2], formats[path].dtypes):
            checks.not_downcast(path, array, dtype)
    return _Contents(stored, formats, unboxed(arrays.joined_at), fingerprint)


def _write(state: AdamState, count: jax.Array, contents: _Contents) -> AdamState:
    stored = contents.stored
    first = replace(state.first_moments, {path: m.first for path, m in stored.items()})
    second = replace(state.second_moments, {path: m.second for path, m in stored.items()})
    return AdamState(count, first, second, _as_by_layout(contents))


@functools.partial(jax.jit, static_argnums=0)
def _step_leaf(
    storage: MomentFormat,
    rule: AdamRule,
    stored: Moments,
    grad: jax.Array,
    bias_corrections: jax.Array,
    key: Key,
    run: jax.Array | None,
    row_norms: jax.Array | None,
) -> tuple[Moments, jax.Array]:
    return storage.step_pair(stored, grad, rule, bias_corrections, key, run, row_norms)


def step(
    rule: AdamRule,
    grads: Leaves,
    state: AdamState,
    places: Layout,
    run: jax.Array | None,
    row_norms: Mapping[str, jax.Array],
    step_key: Key,
) -> tuple[Leaves, AdamState]:
    """Each leaf's direction, and the new state if `run`. The packed leaves step as one."""
    contents = _read(state, places)
    count = optax.safe_increment(state.count)
    seed = salt(count) if step_key is None else step_key
    bias_corrections = rule.corrections((count - contents.joined_at).astype(float))

    def step_leaf(path: str, grad: jax.Array, bias_corrections: jax.Array) -> jax.Array:
        storage = contents.formats[path]
        storage.check_fits(path, contents.stored[path])
        key = salted(seed, path_id(path)) if storage.needs_noise else None
        stored, direction = _step_leaf(
            storage,
            rule,
            contents.stored[path],
            grad,
            bias_corrections,
            key,
            run,
            row_norms.get(path),
        )
        contents.stored[path] = stored
        return direction

    is_own = np.array([slot.offset is None for slot in places.values()], bool)
    own_corrections = zip(places.own, unstack(bias_corrections[is_own]))
    directions = {path: step_leaf(path, grads[path], gain) for path, gain in own_corrections}
    if places.packed:
        small = [grads[path] for path in places.packed]
        owners = block_owners([x.size for x in small], places.block)
        # Unfenced, the powers would be taken for each block, not for each leaf.
        flat_corrections = fence(bias_corrections[~is_own], count)[owners].repeat(places.block, 0)
        flat = step_leaf(PACKED, pack(small, places.block, np.dtype(np.float32)), flat_corrections)
        directions.update(zip(places.packed, unpack(flat, small, places.block)))
    return directions, _write(state, select(run, count, state.count), contents)


def _histories(state: AdamState, weights: Leaves) -> dict[str, History]:
    """The plain moments of each leaf of `state`, given parameters that include its own."""
    places = _layout_of(state, weights)
    contents = _read(state, places)
    plain = {path: contents.formats[path].decode_pair(m) for path, m in contents.stored.items()}
    if places.packed:
        like = [weights[path] for path in places.packed]
        parts = [unpack(flat, like, places.block) for flat in plain.pop(PACKED)]
        plain.update(zip(places.packed, zip(*parts)))
    ages = np.asarray(unboxed(state.count) - contents.joined_at)
    return {path: History(*plain[path], age) for path, age in zip(places, ages)}


@functools.partial(jax.jit, static_argnums=0)
def _encoded(storage: MomentFormat, *arguments: Any) -> Moments:
    return storage.encode_pair(*arguments)


def _with_histories(
    state: AdamState, weights: Leaves, count: jax.Array, given: dict[str, History]
) -> AdamState:
    """The inverse of `_histories`, in the layout and on the devices of `state`."""
    places = _layout_of(state, weights)
    contents = _read(state, places)

    def moment(index: int, path: str, like: jax.Array) -> jax.Array:
        if path != PACKED:
            return copied_to(given[path][index], like, cast=False)
        small = [copied_to(given[p][index], like, cast=False) for p in places.packed]
        return pack(small, places.block, np.dtype(np.float32))

    for path, like in contents.stored.items():
        first, second = (moment(index, path, like.first) for index in range(2))
        key = salt(path_id(path))
        contents.stored[path] = _encoded(contents.formats[path], first, second, key, like)
    joined_at = jnp.array([int(count) - int(given[path].age) for path in places], jnp.int32)
    return _write(state, count, contents._replace(joined_at=joined_at))
