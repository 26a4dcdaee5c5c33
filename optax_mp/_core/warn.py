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


_is_quiet = contextvars.ContextVar("is_quiet", default=False)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Holds back our own warnings in this thread, and leaves the user's filters alone."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def _is_in_a_library(frame: types.FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES


def warn(message: str) -> None:
    """Warns at the user's line, however many transformations lie in between."""
    if _is_quiet.get():
        return
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and _is_in_a_library(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, MixedPrecisionWarning, stacklevel=level)
