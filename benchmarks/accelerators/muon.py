"""Muon's temporaries and arithmetic, beside optax's."""

from benchmarks import contenders, workloads
from benchmarks.accelerators import compilers
from benchmarks.accelerators.report import Report
from benchmarks.accelerators.steps import compile_optimizer
from benchmarks.harness import table_row

SHAPES = workloads.hidden_matrices(layers=16, width=2048)


def _plain_arithmetic(steps: int = 5) -> int:
    """The operations in the products of the plain iteration, which optax runs."""
    return sum(steps * 2 * m * m * (2 * n + m) for m, n in map(sorted, SHAPES.values()))


def step(report: Report) -> None:
    title = "Muon on 16 layers"
    report.table(
        title, "step", "devices", "temporaries", "arithmetic, over the plain form's", "compile, s"
    )
    muons = contenders.muons("gpu" if report.on_gpu else "tpu")
    rows = [(contenders.OPTAX_MUON, 1, None), ("muon", 1, 2.5), ("muon", 8, 6)]
    for name, devices, bound in rows[report.bounded_only :]:
        compiled = compile_optimizer(muons[name], SHAPES, compilers.mesh(report.platform, devices))
        temporaries = compiled.temporaries * devices / workloads.size(SHAPES)
        arithmetic = compiled.arithmetic * (devices if bound else 1) / _plain_arithmetic()
        table_row(
            name,
            devices,
            report.figure(f"Muon's temporaries on {devices}", temporaries, bound),
            report.figure(f"Muon's arithmetic on {devices}", arithmetic, bound and 1),
            f"{compiled.seconds:.1f}",
        )
