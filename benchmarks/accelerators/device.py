"""Each program of `benchmarks.device`, compiled for an H100: whether it fits, and its estimate."""

import json
import tempfile
from pathlib import Path

import jax

from benchmarks.accelerators import compilers, instructions
from benchmarks.accelerators.report import Report
from benchmarks.arithmetic import RATES, operations
from benchmarks.device import programs
from benchmarks.harness import table_row

ESTIMATES = Path(programs.__file__).with_name("estimates.json")
USABLE = 0.75 * 80  # GB: what JAX takes unless it is told otherwise


def _peak_and_estimate(part: str, program: programs.Program) -> tuple[float, float]:
    """In GB and milliseconds. With matmuls, their time at the peak rate is added to the bytes'."""
    arguments = program.params, jax.eval_shape(program.init, program.params), program.inputs
    with tempfile.TemporaryDirectory() as folder:
        options = instructions.dump_options(Path(folder)) if part == "steps" else None
        mesh = compilers.mesh("H100")
        compiled = compilers.compile_step(program.step, mesh, *arguments, options=options)
        if part == "steps":
            seconds = instructions.estimate(compiled.program, Path(folder)).seconds
        elif part == "muon":  # optax's float32 operands are rounded by the matmuls' precision
            moving = compiled.program.cost().traffic / compilers.BYTES_A_SECOND
            seconds = moving + operations("gpu", program.step, *arguments) / RATES["float16"]
        else:
            seconds = compilers.estimated_seconds(compiled, program.step, *arguments)
    return compiled.peak / 1e9, round(1e3 * seconds, 2)


def rows(report: Report) -> None:
    """Rewrites the estimates. With `--check`, it compares those of two rows."""
    if not report.on_gpu:
        return
    report.table("the rows of benchmarks.device", "row", "GB", "ms, estimated")
    saved, estimates = json.loads(ESTIMATES.read_text()), {}
    for part, named in programs.programs(programs.FULL, "gpu").items():
        for name, program in named.items():
            key = f"{part}: {name}"
            if report.bounded_only and key not in ("steps: full", "gradients: autocast, float8"):
                continue
            if name == programs.CUDNN:
                calls = compilers.cudnn_calls(program.step, program.params, (), program.inputs)
                report.holds(f"{key} calls {calls}", len(calls) == 2)
                table_row(key, "only lowered", "")
                continue
            peak, estimates[key] = _peak_and_estimate(part, program)
            table_row(key, report.figure(f"the peak of {key}", peak, USABLE), estimates[key])
            if report.bounded_only:
                claim = f'the estimate of {key} is stale: make accelerators ARGS="--parts device"'
                report.holds(claim, estimates[key] == saved.get(key))
    if not report.bounded_only:
        ESTIMATES.write_text(json.dumps(estimates, indent=2) + "\n")
