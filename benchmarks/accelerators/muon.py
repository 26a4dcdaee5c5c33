"""Muon's temporaries and arithmetic, beside optax's."""

import jax
import jax.numpy as jnp
import optax

import optax_mp as omp
from benchmarks import contenders, workloads
from benchmarks.accelerators import compilers
from benchmarks.accelerators.report import Report
from benchmarks.accelerators.steps import compile_optimizer
from benchmarks.arithmetic import operations
from benchmarks.contenders import OPTAX_MUON
from benchmarks.harness import applying, table_row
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
    columns = "step", "devices", "temporaries", "moved", "arithmetic", "compile, s"
    report.table("Muon on 16 layers: bytes a parameter, and arithmetic over optax's", *columns)
    # With cuBLAS, as a real GPU's tuning chooses. Triton's kernels would move fewer bytes.
    options = {"xla_gpu_enable_triton_gemm": False} if report.on_gpu else None
    for name, devices, bound in [(OPTAX_MUON, 1, None), ("muon", 1, 2.5), ("muon", 8, 6)]:
        if report.bounded_only and bound is None:
            continue
        mesh, each = compilers.mesh(report.platform, devices), devices / workloads.size(SHAPES)
        compiled = compile_optimizer(muons[name], SHAPES, mesh, options)
        most_moved, most_arithmetic = (105, 0.75) if bound and report.on_gpu else (None, 1)
        what, share = f"{name} on {devices}", arithmetic[name] / arithmetic[OPTAX_MUON]
        table_row(
            name,
            devices,
            report.figure(f"the temporaries of {what}", compiled.temporaries * each, bound),
            report.figure(
                f"the traffic of {what}", compiled.program.cost().traffic * each, most_moved
            ),
            report.figure(f"the arithmetic of {what}", share, most_arithmetic),
            f"{compiled.seconds:.1f}",
        )
    tx = omp.muon(0.02)
    for width in (1536,) if report.bounded_only else (768, 1024, 1536, 3072):
        shapes = (width, width), (width, width), (width, 4 * width), (4 * width, width)
        layer = {f"dense{i}": abstract({"kernel": x}, jnp.float32) for i, x in enumerate(shapes)}
        params = {f"layer{i}": layer for i in range(16)}
        arguments = params, jax.eval_shape(tx.init, params), params
        compiled = compilers.compile_step(applying(tx), compilers.mesh(report.platform), *arguments)
        each = report.figure(
            f"Muon at {width}", compiled.temporaries / optax.tree.size(params), 2.5
        )
        table_row(f"with Nesterov, width {width}", 1, each, "", "", "")
