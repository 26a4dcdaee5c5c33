"""Running rows within a budget, so that neither a failure nor the end of a loan loses a result."""

import json
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from benchmarks import harness


class Row(NamedTuple):
    part: str
    name: str
    measure: Callable[[], dict[str, Any]]  # "ms" and "GB", or what was "checked" and what "failed"
    baseline: str | None = None  # the name of a row of the same part
    estimate: float | None = None  # in milliseconds, on an H100


def _measured(row: Row) -> dict[str, Any]:
    try:
        return row.measure()
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return {"failed": [f"{type(error).__name__}: {error}".splitlines()[0]]}


def _show(result: dict[str, Any]) -> None:
    figures = (result.get(key) for key in ("ms", "estimate", "speed", "GB"))
    cells = ("" if x is None else f"{x:.2f}" for x in figures)
    remarks = [f"{len(result['checked'])} checked"] if "checked" in result else []
    remarks += [result["skipped"]] if "skipped" in result else []
    remarks += [f"FAILED: {claim}" for claim in result.get("failed", [])]
    harness.table_row(result["part"], result["name"], *cells, "; ".join(remarks))


def deadline(budget: float) -> Callable[[], float]:
    """A function that gives the seconds that are left of `budget`, from now on."""
    end = time.monotonic() + budget
    return lambda: end - time.monotonic()


def finish(results: list[dict[str, Any]]) -> None:
    if failures := sum(bool(result.get("failed")) for result in results):
        raise SystemExit(f"{failures} of {len(results)} rows failed.")


def run(
    rows: list[Row],
    budget: float,
    output: Path,
    after_each: Callable[[], None] = jax.clear_caches,
    device: str | None = None,
) -> list[dict[str, Any]]:
    """Adds a line of JSON to `output` after each row, and starts none that may pass the budget."""
    output.parent.mkdir(parents=True, exist_ok=True)
    columns = "ms", "estimated for an H100", "times the baseline's speed", "GB", "checks"
    harness.table_head("part", "row", *columns)
    end, longest = time.monotonic() + budget, 0.0
    results: dict[tuple[str, str | None], dict[str, Any]] = {}
    for row in rows:
        if (start := time.monotonic()) + longest > end:
            break
        result = {"part": row.part, "name": row.name, "estimate": row.estimate} | _measured(row)
        after_each()
        results[row.part, row.name] = result
        baseline = results.get((row.part, row.baseline), {})
        if "ms" in result and "ms" in baseline:
            result["speed"] = baseline["ms"] / result["ms"]
        with output.open("a") as file:
            print(
                json.dumps(result | {"device": device or jax.devices()[0].device_kind}), file=file
            )
        _show(result)
        longest = max(longest, time.monotonic() - start)
    if left := rows[len(results) :]:
        print("\nNo time was left for:", "; ".join(f"{row.part}: {row.name}" for row in left))
    return list(results.values())
