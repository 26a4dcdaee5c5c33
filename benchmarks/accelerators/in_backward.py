"""What `step_in_backward` saves and costs, on a Llama with every layer rematerialized."""

import collections
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_mp as omp
from benchmarks import harness, transformer, workloads
from benchmarks.accelerators import compilers
from benchmarks.accelerators.fitting import GIGABYTES
from benchmarks.accelerators.report import Report
from benchmarks.arithmetic import operations
from benchmarks.harness import table_row
from benchmarks.step import RATE
from examples import optimizers

CLIP, FACTORED = omp.clip_by_global_norm(1.0), omp.adamw(RATE, moments="factored")
THREE_BYTES = omp.mixed_precision(optax.chain(CLIP, FACTORED), master="stochastic")
TWO_BYTES = omp.mixed_precision(optax.chain(CLIP, optimizers.adafactor(RATE)), master="stochastic")
ONE_PASS = omp.mixed_precision(FACTORED, master="stochastic", skip_nonfinite=False)
_COLLECTIVE = re.compile(
    r" (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)


class Figures(NamedTuple):
    compiled: compilers.Compiled
    parameters: int
    operations: int
    milliseconds: float

    @property
    def gigabytes(self) -> float:
        return self.compiled.peak / 1e9

    @property
    def bytes_each(self) -> float:
        return self.compiled.peak / self.parameters

    @property
    def collectives(self) -> collections.Counter:
        return collections.Counter(_COLLECTIVE.findall(self.compiled.program.text))


def figures(
    tx: optax.GradientTransformation,
    size: transformer.Size,
    in_backward: bool,
    *,
    batch: tuple[int, int] = (2, 1024),
    shapes: Callable = transformer.shapes,
    around_loss: Callable = lambda loss: loss,
    devices: int = 1,
) -> Figures:
    loss = around_loss(transformer.loss_function(size))

    def step(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any]:
        return harness.applying(tx)(
            params, state, omp.value_and_grad(loss, state)(params, tokens)[1]
        )

    params = workloads.abstract(shapes(size), jnp.bfloat16)
    tokens = jax.ShapeDtypeStruct((batch[0], batch[1] + 1), jnp.int32)
    arguments = params, jax.eval_shape(tx.init, params), tokens
    fn = omp.step_in_backward(step) if in_backward else step
    compiled = compilers.compile_step(fn, compilers.mesh("H100", devices), *arguments)
    milliseconds = 1e3 * compilers.estimated_seconds(compiled, fn, *arguments)
    return Figures(
        compiled, workloads.size(shapes(size)), operations("gpu", fn, *arguments), milliseconds
    )


def peaks(report: Report) -> None:
    if not report.on_gpu:
        return
    columns = "GB", "arithmetic", "estimated time", "tracing and compiling"
    report.table(
        "the three-byte mode at 2048 tokens; ratios are to the plain step", "step", *columns
    )
    size = transformer.LLAMA_2_7B
    plain = figures(THREE_BYTES, size, False)
    table_row("6.7B, plain", f"{plain.gigabytes:.1f}", 1, 1, 1)
    for name, tx, bounds in (
        ("two passes", THREE_BYTES, (1.75, None)),
        ("one pass", ONE_PASS, (1, 1.05)),
    ):
        own = figures(tx, size, True)
        table_row(
            f"6.7B, {name}",
            report.figure(f"the peak with {name}", own.gigabytes, 24.5),
            report.figure(
                f"the arithmetic of {name}", own.operations / plain.operations, bounds[0]
            ),
            report.figure(f"the time of {name}", own.milliseconds / plain.milliseconds, bounds[1]),
            f"{own.compiled.seconds / plain.compiled.seconds:.2f}",
        )
    large = figures(THREE_BYTES, transformer.TWENTY_FOUR_BILLION, True)
    table_row("24B, two passes", report.figure("the 24B peak", large.gigabytes, 80), "", "", "")


def other_optimizers(report: Report) -> None:
    if not report.on_gpu or report.bounded_only:
        return
    columns = "plain", "in the backward pass", "tracing and compiling"
    report.table("a whole step's bytes a parameter", "step", *columns)
    muon = omp.muon(stacked={"^layers": 1})
    accumulating = dict(master="stochastic", accumulate=4, accumulator_dtype=jnp.bfloat16)
    size, small = transformer.LLAMA_2_7B, transformer.BILLION._replace(layers=12)
    unrolled = dict(batch=(1, 512), shapes=transformer.unrolled_shapes)
    rows = {
        "6.7B, float32 Adam": (omp.mixed_precision(optax.chain(CLIP, omp.adamw(RATE))), size, {}),
        "6.7B, Muon": (omp.mixed_precision(optax.chain(CLIP, muon)), size, {}),
        "6.7B, three bytes, accumulate=4": (
            omp.mixed_precision(optax.chain(CLIP, FACTORED), **accumulating),
            size,
            {},
        ),
        "6.7B, three bytes, under autocast": (THREE_BYTES, size, {"around_loss": omp.autocast}),
        "12 unrolled layers, three bytes, 512 tokens": (THREE_BYTES, small, unrolled),
    }
    for name, (tx, size, options) in rows.items():
        plain, own = (figures(tx, size, flag, **options) for flag in (False, True))
        table_row(
            name,
            f"{plain.bytes_each:.2f}",
            f"{own.bytes_each:.2f}",
            f"{own.compiled.seconds / plain.compiled.seconds:.2f}",
        )
    for flag in (False, True):
        sharded = figures(THREE_BYTES, transformer.LLAMA_2_7B, flag, batch=(16, 1024), devices=8)
        print(
            f"\non eight devices, {flag=}: {sharded.gigabytes:.1f} GB, {dict(sharded.collectives)}"
        )


def largest_model(report: Report) -> None:
    if not report.on_gpu or report.bounded_only:
        return
    sizes = transformer.LLAMA_2_7B, transformer.THIRTEEN_BILLION, transformer.TWENTY_FOUR_BILLION
    columns = [f"fits {limit} GB" for limit in GIGABYTES]
    report.table("the largest Llama with step_in_backward", "mode", "13.0B, GB", *columns)
    for name, tx, layers in (("three bytes", THREE_BYTES, 56), ("two bytes", TWO_BYTES, 96)):
        steps = [figures(tx, size, True) for size in (*sizes, sizes[-1]._replace(layers=layers))]
        billions = np.interp(
            GIGABYTES, [x.gigabytes for x in steps], [x.parameters / 1e9 for x in steps]
        )
        table_row(name, f"{steps[1].gigabytes:.0f}", *(f"{x:.1f}B" for x in billions))
