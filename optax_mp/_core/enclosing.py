"""What a transformation can learn of the chain that it runs in.

optax hands each transformation its own state alone. But the `update` that called it is still on
the stack, with the whole state as its argument `state`, a name that optax's protocol fixes. That is
read, and never changed. Under `jit` all this happens once, at trace time.
"""

import contextvars
import sys
import types
import weakref
from typing import Any

import jax

from optax_mp._core import search
from optax_mp._core.state_arrays import Kind, of_kind
from optax_mp._core.trees import PyTree

# The last bare scaler that ran: the `id` of its old state, and its new count of overflows in a
# row. The chain keeps that array alive, and a strong reference would leak a tracer.
_posted: contextvars.ContextVar[tuple[int, weakref.ref] | None] = contextvars.ContextVar(
    "posted", default=None
)


def _is_optax_update(frame: types.FrameType) -> bool:
    arguments = frame.f_code.co_varnames[: frame.f_code.co_argcount]
    in_optax = frame.f_globals.get("__name__", "").startswith("optax.")
    return in_optax and "state" in arguments and "params" in arguments


def whole_state(own: PyTree) -> PyTree:
    """The state of the outermost optax transformation that is running, or else `own`."""
    frame: types.FrameType | None = sys._getframe()
    outermost = None
    while frame is not None:
        outermost = frame if _is_optax_update(frame) else outermost
        frame = frame.f_back
    return own if outermost is None else outermost.f_locals["state"]


def bare_scalers(state: PyTree) -> list[Any]:
    """The dynamic scalers that are in a chain on their own, not the `loss_scale` of a wrapper."""
    driven = set(map(id, of_kind(of_kind(state, Kind.WRAPPER), Kind.DYNAMIC_SCALER)))
    return [x for x in of_kind(state, Kind.DYNAMIC_SCALER) if id(x) not in driven]


def post_overflow(old_state: Any, overflows_in_a_row: jax.Array) -> None:
    """For a dynamic scaler, to tell those after it in its chain."""
    if any(scaler is old_state for scaler in bare_scalers(whole_state(None))):
        _posted.set((id(old_state), weakref.ref(overflows_in_a_row)))


def scaler_overflowed(own: Any, *, required: bool = True) -> jax.Array | None:
    """Whether a dynamic scaler before `own` in its chain has just overflowed. None without one.

    Where the scaler can't be heard, that is an error if the answer is `required`, and else None.
    """
    whole = whole_state(own)
    scalers = bare_scalers(whole)
    if not scalers:
        return None
    key, reference = _posted.get() or (None, lambda: None)
    in_a_row = reference()
    # Behind a `jit` of its own, a transformation would keep the first call's flag for ever.
    shares_the_trace = any(record is own for _, record in search.walk(whole))
    if key == id(scalers[0]) and in_a_row is not None and shares_the_trace:
        return in_a_row > 0
    if required:
        raise ValueError(
            "dynamic_loss_scale can't tell the master wrapper of an overflow, as one of the two "
            "runs under a jit or a condition of its own. Put jit around the whole step, or pass "
            "the scaler as loss_scale= of mixed_precision."
        )
    return None
