"""The states of optax's Adam and Lion: how a run moves to ours and back, and when it can't."""

from typing import Any, NamedTuple

import numpy as np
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


def _may_be_adamax(state: optax.ScaleByAdamState) -> bool:
    """Adamax has Adam's class, but keeps the greatest |gradient| where Adam keeps the mean square.

    Its first moment is at most (1 - b1) / (1 - b1 / b2) times that: 1.01 by default, and under 10
    at any usual rates. Adam's is far more wherever gradients are small, and one element will do.
    """
    moments = _Adam(state).to_plain({}).leaves.values()
    is_adam = any((abs(x.first) > 10 * x.second).any() for x in moments)
    return not is_adam and any(x.second.any() for x in moments)


def check_meaning(old: Any, new: Any, links_of_new: int) -> None:
    """Raises unless it is known that `new` means by its moments what `old` does.

    The way from our Adam to `optax.adamw`, which has three transformations, needs no confirming.
    """
    old_is_optax, new_is_optax = (isinstance(x, optax.ScaleByAdamState) for x in (old, new))
    if old_is_optax and not new_is_optax and _may_be_adamax(old):
        cause = "The old moments could be Adamax's, which mean something else than Adam's."
    elif new_is_optax and (old_is_optax or links_of_new != 3):
        cause = (
            "optax's Adam and Adamax have one class of state, and mean different things by it: "
            "one's moments can make the other step by a thousand times the rate."
        )
    else:
        return
    raise ValueError(
        f"{cause} If both optimizers are an Adam, or both an Adamax, pass same_moments=True. "
        "Otherwise go on from a fresh state, with the weights loaded by "
        "optax_mp.with_master_params."
    )


def has_one_count(state: Any) -> bool:
    """Whether it is one of optax's relatives of Adam, which have one bias correction for all
    leaves.
    """
    is_of_optax = type(state).__module__.startswith("optax.") and adapter(state) is state
    return is_of_optax and {"count", "mu", "nu"} <= set(state._fields)


def _overshoot(steps: int, age: int) -> float:
    """The most by which a steady step is too long, if moments of that age count as `steps` old."""
    later = np.unique(np.geomspace(1, 1e4).astype(int))

    def gain(count: int) -> np.ndarray:  # at the usual decay rates
        return np.sqrt(1 - 0.999 ** (count + later)) / (1 - 0.9 ** (count + later))

    return float((gain(steps) / gain(age)).max())


def check_ages(state: Any, steps: Any, ages: dict[str, Any]) -> None:
    for path, age in ages.items():
        if (factor := _overshoot(int(steps), int(age))) > 1.1:
            raise ValueError(
                f"The moments of {path!r} are {age} steps old, but optax's {type(state).__name__} "
                f"has one count for all leaves, now {steps}. That leaf would step by up to "
                f"{factor:.1f} times the rate. Use optax_mp.adamw, which corrects each leaf alone, "
                "or give the new leaves a group of their own with optax.partition."
            )
