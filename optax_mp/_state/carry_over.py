"""Moving a run to other parameters, or to another optimizer's state."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_mp._core import checks, search
from optax_mp._core.dtypes import is_inexact
from optax_mp._core.fields import unboxed
from optax_mp._core.holdings import Role, holdings
from optax_mp._core.sharding import copied_to, on_device
from optax_mp._core.trees import Leaves, PyTree, by_path, replace
from optax_mp._core.updates import trainable
from optax_mp._formats import adam_store
from optax_mp._formats.adam_store import AdamState, History, LayoutArrays
from optax_mp._formats.codes import Grid
from optax_mp._formats.masters import format_of
from optax_mp._formats.momentum_store import Momenta
from optax_mp._optimizers.average import EmaState
from optax_mp._optimizers.compression import CompressedState, expanded
from optax_mp._optimizers.lion import LionState
from optax_mp._optimizers.muon.links import MuonState
from optax_mp._precision.accumulation import WeightedWindowState, WindowState
from optax_mp._precision.master_step import MasterState
from optax_mp._state import pairing
from optax_mp._state.matching import optimized_part
from optax_mp._state.pairing import ADAMS
from optax_mp._state.weights import masters_of


def _refilled(node: Any, filled: Any) -> Any:
    """The arrays of `filled` in the boxes and dtypes of `node`, and on its devices."""

    def placed(x: Any, like: Any) -> Any:
        return x if x is like or not hasattr(like, "dtype") else copied_to(x, like)

    leaves, treedef = jax.tree.flatten(node)
    return jax.tree.unflatten(treedef, map(placed, jax.tree.leaves(filled), leaves))


def _is_adamax(found: list[History]) -> bool:
    """Adamax keeps the greatest |gradient| in the field where Adam keeps the mean square.

    Its field then bounds the first moment closely, and read as Adam's gives steps far from one.
    """
    bound = step = 0.0
    for first, second, age in found:
        size, second = jnp.abs(first).astype(jnp.float32), second.astype(jnp.float32)
        if not age or not (second > 0).all() or (size > second).any():
            return False
        bound = max(bound, float((size / second).max()))
        correction = (1 - 0.999 ** int(age)) ** 0.5 / (1 - 0.9 ** int(age))
        step = max(step, float((size / jnp.sqrt(second)).max()) * correction)
    return bound > 0.05 and not 0.1 < step < 10


def _histories(state: Any, weights: Leaves) -> dict[str, History]:
    if isinstance(state, AdamState):
        return adam_store.histories(state, weights)
    second, count = by_path(state.nu), unboxed(state.count)
    return {path: History(x, second[path], count) for path, x in trainable(state.mu).items()}


def _check_meaning(path: str, old: Any, new: Any) -> None:
    """Floats can become other floats. A code means something only in its own dtype."""
    old_dtype, new_dtype = (getattr(x, "dtype", np.dtype(type(x))) for x in (old, new))
    if old_dtype == new_dtype or (is_inexact(old) and is_inexact(new)):
        return
    if np.ndim(old) or not np.isclose(old, np.asarray(old).astype(new_dtype)):
        raise ValueError(
            f"The field {path!r} is {old_dtype} in old_state and {new_dtype} in new_state, so the "
            "two optimizers mean different things by it. Go on from a fresh state instead, with "
            "the weights loaded by optax_mp.with_master_params."
        )


@dataclasses.dataclass
class _Carrier:
    """Fills one new link at a time. `sources` are the old links of its family, best last."""

    old_weights: Leaves
    weights: Leaves
    masters: Leaves
    is_link: Callable[[Any], bool]

    def __post_init__(self) -> None:
        shapes = {path: x.shape for path, x in self.weights.items()}
        self.surviving = {p for p, x in self.old_weights.items() if shapes.get(p) == x.shape}
        self.same_tree = len(self.surviving) == len(self.old_weights) == len(self.weights)

    def _survivors(self, values: dict[str, Any]) -> dict[str, Any]:
        return {path: x for path, x in values.items() if path in self.surviving}

    def fill(self, link: Any, counterpart: Any, sources: list[Any]) -> Any:
        if isinstance(link, ADAMS):
            return self._fill_adam(link, counterpart, sources)
        if isinstance(link, EmaState):
            # Without an old average, it starts from the masters.
            average = replace(link.average, self._survivors(self.masters))
            link = _refilled(link, link._replace(average=average))
        done: set[str] = set()
        if isinstance(link, MasterState):
            link, done = self._fill_masters(link), {"masters"}
        if isinstance(link, (MuonState, LionState)):
            link, done = self._fill_momenta(link, sources), {"momenta", "momentum_scales"}
        for source in sources:
            link = self._copy_fields(link, source, done, with_scalars=source is counterpart)
        if isinstance(link, WeightedWindowState) and isinstance(counterpart, WindowState):
            self._refuse_open_window(counterpart)
        return link

    def _refuse_open_window(self, window: WindowState) -> None:
        if unboxed(window.window_calls) and unboxed(window.window_finite):
            raise ValueError(
                "The old state is in the middle of a window whose calls have no weights. Close "
                "it first, with update(..., close_window=True)."
            )

    def _fill_masters(self, link: MasterState) -> MasterState:
        kept = by_path(link.masters)
        narrow = {path: x for path, x in self.weights.items() if path in kept}
        remedy = "Make new_state from new_params."
        checks.same_leaves("new_params", narrow, "new_state", kept, remedy)
        for path in kept.keys() & self.surviving:
            weight = self.weights[path]
            master = copied_to(self.masters[path].astype(jnp.float32), weight, cast=False)
            kept[path] = copied_to(jax.jit(format_of(kept[path]).adopt)(master, weight), kept[path])
        return link._replace(masters=replace(link.masters, kept))

    def _fill_adam(self, link: Any, counterpart: Any, sources: list[Any]) -> Any:
        known = _histories(link, self.weights)
        count = unboxed((link if counterpart is None else counterpart).count)
        for source in sources:
            old = _histories(source, self.old_weights)
            ours_from_theirs = isinstance(link, AdamState) and not isinstance(source, AdamState)
            if ours_from_theirs and _is_adamax(list(old.values())):
                warnings.warn(
                    "The old moments look like Adamax's, which mean something else than Adam's, "
                    "so the new ones start from zero.",
                    stacklevel=2,
                )
                continue
            known |= {path: x for path, x in self._survivors(old).items() if path in known}
        if isinstance(link, AdamState):
            return _refilled(link, adam_store.with_histories(link, self.weights, count, known))
        first = replace(link.mu, {path: x.first for path, x in known.items()})
        second = replace(link.nu, {path: x.second for path, x in known.items()})
        return _refilled(link, optax.ScaleByAdamState(count, first, second))

    def _fill_momenta(self, link: Any, sources: list[Any]) -> Any:
        old: Leaves = {}
        for source in sources:
            old |= self._survivors(Momenta(source.momenta, source.momentum_scales).decoded())
        values, scales = Momenta(link.momenta, link.momentum_scales).with_decoded(old)
        return _refilled(link, link._replace(momenta=values, momentum_scales=scales))

    def _own_arrays(self, link: Any, done: set[str]) -> dict[str, Any]:
        fields = {name: x for name, x in link._asdict().items() if name not in done}
        without_links = jax.tree.map(
            lambda x: None if self.is_link(x) else x, fields, is_leaf=self.is_link
        )
        return by_path(without_links)

    def _copy_fields(self, link: Any, source: Any, done: set[str], with_scalars: bool) -> Any:
        """`link` with the arrays of `source` that it shares by path and shape."""
        old_arrays, held = self._own_arrays(source, done), holdings(link, self.weights)
        copies = {}
        for path, new in self._own_arrays(link, done).items():
            if path in old_arrays and self._continues(path, held.get(id(new)), with_scalars):
                old = old_arrays[path]
                if np.shape(old) == np.shape(new):
                    _check_meaning(path, old, new)
                    copies[path] = copied_to(old, new)
        return replace(link, copies)

    def _continues(self, path: str, held: Any, with_scalars: bool) -> bool:
        if held is None:
            return with_scalars
        if held.owner is not None or held.role is Role.BOOKKEEPING:
            return held.owner in self.surviving
        if with_scalars and not self.same_tree:
            warnings.warn(
                f"The state's {path!r} doesn't show which parameter it belongs to, and the "
                "parameters have changed, so it starts afresh.",
                stacklevel=2,
            )
        return with_scalars and self.same_tree


def _uncompressed(state: PyTree) -> PyTree:
    return search.map_records(lambda x: expanded(x) if isinstance(x, CompressedState) else x, state)


def _checked_state(name: str, state: Any, params: PyTree) -> PyTree:
    """Unlike the other readers this has the parameters, so a state's class may have any name."""
    found = getattr(state, "opt_state", state)
    if search.is_record(found) and by_path(found).keys() != by_path(params).keys():
        return found
    try:
        return search.optimizer_state(found)
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None


