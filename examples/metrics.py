"""A run's log, with a line of JSON for each step."""

import json
import math
from pathlib import Path
from typing import Any


class Log:
    """A resumed run takes again the steps after its checkpoint, so their old lines go."""

    def __init__(self, path: Path, steps_done: int) -> None:
        self._path = path
        with path.open("a+b") as file:
            file.seek(0)
            whole = (x for x in file.readlines() if x.endswith(b"\n"))  # a kill may cut the last
            file.truncate(sum(len(x) for x in whole if json.loads(x)["step"] <= steps_done))

    def write(self, step: int, values: dict[str, Any]) -> None:
        # JSON has no inf, which is the norm of a step that was skipped.
        numbers = {name: float(x) if math.isfinite(x) else None for name, x in values.items()}
        with self._path.open("a") as file:
            print(json.dumps({"step": step} | numbers), file=file)
