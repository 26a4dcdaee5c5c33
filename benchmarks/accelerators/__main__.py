"""Compiles steps for an H100 and a TPU v6e. The figures are bytes and counts, not times."""

import argparse
from pathlib import Path

from benchmarks.accelerators import (
    autocast,
    blocks,
    budgets,
    compilers,
    counter,
    device,
    fitting,
    float8,
    in_backward,
    muon,
    narrow_stores,
    numerics,
    offload,
    plot,
    speed,
    steps,
    unrolled,
    zoo,
)
from benchmarks.accelerators.report import Report

PARTS = {
    "counter": counter.check,
    "steps": steps.optimizer_steps,
    "numerics": numerics.check,
    "stores": narrow_stores.check,
    "leaves": steps.many_leaves,
    "train": steps.train_steps,
    "fitting": fitting.largest_models,
    "accumulation": fitting.accumulation,
    "backward": in_backward.peaks,
    "backward-others": in_backward.other_optimizers,
    "backward-fitting": in_backward.largest_model,
    "blocks": blocks.peaks,
    "zoo": zoo.table,
    "zoo-targets": zoo.targets,
    "head": blocks.sharded_head,
    "budgets": budgets.plans,
    "speed": speed.steps,
    "unrolled": unrolled.halved,
    "muon": muon.step,
    "offload": offload.peaks,
    "autocast": autocast.passes,
    "cache": autocast.cache_in_place,
    "cudnn": blocks.cudnn,
    "recompute": autocast.recomputation,
    "sums": autocast.sums_across_devices,
    "float8": float8.routes,
    "device": device.rows,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make accelerators ARGS=", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--platforms", nargs="+", choices=compilers.PLATFORMS, default=["H100"])
    parser.add_argument("--check", action="store_true", help="only the figures that have a bound")
    parser.add_argument("--plot", type=Path, default=Path("out/memory.png"))
    args = parser.parse_args()
    reports = [Report(platform, args.check) for platform in args.platforms]
    for part in args.parts:
        for report in reports:
            PARTS[part](report)
    if "steps" in args.parts and not args.check:
        plot.save(reports, args.plot)
    failures = [failure for report in reports for failure in report.failures]
    print("", *failures, sep="\n")
    print(f"bounds: {sum(report.passed for report in reports)} passed, {len(failures)} failed")
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