def carry_over(old_state: Any, old_params: PyTree, new_state: Any, new_params: PyTree) -> Any:
    """`new_state`, with all that it can take from `old_state`. It runs outside `jit`.

    That is the loss scale, the counts and schedules, and the masters, moments and averages of
    every leaf whose path and shape still match. The two may differ in `master`, `moments` and
    packing, and either may be the state of `optax.adamw`. In this package's Adam, a new leaf then
    steps as it would under a fresh optimizer. The schedule of a new link or group starts at zero.

    Args:
        old_state: The state so far, or a `TrainState` or `nnx.Optimizer` that holds it.
        old_params: The parameters that belong to it.
        new_state: A fresh state of the new optimizer, made from `new_params`.
        new_params: The parameters from now on. A master is taken over only where the new weight
            is still its rounding.

    Examples:
        >>> tx, old = omp.adamw(0.1), {"body": jnp.ones(2)}
        >>> _, state = tx.update(old, tx.init(old), old)
        >>> new = old | {"adapter": jnp.zeros(3)}
        >>> print(optax.tree.get(omp.carry_over(state, old, tx.init(new), new), "count"))
        1
    """
    old = _uncompressed(jax.tree.map(on_device, _checked_state("old_state", old_state, old_params)))
    new = _checked_state("new_state", new_state, new_params)
    old_weights = trainable(optimized_part(old, old_params))
    weights = trainable(optimized_part(new, new_params))
    is_link = pairing.link_test(old_params, new_params, internal=(LayoutArrays, Grid))
    carrier = _Carrier(old_weights, weights, masters_of(old, old_weights), is_link)
    old_links = pairing.links_of(old, old_weights, is_link)
    counterparts = iter(pairing.counterparts(old_links, pairing.links_of(new, weights, is_link)))

    def carry(link: Any) -> Any:
        if not is_link(link):
            return link
        counterpart = next(counterparts)
        sources = pairing.sources(counterpart, old_links)
        return carrier.fill(link, counterpart and counterpart.state, sources)

    filled = search.map_records(carry, _uncompressed(jax.tree.map(on_device, new_state)))
    return _refilled(new_state, filled)
