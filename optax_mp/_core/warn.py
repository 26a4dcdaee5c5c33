"""The package's one kind of warning."""

import contextlib
import contextvars
import sys
import types
import warnings
from collections.abc import Iterator

# Frames of these lie between the user's line and ours.
_LIBRARIES = {"optax_mp", "optax", "jax", "flax", "equinox", "chex", "contextlib", "functools"}


class MixedPrecisionWarning(UserWarning):
    """Something runs, but probably not as meant. Every warning of this package is one.

    `warnings.simplefilter("error", omp.MixedPrecisionWarning)` turns them into errors.
    """


_held_back: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("held", default=None)


@contextlib.contextmanager
def quietly() -> Iterator[list[str]]:
    """Holds back our own warnings in this thread, and leaves the user's filters alone."""
    messages: list[str] = []
    token = _held_back.set(messages)
    try:
        yield messages
    finally:
        _held_back.reset(token)


def _is_in_a_library(frame: types.FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES


def warn(message: str) -> None:
    """Warns at the user's line, however many transformations lie in between."""
    if (held_back := _held_back.get()) is not None:
        held_back.append(message)
        return
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and _is_in_a_library(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, MixedPrecisionWarning, stacklevel=level)
