"""One line of progress on stderr, which quick work never shows."""

import sys
import threading
import time
from typing import Any

_SECONDS = 2


class Progress:
    """A thread writes the line, as a compile holds the caller for many seconds."""

    def __init__(self, title: str) -> None:
        self._title, self._doing = title, ""
        self._done = threading.Event()
        self._writer = threading.Thread(target=self._write, daemon=True)

    def show(self, doing: str) -> None:
        self._doing = doing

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
