"""`tanh(x @ w)` and its gradient in float8, by both of XLA's routes to a matmul's kernel."""

import re
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp

import optax_mp as omp
from benchmarks.accelerators import compilers, instructions
from benchmarks.accelerators.hlo import Program
from benchmarks.accelerators.report import Report
from benchmarks.harness import table_row
from benchmarks.workloads import abstract

OPERANDS = {"x": (8192, 4096), "w": (4096, 4096)}
# A real GPU times both routes, and takes the faster one for each matmul.
ROUTES = {"cuBLASLt": {"xla_gpu_enable_triton_gemm": False}, "Triton, not autotuned": {}}


def _on_float8_units(program: Program, dump: Path) -> int:
    """How many of the matmuls are float8 calls of the library, or have float8 instructions."""
    calls = program.text.count('custom_call_target="__cublas$lt$matmul$f8"')
    kernels = [file.read_text() for file in dump.glob("*.ptx")]
    return calls + sum(bool(re.search(r"wgmma\S*\.e[45]m[23]", kernel)) for kernel in kernels)


def _compiled(products: str | None, options: dict) -> tuple[Program, int]:
    loss = omp.autocast(lambda x, w: jnp.tanh(x @ w).sum(), products=products)
    operands = abstract(OPERANDS, jnp.bfloat16).values()
    with tempfile.TemporaryDirectory() as name:
        options = options | instructions.dump_options(Path(name))
        gradient, mesh = jax.grad(loss, (0, 1)), compilers.mesh("H100")
        program = compilers.compile_step(
            gradient, mesh, *operands, carry=0, options=options
        ).program
        return program, _on_float8_units(program, Path(name))


def routes(report: Report) -> None:
    if not report.on_gpu:
        return
    columns = "bfloat16, MB", "float8, MB", "ratio", "kernels", "of 3 matmuls, on the float8 units"
    report.table("a float8 matmul and its gradient", "route", *columns)
    for route, options in ROUTES.items():
        plain = _compiled(None, options)[0].cost()
        program, on_units = _compiled("float8", options)
        cost = program.cost()
        ratio = report.figure(f"float8's traffic by {route}", cost.traffic / plain.traffic, 1.7)
        if route == "cuBLASLt":
            report.holds(f"only {on_units} matmuls call cuBLASLt in float8", on_units == 3)
        megabytes = (f"{x.traffic / 1e6:.0f}" for x in (plain, cost))
        table_row(route, *megabytes, ratio, cost.kernels, on_units)
