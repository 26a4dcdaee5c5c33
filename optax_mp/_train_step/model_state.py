"""What a loss changes and no optimizer trains: batch statistics, random streams and counters.

It is not donated, and only the leaves that change come out of the step. So frozen weights are never
copied, and may be shared with another model.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_mp._core.dtypes import is_inexact, is_low_precision
from optax_mp._core.trees import Leaves, PyTree, by_path, is_pair
from optax_mp._state.statistics import keep_if_skipped


def reported(result: Any, has_aux: bool, old: PyTree, new: PyTree) -> tuple[Any, Any]:
    """The loss, and beside it `result` and the leaves of `new` that are not those of `old`."""
    before, after = by_path(old), by_path(new)
    if before.keys() != after.keys():
        raise ValueError(
            f"The loss got a model state with the leaves {list(before)[:3]}, but returned one with "
            f"{list(after)[:3]}; they differ in {sorted(before.keys() ^ after.keys())[:3]}. Return "
            "the same tree, such as updates['batch_stats'] for what Flax's apply gives."
        )
    if has_aux and not is_pair(result):
        raise TypeError(
            "has_aux is True, but the loss's value is no pair. Return (value, aux), and with "
            "mutable= ((value, aux), new_model_state); or leave has_aux out."
        )
    changes = {path: jnp.asarray(x) for path, x in after.items() if x is not before[path]}
    return result[0] if has_aux else result, (result, changes)


def _like(path: str, new: jax.Array, old: Any) -> jax.Array:
    if is_inexact(old) and is_low_precision(old):
        raise TypeError(
            f"The loss changes {path!r}, which is {old.dtype} and has no master, so small changes "
            "would be lost. Keep it in float32, and cast only the parameters."
        )
    if jnp.shape(new) != jnp.shape(old) or is_inexact(new) != is_inexact(old):
        raise TypeError(
            f"The loss changes {path!r} from {jax.typeof(old)} to {jax.typeof(new)}, so every call "
            "would compile again. Start it with the shape and the dtype that it will have."
        )
    return new if new.dtype == old.dtype else new.astype(old.dtype)


def settled(
    changes: Leaves, old: PyTree, state: PyTree, is_statistic: Callable[[str], bool]
) -> Leaves:
    """A skipped step keeps the old statistics. Random streams and counters go on."""
    if not changes:
        return changes
    before = by_path(old)
    changes = {path: _like(path, x, before[path]) for path, x in changes.items()}
    statistics = {path: x for path, x in changes.items() if is_inexact(x) and is_statistic(path)}
    return changes | keep_if_skipped(state, statistics, {path: before[path] for path in statistics})
