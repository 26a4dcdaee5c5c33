"""Moving a run to other parameters, or to another optimizer's state."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_mp._core import checks, search, wiring
from optax_mp._core.dtypes import is_inexact
from optax_mp._core.fields import unboxed
from optax_mp._core.sharding import copied_to, on_device
from optax_mp._core.state_arrays import (
    Compact,
    Continuing,
    Plain,
    Portable,
    Role,
    StateArray,
    classify_arrays,
    with_arrays,
)
from optax_mp._core.trees import Leaves, PyTree, by_path, replace
from optax_mp._core.updates import trainable
from optax_mp._core.warn import warn
from optax_mp._formats import masters
from optax_mp._state import optax_states, pairing
from optax_mp._state.matching import optimized_part
from optax_mp._state.optax_states import adapter
from optax_mp._state.weights import masters_of


def _refilled(node: Any, filled: Any) -> Any:
    """The arrays of `filled` in the boxes and dtypes of `node`, and on its devices."""

    def placed(x: Any, like: Any) -> Any:
        return x if x is like or not hasattr(like, "dtype") else copied_to(x, like)

    leaves, treedef = jax.tree.flatten(node)
    return jax.tree.unflatten(treedef, map(placed, jax.tree.leaves(filled), leaves))


def _check_meaning(path: str, old: Any, new: Any) -> None:
    """Floats can become other floats. A quantized value means something only in its own dtype."""
    old_dtype, new_dtype = (getattr(x, "dtype", np.dtype(type(x))) for x in (old, new))
    if old_dtype == new_dtype or (is_inexact(old) and is_inexact(new)):
        return
    if np.ndim(old) or not np.isclose(old, np.asarray(old).astype(new_dtype)):
        raise ValueError(
            f"The field {path!r} is {old_dtype} in old_state and {new_dtype} in new_state, so the "
            "two optimizers mean different things by it. Go on from a fresh state instead, with "
            "the weights loaded by optax_mp.with_master_params."
        )


@jax.jit
def _adopted(master: jax.Array, weight: jax.Array, like: jax.Array) -> Any:
    return masters.keeping(like).adopt(master, weight)


@dataclasses.dataclass
class _Carrier:
    """Fills one new substate at a time. `sources` are the old ones of its family, best last."""

    old_weights: Leaves
    weights: Leaves
    masters: Leaves
    is_substate: Callable[[Any], bool]
    same_moments: bool

    def __post_init__(self) -> None:
        shapes = {path: x.shape for path, x in self.weights.items()}
        self.surviving = {p for p, x in self.old_weights.items() if shapes.get(p) == x.shape}
        self.same_tree = len(self.surviving) == len(self.old_weights) == len(self.weights)

    def fill(
        self, new: pairing.Substate, substate: Any, counterpart: Any, sources: list[Any]
    ) -> Any:
        for source in () if self.same_moments else sources:
            optax_states.check_meaning(source, substate, len(new.neighbours))
        if counterpart is not None and isinstance(substate, Continuing):
            substate.check_continues(counterpart)
        substate = with_arrays(substate, self._from_masters)
        if sources and isinstance(adapter(substate), Portable):
            substate = self._fill_encoded(substate, sources)
        for source in sources:
            if adapter(substate) is substate and adapter(source) is source:
                substate = self._copy_fields(substate, source, with_scalars=source is counterpart)
        if counterpart is not None and optax_states.has_one_count(counterpart):
            steps = unboxed(substate.count)
            ages = {p: steps * (p in self.surviving) for p in trainable(substate.mu)}
            optax_states.check_ages(substate, steps, ages)
        return substate

    def _from_masters(self, held: StateArray) -> Any:
        """A new master. An average starts from the masters too, unless an old one follows."""
        if held.role not in (Role.MASTER, Role.AVERAGE) or held.owner is None:
            return None
        path, array = held.owner, held.arrays
        weight = {path: self.weights[path]} if path in self.weights else {}
        remedy = "Make new_state from new_params."
        checks.same_leaves("new_params", weight, "new_state", {path: array}, remedy)
        if path not in self.surviving:
            return None
        if held.role is Role.AVERAGE:
            return copied_to(self.masters[path], array)
        master = copied_to(self.masters[path].astype(jnp.float32), weight[path], cast=False)
        return copied_to(_adopted(master, weight[path], array), array)

    def _fill_encoded(self, substate: Any, sources: list[Any]) -> Any:
        steps, leaves = adapter(substate).to_plain(self.weights)
        for source in sources:
            steps, old = adapter(source).to_plain(self.old_weights)
            leaves |= {p: x for p, x in old.items() if p in leaves and p in self.surviving}
        if isinstance(substate, optax.ScaleByAdamState):
            optax_states.check_ages(substate, steps, {path: x.age for path, x in leaves.items()})
        return _refilled(substate, adapter(substate).from_plain(self.weights, Plain(steps, leaves)))

    def own_arrays(self, substate: Any) -> dict[str, Any]:
        """A substate's arrays by path, without those of the substates inside it."""
        own = jax.tree.map(
            lambda x: None if self.is_substate(x) else x,
            substate._asdict(),
            is_leaf=self.is_substate,
        )
        return by_path(own)

    def _copy_fields(self, substate: Any, source: Any, with_scalars: bool) -> Any:
        """`substate` with the arrays of `source` that it shares by path and shape."""
        old_arrays, held = self.own_arrays(source), classify_arrays(substate, self.weights)
        copies = {}
        for path, new in self.own_arrays(substate).items():
            if path in old_arrays and self._continues(path, held.get(id(new)), with_scalars):
                old = old_arrays[path]
                if np.shape(old) == np.shape(new):
                    _check_meaning(path, old, new)
                    copies[path] = copied_to(old, new)
        return replace(substate, copies)

    def _continues(self, path: str, held: StateArray | None, with_scalars: bool) -> bool:
        if held is None:
            return with_scalars
        if held.encoded or held.role in (Role.MASTER, Role.BOOKKEEPING):
            return False
        if held.owner is not None:
            return held.owner in self.surviving
        if with_scalars and not self.same_tree:
            warn(
                f"The state's {path!r} doesn't show which parameter it belongs to, and the "
                "parameters have changed, so it starts afresh."
            )
        return with_scalars and self.same_tree

    def warn_if_lost(self, old_substate: Any) -> None:
        """Warns of an old substate that no new one continues."""
        held = classify_arrays(old_substate, self.old_weights)
        arrays = [x for x in self.own_arrays(old_substate).values() if id(x) in held]
        if any(held[id(x)].role is Role.MOMENT and x.any() for x in arrays):
            warn(
                "Nothing in new_state can take the moments of the old "
                f"{type(old_substate).__name__}, so they are not carried over. To keep them, stay "
                "with that optimizer; if the change is meant, give the new one a short warm-up."
            )


