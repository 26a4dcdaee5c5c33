"""Telling a format from what it has stored, as a saved state need not name it."""

from collections.abc import Iterable
from typing import Any, Protocol, TypeVar


class Format(Protocol):
    def holds(self, stored: Any) -> bool: ...


F = TypeVar("F", bound=Format)


def format_of(stored: Any, candidates: Iterable[F]) -> F:
    """The first of `candidates` that holds `stored`: a master, a momentum or Adam's moments."""
    for candidate in candidates:
        if candidate.holds(stored):
            return candidate
    dtype = getattr(stored[0] if isinstance(stored, tuple) else stored, "dtype", None)
    raise ValueError(
        f"The state holds an array of dtype {dtype} where no format keeps one. Save and restore a "
        "state in the dtypes that init gives it."
    )
