"""Checks exactness on the GPU or TPU that JAX finds, and times the steps there.

The most valuable rows come first. It needs only jax and optax; PyTorch joins in if installed.
"""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import optax

from benchmarks import exactness, harness
from benchmarks.contenders import BY_HAND, STEPS
from benchmarks.device import programs, runner, timing
from benchmarks.device.runner import Row

ESTIMATES = Path(__file__).with_name("estimates.json")  # `make accelerators` writes it
PARTS = "exactness", "steps", "train", "gradients", "muon"
FIRST = [
    ("steps", BY_HAND),
    ("steps", "full"),
    ("exactness", "full"),
    ("gradients", "annotated by hand"),
    ("gradients", "autocast"),
    ("exactness", "autocast"),
    ("exactness", "Adam, int8"),
    ("exactness", "attention"),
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
    kernel = "cudnn" if jax.default_backend() == "gpu" else jax.nn.dot_product_attention
    checks: dict[str, Callable] = {
        **{name: functools.partial(Checks.mode, name=name) for name in exactness.MODES},
        **{name: functools.partial(Checks.small_leaves, name=name) for name in exactness.NARROW},
        "attention": functools.partial(Checks.attention, kernel=kernel),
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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--rows", nargs="+", choices=STEPS, default=STEPS, metavar="ROW", help="of steps and train"
    )
    parser.add_argument("--budget", type=float, default=8, help="in minutes (default: 8)")
    parser.add_argument("--output", type=Path, default=Path("out/device.jsonl"))
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try it on a CPU")
    args = parser.parse_args()

    def is_chosen(row: Row) -> bool:
        is_left_out = row.name in STEPS and row.name not in (BY_HAND, *args.rows)
        return row.part in args.parts and not (is_left_out and row.part != "exactness")

    scale = programs.SMALL if args.small else programs.FULL
    rows = sorted(filter(is_chosen, _timed_rows(scale) + _exactness_rows(scale)), key=_rank)
    print(f"{jax.devices()[0].device_kind}; jax {jax.__version__}, optax {optax.__version__}\n")
    results = runner.run(rows, 60 * args.budget, args.output)
    print(f"\nResults: {args.output}")
    if failures := sum(bool(result.get("failed")) for result in results):
        raise SystemExit(f"{failures} of {len(results)} rows failed.")


if __name__ == "__main__":
    main()
