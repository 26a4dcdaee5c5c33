"""Moving a run to other parameters, or to another optimizer's state."""

import collections
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_mp._core import checks, search
from optax_mp._core.sharding import copied_to, on_auto_axes
from optax_mp._core.trees import (
    Leaves,
    PyTree,
    by_path,
    field_entries,
    path_id,
    replace,
    trainable,
    unboxed,
)
from optax_mp._formats import adam_store, codes
from optax_mp._formats import masters as formats
from optax_mp._formats.adam_store import PACKED, AdamState, Moments
from optax_mp._numerics.packing import pack, unpack
from optax_mp._numerics.rounding import salt
from optax_mp._optimizers.muon.links import MuonState, load_momentum
from optax_mp._precision.loss_scales import SCALERS
from optax_mp._precision.master_step import MasterState
from optax_mp._state.weights import master_params

_ADAMS = (AdamState, optax.ScaleByAdamState)
# These describe the old leaves, or need more than a copy.
_NOT_COPIED = ("skipped_leaves", "overflowed_leaves", "masters", "momenta", "momentum_scales")


class _History(NamedTuple):
    """One leaf's Adam moments, and the number of steps behind them."""

    first: jax.Array
    second: jax.Array
    age: Any


def _histories(state: Any, weights: Leaves) -> dict[str, _History]:
    count = unboxed(state.count)
    if not isinstance(state, AdamState):
        second = by_path(state.nu)
        return {path: _History(x, second[path], count) for path, x in trainable(state.mu).items()}
    places = adam_store.layout_of(state, weights)
    stored, joined_at = adam_store.read(state, places)
    moments = {p: on_auto_axes(Moments.decoded, m, like=m[:2]) for p, m in stored.items()}
    if places.packed:
        like = [weights[path] for path in places.packed]
        parts = (unpack(flat, like, places.block) for flat in moments[PACKED])
        moments.update(zip(places.packed, zip(*parts)))
    ages = count - joined_at
    return {path: _History._make((*moments[path], age)) for path, age in zip(places, ages)}


def _refilled(node: Any, filled: Any) -> Any:
    """The arrays of `filled` in the boxes of `node`, and on its devices."""
    leaves, treedef = jax.tree.flatten(node)
    return jax.tree.unflatten(treedef, map(copied_to, jax.tree.leaves(filled), leaves))


def _into_adam(node: Any, count: jax.Array, old: dict[str, _History], weights: Leaves) -> Any:
    known = {path: old.get(path, h) for path, h in _histories(node, weights).items()}
    first, second = ({path: h[i] for path, h in known.items()} for i in range(2))
    if not isinstance(node, AdamState):
        moments = replace(node.mu, first), replace(node.nu, second)
        return _refilled(node, optax.ScaleByAdamState(count, *moments))
    places = adam_store.layout_of(node, weights)
    stored, _ = adam_store.read(node, places)
    for moment in (first, second) if places.packed else ():
        small = [
            copied_to(moment[path], stored[PACKED].first, cast=False) for path in places.packed
        ]
        moment[PACKED] = pack(small, places.block, np.dtype(np.float32))
    for path, like in stored.items():
        pair = [copied_to(moment[path], like.first, cast=False) for moment in (first, second)]
        if like.grid is None:
            stored[path] = Moments(pair[0], pair[1], None)
        else:
            pair, key = [x.astype(jnp.float32) for x in pair], salt(path_id(path))
            stored[path] = Moments(*on_auto_axes(codes.encode_moments, *pair, key, like=(*like,)))
    joined_at = jnp.array([int(count) - int(history.age) for history in known.values()], jnp.int32)
    return _refilled(node, adam_store.write(node._replace(count=count), places, stored, joined_at))


def _momenta(state: MuonState) -> Leaves:
    scales = by_path(field_entries(state.momentum_scales))
    return {path: load_momentum(x, scales.get(path)) for path, x in by_path(state.momenta).items()}


def _into_muon(node: MuonState, old: Leaves) -> MuonState:
    stored, scales = by_path(node.momenta), by_path(field_entries(node.momentum_scales))
    for path in stored.keys() & old.keys():
        momentum = copied_to(old[path], stored[path], cast=False)
        if path in scales:
            like, key = (stored[path], scales[path]), salt(path_id(path))
            momentum, scales[path] = on_auto_axes(codes.encode_signed, momentum, key, like=like)
        stored[path] = momentum
    momenta, scales = replace(node.momenta, stored), replace(node.momentum_scales, scales)
    return _refilled(node, node._replace(momenta=momenta, momentum_scales=scales))


