"""What `mixed_precision` tells this package's transformations while its inner optimizer runs, and
what `cast_and_init` tells the wrappers.

Extra arguments can't carry it, as some of optax's optimizers refuse those that they don't know.
Each message holds only for the very arrays that it was sent about. So a
transformation that gets other arrays, behind another one or inside another trace, hears nothing.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_mp._core.dtypes import compute_dtype
from optax_mp._core.trees import Leaves, PyTree


class Gradients(NamedTuple):
    """Gradients by path, with what has been measured of them."""

    leaves: Leaves
    norm: Any = None
    row_norms: Mapping[str, jax.Array] = {}  # along the last axis, for some of the leaves


@dataclasses.dataclass
class Message:
    gradients: list[jax.Array]
    norm: Any  # of `gradients`, or None if it was not measured
    row_norms: list[tuple[jax.Array, jax.Array]]  # pairs of a gradient and those of its rows
    state: list[jax.Array]
    run: jax.Array | None  # whether the step from `state` counts; None if it always does
    # Pairs of a new array and the old one that it equals unless `run`.
    already_selected: list[tuple[jax.Array, jax.Array]] = dataclasses.field(default_factory=list)


_current: contextvars.ContextVar[Message | None] = contextvars.ContextVar("message", default=None)


@contextlib.contextmanager
def sending(message: Message) -> Iterator[None]:
    token = _current.set(message)
    try:
        yield
    finally:
        _current.reset(token)


def measured_norm(gradients: list[jax.Array]) -> Any:
    """The global norm of `gradients` if the wrapper has taken it, and otherwise None."""
    message = _current.get()
    if message is None or list(map(id, gradients)) != list(map(id, message.gradients)):
        return None
    return message.norm


def row_norms(gradient: jax.Array) -> jax.Array | None:
    """The norms along the last axis of `gradient`, if the wrapper has taken them."""
    message = _current.get()
    return next((rows for x, rows in message.row_norms if x is gradient), None) if message else None


def mark_scaled(gradient: jax.Array, scaled: jax.Array, scale: Callable) -> None:
    """Tells that `scaled` is `scale(gradient)`, a multiple of it, as its rows' norms then are."""
    if (rows := row_norms(gradient)) is not None and (message := _current.get()):
        message.row_norms.append((scaled, scale(rows)))


def will_run(state_leaf: jax.Array) -> jax.Array | None:
    """Whether the wrapper will keep this step from the state with this leaf. None if unknown.

    A TPU writes several outputs in one pass only if each follows from the one before. Whoever
    knows this flag selects its new state itself, steps on from that, and calls `mark_selected`.
    """
    message = _current.get()
    if message is None or not any(state_leaf is leaf for leaf in message.state):
        return None
    return message.run


def mark_selected(new_state: PyTree, old_state: PyTree) -> None:
    """Tells the wrapper that `will_run`'s flag has chosen between these arrays already.

    The wrapper believes it only where the old array is its own. A transformation in between may
    have edited the state, and a skip must undo that too.
    """
    message = _current.get()
    if message is not None:
        message.already_selected += zip(
            jax.tree.leaves(new_state), jax.tree.leaves(old_state), strict=True
        )


_originals: contextvars.ContextVar[dict[int, Any] | None] = contextvars.ContextVar(
    "originals", default=None
)


@contextlib.contextmanager
def cast_from(weights: PyTree, rounded: PyTree) -> Iterator[None]:
    token = _originals.set(dict(zip(map(id, jax.tree.leaves(rounded)), jax.tree.leaves(weights))))
    try:
        yield
    finally:
        _originals.reset(token)


def before_cast(weight: jax.Array) -> jax.Array:
    """What `cast_and_init` rounded `weight` from. Some optimizers start with a copy of it."""
    original = (_originals.get() or {}).get(id(weight))
    return weight if original is None else jnp.array(original, compute_dtype(weight.dtype))
