"""Adapters for the states of optax's Adam and Lion, so that a run can move to ours and back."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax

from optax_mp._core.fields import unboxed
from optax_mp._core.state_arrays import Plain
from optax_mp._core.trees import Leaves, by_path, replace
from optax_mp._core.updates import trainable
from optax_mp._formats.adam_store import History


class _Adam(NamedTuple):
    state: optax.ScaleByAdamState

    def family(self) -> str:
        return "adam"

    def to_plain(self, weights: Leaves) -> Plain:
        count, second = unboxed(self.state.count), by_path(self.state.nu)
        first = trainable(self.state.mu)
        return Plain(count, {path: History(x, second[path], count) for path, x in first.items()})

    def from_plain(self, weights: Leaves, plain: Plain) -> optax.ScaleByAdamState:
        first = replace(self.state.mu, {path: x.first for path, x in plain.leaves.items()})
        second = replace(self.state.nu, {path: x.second for path, x in plain.leaves.items()})
        return optax.ScaleByAdamState(plain.steps, first, second)


class _Lion(NamedTuple):
    state: optax.ScaleByLionState

    def family(self) -> str:
        return "lion"

    def to_plain(self, weights: Leaves) -> Plain:
        return Plain(unboxed(self.state.count), trainable(self.state.mu))

    def from_plain(self, weights: Leaves, plain: Plain) -> optax.ScaleByLionState:
        return optax.ScaleByLionState(plain.steps, replace(self.state.mu, plain.leaves))


_ADAPTERS = {optax.ScaleByAdamState: _Adam, optax.ScaleByLionState: _Lion}


def adapter(state: Any) -> Any:
    """An adapter for `state`, or the state itself if it needs none."""
    return _ADAPTERS[type(state)](state) if type(state) in _ADAPTERS else state


def looks_like_adamax(state: Any) -> bool:
    """Adamax has Adam's class, but keeps the greatest |gradient| where Adam keeps the mean square.

    That field then bounds the first moment closely, and read as Adam's gives steps far from one.
    No state can settle the question, so whoever acts on this must say so.
    """
    if not isinstance(state, optax.ScaleByAdamState):
        return False
    bound = step = 0.0
    for first, second, age in _Adam(state).to_plain({}).leaves.values():
        size, second = jnp.abs(first).astype(jnp.float32), second.astype(jnp.float32)
        if not age or not (second > 0).all() or (size > second).any():
            return False
        bound = max(bound, float((size / second).max()))
        correction = (1 - 0.999 ** int(age)) ** 0.5 / (1 - 0.9 ** int(age))
        step = max(step, float((size / jnp.sqrt(second)).max()) * correction)
    return bound > 0.05 and not 0.1 < step < 10
