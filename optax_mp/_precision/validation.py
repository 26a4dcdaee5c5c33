"""What the master wrappers refuse or warn of: weights, states and optimizers that don't fit."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import optax

from optax_mp._core import checks, probe, search
from optax_mp._core.dtypes import is_inexact, is_low_precision
from optax_mp._core.state_arrays import Kind, of_kind
from optax_mp._core.trees import Leaves, PyTree, by_path, map_named
from optax_mp._core.warn import warn
from optax_mp._formats.masters import FORMATS, MasterFormat

_WORTH_A_WARNING = 2**20  # bytes
_WAYS_ROUND = {
    optax.LookaheadState: (
        "optax.lookahead has two sets of weights for one gradient. Put it outside, as "
        "lookahead(mixed_precision(...), ...), keep its LookaheadParams in float32, and cast the "
        "fast weights in the loss."
    ),
    optax.contrib.DifferentiallyPrivateAggregateState: (
        "dpsgd takes a gradient for each example. Aggregate them outside, in float32: chain("
        "optax.contrib.differentially_private_aggregate(...), mixed_precision(optax.sgd(...))), "
        "with no loss scale."
    ),
}


def refuse_8_bit_weights(weights: Leaves) -> None:
    for path, weight in weights.items():
        if weight.dtype.itemsize < 2:
            raise TypeError(
                f"The leaf {path!r} is {weight.dtype}, and weights below 16 bits can't be trained. "
                "Cast it with optax_mp.cast, or freeze it with optax.partition."
            )


def check_inner(who: str, inner_state: PyTree) -> None:
    for kind, way_round in _WAYS_ROUND.items():
        if search.find(inner_state, kind):
            raise ValueError(f"This optimizer can't run inside {who}: {way_round}")


def check_branch_dtype(factory: str, path: str, grad: jax.Array, weight: jax.Array) -> None:
    if grad.dtype != weight.dtype:
        raise TypeError(
            f"optax.{factory} needs an update in the dtype of its gradient, {grad.dtype}, which is "
            f"too coarse for the {weight.dtype} weight {path!r}. Move it inside the wrapper, or "
            "cast the gradients first: optax.tree.cast(grads, jnp.float32)."
        )


def warn_of_frozen_masters(frozen: Collection[str], masters: PyTree) -> None:
    wasted = {
        path: x.size * x.dtype.itemsize for path, x in by_path(masters).items() if path in frozen
    }
    if sum(wasted.values()) >= _WORTH_A_WARNING:
        warn(
            f"Frozen leaves, such as {min(wasted)!r}, lie inside mixed_precision, where their "
            f"masters take {sum(wasted.values()) / 2**20:,.0f} MiB. Freeze them with an "
            "optax.partition outside the wrapper."
        )


def check_masters(
    mode: str, formats: dict[str, MasterFormat], weights: Leaves, masters: PyTree, counts: bool
) -> None:
    """Raises unless `masters`, and whether the state `counts` its steps, suit these weights."""
    kept = by_path(masters)
    for path in kept.keys() & weights.keys() - formats.keys():
        raise ValueError(
            f"The leaf {path!r} had 16 bits at init, but is now {weights[path].dtype}. "
            "Apply updates with optax.apply_updates, which keeps the dtype; "
            "eqx.apply_updates and a plain + do not."
        )
    wanted = {
        p: storage.kept_dtype for p, storage in formats.items() if storage.kept_dtype is not None
    }
    other_dtypes = any(kept[path].dtype != wanted[path] for path in kept.keys() & wanted.keys())
    if other_dtypes or counts != FORMATS[mode].needs_noise:
        raise ValueError(
            f"The state was not made with master={mode!r} and these dtypes. Move a run "
            "from one mode to another with optax_mp.carry_over."
        )
    low_precision = {path: weights[path] for path in wanted}
    checks.same_leaves("the 16-bit parameters", low_precision, "the state", kept, checks.OTHER_TREE)


def in_its_dtypes(state: PyTree, init: Callable[[PyTree], PyTree], params: PyTree) -> PyTree:
    """Raises if `state` has 16-bit floats where `init` makes float32.

    Those of `compress_state` are upcast, as a saved state may have compressed more than today's.
    """
    if not any(is_inexact(x) and is_low_precision(x) for x in jax.tree.leaves(state)):
        return state
    fresh = probe.state_shapes(init, params)
    compressed = set(map(id, jax.tree.leaves(of_kind(state, Kind.COMPRESSION))))

    def checked(path: str, x: Any) -> Any:
        if not is_inexact(x) or path not in fresh or x.dtype == fresh[path].dtype:
            return x
        if id(x) in compressed and is_low_precision(x):
            return x.astype(fresh[path].dtype)
        return checks.not_downcast(path, x, fresh[path].dtype)

    return map_named(checked, state)
