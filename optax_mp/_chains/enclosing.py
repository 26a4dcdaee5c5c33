"""What a transformation can learn of the optax combinators that it runs in.

optax hands each transformation its own state alone, so a scaler has no way to tell the optimizer
after it of an overflow. But the `optax.chain` that calls both is still on the stack, with the whole
state and with the scaler's new one. Only the frames of optax's own code are read, and none is
changed or run again. Under `jit` all this happens once, at trace time.
"""

import os
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import optax

from optax_mp._chains import protocol
from optax_mp._chains.combinators import Combinator
from optax_mp._core import search
from optax_mp._core.chain_states import bare_scalers
from optax_mp._core.fields import unboxed
from optax_mp._core.trees import PyTree

_OPTAX = os.path.dirname(optax.__file__) + os.sep


class Running(NamedTuple):
    """A call `update(updates, state, params, ...)` of one of optax's transformations.

    Attributes:
        factory: Such as "chain" or "flatten".
        is_called_by_optax: Whether the next one outside has called it, with no code in between.
    """

    factory: str
    combinator: Combinator
    updates: PyTree
    state: PyTree
    is_called_by_optax: bool


def _is_of_optax(frame: types.FrameType | None) -> bool:
    return frame is not None and frame.f_code.co_filename.startswith(_OPTAX)


def _running() -> Iterator[Running]:
    """The optax calls that are running, from the inside out, up to the nearest master wrapper."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not protocol.run_opaque.__code__:
        code = frame.f_code
        names = code.co_varnames[: code.co_argcount] if _is_of_optax(frame) else ()
        if "params" in names[2:4]:  # the fourth in a method
            last = names.index("params")
            updates, state = map(frame.f_locals.get, names[last - 2 : last])
            factory, combinator = code.co_qualname.partition(".")[0], Combinator.running_in(frame)
            yield Running(factory, combinator, updates, state, _is_of_optax(frame.f_back))
        frame = frame.f_back


class Surroundings:
    """The combinators around the transformation that has the state `own`.

    Attributes:
        running: Those that hold its state, from the inside out.
        state: That of the outermost, or else `own`.
    """

    def __init__(self, own: PyTree) -> None:
        # Our optimizers' states are tuples, so they go by the first record in them.
        self._record = next((record for _, record in search.walk(own)), None)
        self.running = [x for x in _running() if search.find(x.state, type(self._record))]
        self.state = self.running[-1].state if self.running else own

    @property
    def has_bare_scaler(self) -> bool:
        return bool(self.running and bare_scalers(self.state))

    def overflowed(self) -> jax.Array | None:
        """Whether a dynamic scaler earlier in the chain has just overflowed, if it can be heard."""
        scalers = bare_scalers([x.combinator.states_so_far() for x in self.running])
        # Behind a `jit` of its own, a transformation would keep the first call's flag for ever.
        shares_the_trace = any(record is self._record for _, record in search.walk(self.state))
        return unboxed(scalers[0].overflows_in_a_row) > 0 if scalers and shares_the_trace else None

    def required_overflow(self) -> jax.Array | None:
        """`overflowed`, for a transformation that must skip.

        It is None only if there is no such scaler.
        """
        if not self.has_bare_scaler:
            return None
        if (flag := self.overflowed()) is None:
            raise ValueError(
                "dynamic_loss_scale can't tell the optimizer after it of an overflow, as that one "
                "runs under a jit or a condition of its own, or the two aren't joined by "
                "optax.chain. Pass the scaler as loss_scale= of mixed_precision."
            )
        return flag

    def zeros_of_other_branches(self) -> Iterator[tuple[str, Any]]:
        """Each combinator that runs it in a `cond`, with the tree that its zeros are like."""
        branching = "conditionally_mask", "apply_if_finite"
        return ((x.factory, x.updates) for x in self.running if x.factory in branching)
