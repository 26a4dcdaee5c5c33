"""Muon's temporaries and arithmetic, beside optax's."""

import jax
import jax.numpy as jnp

from benchmarks import contenders, workloads
from benchmarks.accelerators import compilers
from benchmarks.accelerators.report import Report
from benchmarks.accelerators.steps import compile_optimizer
from benchmarks.arithmetic import operations
from benchmarks.contenders import OPTAX_MUON
from benchmarks.harness import table_row
from benchmarks.workloads import abstract

SHAPES = workloads.hidden_matrices(layers=16, width=2048)


def step(report: Report) -> None:
    if report.bounded_only and not report.on_gpu:
        return  # a TPU's compiler takes minutes
    platform = "gpu" if report.on_gpu else "tpu"
    muons, params = contenders.muons(platform), abstract(SHAPES, jnp.float32)
    arithmetic = {
        name: operations(platform, muon.step, params, jax.eval_shape(muon.init, params), params)
        for name, muon in muons.items()
    }
    report.table("Muon on 16 layers", "step", "devices", "temporaries", "arithmetic", "compile, s")
    for name, devices, bound in [(OPTAX_MUON, 1, None), ("muon", 1, 2.5), ("muon", 8, 6)]:
        if report.bounded_only and bound is None:
            continue
        compiled = compile_optimizer(muons[name], SHAPES, compilers.mesh(report.platform, devices))
        temporaries = compiled.temporaries * devices / workloads.size(SHAPES)
        table_row(
            name,
            devices,
            report.figure(f"the temporaries of {name} on {devices}", temporaries, bound),
            report.figure(
                f"the arithmetic of {name}", arithmetic[name] / arithmetic[OPTAX_MUON], 1
            ),
            f"{compiled.seconds:.1f}",
        )
    for width in (1536,) if report.bounded_only else (768, 1024, 1536, 3072):
        layer = (width, width), (width, width), (width, 4 * width), (4 * width, width)
        shapes = {f"{i}_{j}": shape for i in range(16) for j, shape in enumerate(layer)}
        compiled = compile_optimizer(muons["muon"], shapes, compilers.mesh(report.platform))
        each = compiled.temporaries / workloads.size(shapes)
        table_row(f"muon, width {width}", 1, report.figure(f"Muon at {width}", each, 2.5), "", "")
