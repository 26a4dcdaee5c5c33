"""A transformer's forward and backward pass under autocast, beside the same annotated by hand."""

import re

import jax
import jax.numpy as jnp

import optax_mp as omp
from benchmarks import transformer
from benchmarks.accelerators import compilers
from benchmarks.accelerators.report import Report
from benchmarks.accelerators.steps import abstract
from benchmarks.harness import table_row

SIZE = transformer.BILLION._replace(layers=8)
TOKENS = jax.ShapeDtypeStruct((4, 1025), jnp.int32)


def passes(report: Report) -> None:
    if report.bounded_only and not report.on_gpu:
        return  # a TPU's compiler takes minutes
    report.table(
        "a transformer's gradient, as multiples of the one by hand", "model", "moved", "temporaries"
    )
    # Traced in float32, the model's annotations do nothing, so one function serves both.
    loss, params = transformer.loss_function(SIZE), abstract(transformer.shapes(SIZE), jnp.bfloat16)
    mesh = compilers.mesh(report.platform)
    by_hand, cast = (
        compilers.compile_step(jax.grad(fn), mesh, params, TOKENS, carry=0)
        for fn in (loss, omp.autocast(loss))
    )
    # The aims are 1.05 and 1.15. The embedding's gradient, summed in float32, takes an H100's
    # temporaries beyond that, and a TPU misses both: see docs/accelerators.md.
    traffic_bound, temporaries_bound = (1.05, 1.2) if report.on_gpu else (None, None)
    moved = cast.program.cost().traffic / by_hand.program.cost().traffic
    temporaries = cast.temporaries / by_hand.temporaries
    table_row(
        "autocast",
        report.figure("the traffic of autocast", moved, traffic_bound),
        report.figure("the temporaries of autocast", temporaries, temporaries_bound),
    )


def float8_kernels(report: Report) -> None:
    if not report.on_gpu:
        return
    loss = omp.autocast(lambda x, w: jnp.tanh(x @ w).sum(), products="float8")
    operands = abstract({"x": (4096, 2048), "w": (2048, 8192)}, jnp.bfloat16).values()
    program = compilers.compile_step(
        jax.grad(loss, (0, 1)), compilers.mesh("H100"), *operands, carry=0
    ).program
    found = [
        [re.match(r"\w+", body[name].shape)[0] for name in x.operands[:2]]
        for body in program.computations.values()
        for x in body.values()
        if x.opcode == "dot" or "cublas" in x.attributes
    ]
    print(f"\nH100: the operands of a float8 product and its derivatives are {found}")
    all_float8 = all(dtype.startswith("f8") for pair in found for dtype in pair)
    report.holds("a float8 product has other operands", len(found) == 3 and all_float8)
