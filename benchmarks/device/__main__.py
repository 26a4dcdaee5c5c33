"""Checks exactness on the GPU or TPU that JAX finds, and times the steps there.

The most valuable rows come first. It needs jax and optax, and the races Flax too. PyTorch joins in
if it is installed, with transformers.
"""

import argparse
import functools
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import optax

from benchmarks import exactness, harness
from benchmarks.contenders import BY_HAND, STEPS
from benchmarks.device import programs, runner, timing
from benchmarks.device.courses import COURSES
from benchmarks.device.runner import Row

ESTIMATES = Path(__file__).with_name("estimates.json")  # `make accelerators` writes it
PARTS = "races", "exactness", "steps", "train", "gradients", "muon"
FIRST = [
    ("steps", BY_HAND),
    ("steps", "full"),
    ("exactness", "full"),
    ("gradients", "annotated by hand"),
    ("gradients", "autocast"),
    ("exactness", "autocast"),
    ("exactness", "Adam, int8"),
    ("gradients", programs.CUDNN),
    ("gradients", programs.BLOCKWISE),
    ("gradients", programs.OFFLOAD),
    ("steps", "stochastic, factored"),
    ("exactness", "stochastic, factored"),
    ("steps", "stochastic, bfloat16 moments"),
    ("exactness", "stochastic, bfloat16"),
    ("gradients", "autocast, float8"),
    ("steps", "stochastic, int8 moments"),
    ("exactness", "stochastic, int8"),
    ("train", BY_HAND),
    ("train", "full"),
    ("train", "stochastic, factored"),
    ("train", programs.IN_BACKWARD),
    ("exactness", "casts"),
    ("exactness", "rounding"),
    ("muon", "optax.contrib.muon"),
    ("muon", "muon"),
]


def _claims(check: Callable[[exactness.Checks], None]) -> dict[str, Any]:
    found: dict[str, Any] = {"checked": [], "failed": []}

    def require(condition: bool, claim: str) -> None:
        found["checked" if condition else "failed"].append(claim)

    check(exactness.Checks(jax.default_backend(), require=require))
    return found


def _exactness_rows(scale: programs.Scale) -> list[Row]:
    Checks = exactness.Checks
    checks: dict[str, Callable] = {
        **{name: functools.partial(Checks.mode, name=name) for name in exactness.MODES},
        **{name: functools.partial(Checks.small_leaves, name=name) for name in exactness.NARROW},
        "a state on the host": Checks.state_on_the_host,
        "autocast": Checks.autocast,
        "casts": Checks.casts_in_the_same_program,
        "rounding": Checks.rounding,
        "repeats": Checks.repeats,
        "norms": functools.partial(Checks.norms, elements=scale.elements),
        "peers": Checks.peers,
    }
    return [Row("exactness", name, functools.partial(_claims, x)) for name, x in checks.items()]


def _timed_rows(scale: programs.Scale) -> list[Row]:
    estimates = json.loads(ESTIMATES.read_text()) if scale is programs.FULL else {}
    rows, parts = [], programs.programs(scale, jax.default_backend())
    if jax.default_backend() != "gpu":
        del parts["gradients"][programs.CUDNN]
    for part, named in parts.items():
        for name, program in named.items():
            measure = functools.partial(timing.timed, program, scale.rounds)
            rows.append(
                Row(part, name, measure, next(iter(named)), estimates.get(f"{part}: {name}"))
            )
    if harness.HAS_TORCH:
        measure = functools.partial(timing.timed_in_torch, parts["steps"]["full"], scale.rounds)
        rows.append(Row("steps", "PyTorch, fused AdamW", measure, BY_HAND))
    return rows


def _rank(row: Row) -> int:
    return FIRST.index(row[:2]) if row[:2] in FIRST else len(FIRST)


def _races(args: argparse.Namespace, seconds_left: Callable[[], float]) -> bool:
    """Whether all went well. Each side needs the whole device, and so gets a process of its own."""
    has_peer = harness.HAS_TORCH and importlib.util.find_spec("transformers")
    codes = []
    for module in ("races", "torch_races") if has_peer else ("races",):
        options = ["--budget", seconds_left() / 60, "--output", args.output, "--races", *args.races]
        command = [sys.executable, "-m", f"benchmarks.device.{module}", *map(str, options)]
        codes.append(subprocess.run(command + ["--small"] * args.small).returncode)
        print(flush=True)
    return not any(codes)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--rows", nargs="+", choices=STEPS, default=STEPS, metavar="ROW", help="of steps and train"
    )
    parser.add_argument("--races", nargs="+", choices=COURSES, default=list(COURSES))
    parser.add_argument("--budget", type=float, default=8, help="in minutes (default: 8)")
    parser.add_argument("--output", type=Path, default=Path("out/device.jsonl"))
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try it on a CPU")
    args = parser.parse_args()

    def is_chosen(row: Row) -> bool:
        is_left_out = row.name in STEPS and row.name not in (BY_HAND, *args.rows)
        return row.part in args.parts and not (is_left_out and row.part != "exactness")

    seconds_left = runner.deadline(60 * args.budget)
    have_raced = "races" not in args.parts or _races(args, seconds_left)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves room for PyTorch
    scale = programs.SMALL if args.small else programs.FULL
    rows = sorted(filter(is_chosen, _timed_rows(scale) + _exactness_rows(scale)), key=_rank)
    print(f"{jax.devices()[0].device_kind}; jax {jax.__version__}, optax {optax.__version__}\n")
    results = runner.run(rows, seconds_left(), args.output)
    print(f"\nResults: {args.output}")
    runner.finish(results)
    if not have_raced:
        raise SystemExit("A race failed.")


if __name__ == "__main__":
    main()
