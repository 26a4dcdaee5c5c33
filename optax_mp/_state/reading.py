"""Getting at the parts of a whole optimizer state."""

from typing import Any

import jax

from optax_mp._core import nnx, search, wiring
from optax_mp._core.fields import unboxed
from optax_mp._core.state_arrays import SCALERS, Kind, of_kind
from optax_mp._core.trees import PyTree


def checked_state(state: Any) -> PyTree:
    """The optimizer state in what a user passes, unless its chain is wired wrongly."""
    state = search.optimizer_state(state)
    wiring.check(state)
    return state


def loss_scale(state: PyTree) -> jax.Array | None:
    scalers = of_kind(state, *SCALERS)
    return unboxed(scalers[0].loss_scale) if scalers else None


def inner_state(state: Any) -> PyTree:
    """The state of the optimizer inside `mixed_precision` or `fp32_master`.

    Args:
        state: An optimizer state, a Flax `TrainState` or an `nnx.Optimizer`.

    Returns:
        What the inner optimizer's own `init` and `update` return, for optax's functions that read a
        state.

    Examples:
        >>> print(omp.inner_state(omp.mixed_precision(optax.scale_by_adam()).init(1.0)).count)
        0
    """
    wrappers = of_kind(checked_state(state), Kind.MASTERS)
    if len(wrappers) != 1:
        raise ValueError(
            f"inner_state needs one mixed_precision or fp32_master, but the state has "
            f"{len(wrappers)}. With none, use the state as it is. With several, pass the state of "
            "one group, such as state.inner_states[label].inner_state."
        )
    # An nnx.Optimizer boxes each array, and optax's own readers need them bare.
    return jax.tree.map(
        lambda x: x.get_value() if nnx.is_optimizer_box(x) else x,
        wrappers[0].inner_state,
        is_leaf=nnx.is_optimizer_box,
    )
