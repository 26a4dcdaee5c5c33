"""What a transformation can learn of the chain that it runs in.

optax hands each transformation its own state alone. But the `update` that called it is still on
the stack, with the whole state as its second argument. That is read, and never changed. Under
`jit` all this happens once, at trace time.
"""

import contextvars
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from optax_mp._core import search
from optax_mp._core.state_arrays import Kind, of_kind
from optax_mp._core.trees import PyTree, by_path

# The last bare scaler that ran: the `id` of its old state, and its new count of overflows in a
# row. The chain keeps that array alive, and a strong reference would leak a tracer.
_posted: contextvars.ContextVar[tuple[int, weakref.ref] | None] = contextvars.ContextVar(
    "posted", default=None
)


class Update(NamedTuple):
    """A running call `update(updates, state, params, ...)`."""

    frame: types.FrameType
    updates: PyTree
    state: PyTree
    params: PyTree

    @property
    def factory(self) -> str:
        """Such as "chain"."""
        return self.frame.f_code.co_qualname.partition(".")[0]

    @property
    def is_of_optax(self) -> bool:
        return self.frame.f_globals.get("__name__", "").startswith("optax.")

    def again(self, updates: PyTree) -> Any:
        """The same call on other updates. A frame has its function's code and closure."""
        code, given = self.frame.f_code, self.frame.f_locals
        cells = tuple(types.CellType(given.get(name)) for name in code.co_freevars)
        function = types.FunctionType(code, self.frame.f_globals, closure=cells)
        names = inspect.getargs(code)
        arguments = {name: given.get(name) for name in names.args}
        arguments[names.args[names.args.index("params") - 2]] = updates
        return function(**arguments, **given.get(names.varkw or "", {}))


def sealed(update: Callable, *args: Any, **kwargs: Any) -> Any:
    """Calls the `update` of an inner optimizer, for which the caller skips: it sees no further."""
    return update(*args, **kwargs)


def _running() -> Iterator[Update]:
    """From the inside out."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not sealed.__code__:
        names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
        if "params" in names[2:4]:  # the fourth in a method
            last = names.index("params")
            yield Update(frame, *map(frame.f_locals.get, names[last - 2 : last + 1]))
        frame = frame.f_back


def updates_around(own: Any) -> list[Update]:
    """Those that hold the state `own`, from the inside out. The first is its own.

    Another library's counts if it passes on the same leaves: one that gives each of two optimizers
    its own part of the weights is no chain.
    """
    found: list[Update] = []
    for update in _running():
        if not any(type(record) is type(own) for _, record in search.walk(update.state)):
            continue
        if not found or update.is_of_optax or _have_the_same_leaves(update, found[-1]):
            found.append(update)
    return found


def _have_the_same_leaves(outer: Update, inner: Update) -> bool:
    trees = (outer.updates, inner.updates), (outer.params, inner.params)
    return all(a is b or by_path(a).keys() == by_path(b).keys() for a, b in trees)


def whole_state(own: Any) -> PyTree:
    """The state of the outermost transformation that is running, or else `own`."""
    return next((x.state for x in reversed(updates_around(own))), own)


def bare_scalers(state: PyTree) -> list[Any]:
    """The dynamic scalers that are in a chain on their own, not the `loss_scale` of a wrapper."""
    driven = set(map(id, of_kind(of_kind(state, Kind.WRAPPER), Kind.DYNAMIC_SCALER)))
    return [x for x in of_kind(state, Kind.DYNAMIC_SCALER) if id(x) not in driven]


def post_overflow(old_state: Any, overflows_in_a_row: jax.Array) -> None:
    """For a dynamic scaler, to tell those after it in its chain."""
    if whole_state(old_state) is not old_state:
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
            "dynamic_loss_scale can't tell the optimizer after it of an overflow, as one of the "
            "two runs under a jit or a condition of its own. Put jit around the whole step, or "
            "pass the scaler as loss_scale= of mixed_precision."
        )
    return None
