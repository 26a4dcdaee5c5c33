"""One line of progress on stderr, which quick work never shows."""

import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
_SECONDS = 2


class Progress:
    """Shows the line from a thread, as a compile holds the caller for many seconds."""

    def __init__(self, title: str) -> None:
        self._title, self._doing = title, ""
        self._seconds_a_run: float | None = None
        self._done = threading.Event()
        self._writer = threading.Thread(target=self._write, daemon=True)

    def show(self, doing: str, runs_left: int | None = None) -> None:
        if runs_left is not None and self._seconds_a_run is not None:
            doing += f", about {runs_left * self._seconds_a_run:.0f} s left"
        self._doing = doing

    def counting(self, runs: Sequence[T], what: str) -> Iterator[T]:
        """Yields the items, and times the caller's work on each, to tell how long the rest will
        take.
        """
        start = time.monotonic()
        for done, run in enumerate(runs):
            self.show(f"{what} {done + 1} of {len(runs)}", len(runs) - done)
            yield run
            self._seconds_a_run = (time.monotonic() - start) / (done + 1)

    def _write(self) -> None:
        start, width = time.monotonic(), 0
        while not self._done.wait(_SECONDS):
            line = f"{self._title}, {time.monotonic() - start:.0f} s: {self._doing}".ljust(width)
            width = len(line)
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        if width:
            print(f"\r{' ' * width}\r", end="", file=sys.stderr, flush=True)

    def __enter__(self) -> "Progress":
        self._writer.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._done.set()
        self._writer.join()