def _expanded(state: PyTree) -> PyTree:
    state = jax.tree.map(on_device, state)
    return search.map_records(lambda x: x.expanded() if isinstance(x, Compact) else x, state)


def _checked_state(name: str, state: Any, params: PyTree) -> PyTree:
    """Unlike the other readers this has the parameters, so a state's class may have any name."""
    found = getattr(state, "opt_state", state)
    if search.is_record(found) and by_path(found).keys() != by_path(params).keys():
        return found
    try:
        return search.optimizer_state(found)
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None


def carry_over(
    old_state: Any,
    old_params: PyTree,
    new_state: Any,
    new_params: PyTree,
    *,
    same_moments: bool = False,
) -> Any:
    """Fills a fresh optimizer state from an old one, after the parameters or the optimizer changed.

    It carries the loss scale, the counts and schedules, and the masters, moments and averages of
    every leaf whose path and shape still match. The two may differ in `master`, `moments` and
    packing, and either may be the state of `optax.adamw`. In this package's Adam, a new leaf then
    steps as it would under a fresh optimizer. The schedule of a new transformation or group starts
    at zero. It warns of moments that it can't carry. Call it outside `jit`.

    Args:
        old_state: The state so far, or a `TrainState` or `nnx.Optimizer` that holds it.
        old_params: The parameters that belong to it.
        new_state: A fresh state of the new optimizer, made from `new_params`.
        new_params: The parameters from now on. A master is taken over only where the new weight
            is still its rounding.
        same_moments: Confirms that both optimizers mean the same by their moments, where their
            states can't tell: `optax.adam` and `optax.adamax` have one class of state.

    Returns:
        A state like `new_state`, to go on with.

    Examples:
        >>> tx, old = omp.adamw(0.1), {"body": jnp.ones(2)}
        >>> _, state = tx.update(old, tx.init(old), old)
        >>> new = old | {"adapter": jnp.zeros(3)}
        >>> print(optax.tree.get(omp.carry_over(state, old, tx.init(new), new), "count"))
        1
    """
    old = _expanded(_checked_state("old_state", old_state, old_params))
    new = _checked_state("new_state", new_state, new_params)
    wiring.check(new)  # the old one may be wired wrongly: this is the way out of it
    old_weights = trainable(optimized_part(old, old_params))
    weights = trainable(optimized_part(new, new_params))
    is_substate = pairing.substate_test([old, new], [old_params, new_params])
    carrier = _Carrier(
        old_weights, weights, masters_of(old, old_weights), is_substate, same_moments
    )
    old_substates = pairing.substates_of(old, old_weights, is_substate)
    new_substates = pairing.substates_of(new, weights, is_substate)
    pairs = zip(new_substates, pairing.counterparts(old_substates, new_substates))
    families = {substate.family for substate in new_substates}
    for substate in old_substates:
        if substate.family not in families:
            carrier.warn_if_lost(substate.state)

    def carry(substate: Any) -> Any:
        if not is_substate(substate):
            return substate
        own, counterpart = next(pairs)
        sources = pairing.sources(counterpart, old_substates)
        return carrier.fill(own, substate, counterpart and counterpart.state, sources)

    filled = search.map_records(carry, _expanded(new_state))
    return _refilled(new_state, filled)