def _into_masters(node: MasterState, old: Leaves, weights: Leaves) -> MasterState:
    kept = by_path(node.masters)
    narrow = {path: x for path, x in weights.items() if path in kept}
    checks.same_leaves("new_params", narrow, "new_state", kept, "Make new_state from new_params.")
    for path in kept.keys() & old.keys():
        master = copied_to(old[path].astype(jnp.float32), weights[path], cast=False)
        kept[path] = copied_to(formats.adopt(master, weights[path], kept[path].dtype), kept[path])
    return node._replace(masters=replace(node.masters, kept))


def _copy_fields(node: Any, source: Any) -> Any:
    """`node` with those arrays of `source` that match by path and shape, nested states aside."""
    fields = {name: x for name, x in source._asdict().items() if name not in _NOT_COPIED}
    is_state = search.is_link_state
    old = by_path(jax.tree.map(lambda x: None if is_state(x) else x, fields, is_leaf=is_state))
    matching = {
        path: copied_to(old[path], x)
        for path, x in by_path(node).items()
        if path in old and np.shape(old[path]) == np.shape(x)
    }
    return replace(node, matching)


def _family(node: Any) -> Any:
    return next((kinds for kinds in (_ADAMS, SCALERS) if isinstance(node, kinds)), type(node))


def carry_over(old_state: Any, old_params: PyTree, new_state: Any, new_params: PyTree) -> Any:
    """`new_state`, with all that it can take from `old_state`. It runs outside `jit`.

    That is the loss scale, the counts and schedules, and the masters and moments of every leaf
    whose path and shape still match. The two may differ in `master`, `moments` and packing, and
    either may be the state of `optax.adamw`. In this package's Adam, a new leaf then steps as it
    would under a fresh optimizer.

    Args:
        old_state: The state so far, or a `TrainState` or `nnx.Optimizer` that holds it.
        old_params: The parameters that belong to it.
        new_state: A fresh state of the new optimizer, made from `new_params`.
        new_params: The parameters from now on. A master is taken over only where the new weight
            is still its rounding.

    Example:
        >>> tx, old = omp.adamw(0.1), {"body": jnp.ones(2)}
        >>> _, state = tx.update(old, tx.init(old), old)
        >>> new = old | {"adapter": jnp.zeros(3)}
        >>> print(optax.tree.get(omp.carry_over(state, old, tx.init(new), new), "count"))
        1
    """
    links = list(search.walk(search.optimizer_state(old_state)))
    search.optimizer_state(new_state)
    old_weights, weights = trainable(old_params), trainable(new_params)
    same = {p for p, x in old_weights.items() if p in weights and weights[p].shape == x.shape}
    seen: collections.Counter = collections.Counter()

    def surviving(values: dict[str, Any]) -> dict[str, Any]:
        return {path: x for path, x in values.items() if path in same}

    masters = surviving(trainable(master_params(old_state, old_params)))

    def carry(labels: tuple, node: Any) -> Any:
        # The counterpart is the link of the same kind and rank, in the same group if there is one.
        kin = [(group, old) for group, old in links if _family(old) == _family(node)]
        near = [old for group, old in kin if group == labels] or [old for _, old in kin]
        rank = seen[labels, _family(node)]
        seen[labels, _family(node)] += 1
        if isinstance(node, MasterState):
            node = _into_masters(node, masters, weights)
        if not near:
            return node
        source = near[min(rank, len(near) - 1)]
        sources = [*(old for _, old in kin if old is not source), source]  # a leaf may change group
        if isinstance(node, _ADAMS):
            histories = {p: h for old in sources for p, h in _histories(old, old_weights).items()}
            return _into_adam(node, unboxed(source.count), surviving(histories), weights)
        if isinstance(node, MuonState):
            momenta = {path: x for old in sources for path, x in _momenta(old).items()}
            node = _into_muon(node, surviving(momenta))
        return _copy_fields(node, source)

    return search.map_links(carry, new_state)
