"""The memory of a whole training step on one H100, and the largest Llama that fits a GPU."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import optax_mp as omp
from benchmarks import contenders, transformer, workloads
from benchmarks.accelerators.report import Report
from benchmarks.accelerators.steps import train_peak
from benchmarks.contenders import BY_HAND, STEPS, Contender
from benchmarks.harness import table_row
from benchmarks.step import RATE

GIGABYTES = 24, 48, 80
FACTORED = "stochastic, factored"
MODES = (
    BY_HAND,
    "full",
    "remainder",
    "stochastic",
    "remainder, bfloat16 moments",
    "stochastic, bfloat16 moments",
    "stochastic, int8 moments",
    "remainder, factored",
    FACTORED,
)
# The peak is close to linear in the parameters between these, and is interpolated.
SIZES = (
    transformer.BILLION,
    transformer.Size(vocabulary=32000, width=3200, hidden=8640, layers=26),
    transformer.SEVEN_BILLION,
    transformer.THIRTEEN_BILLION,
    transformer.Size(vocabulary=32000, width=6144, hidden=16384, layers=40),
)


def _billions(size: transformer.Size) -> float:
    return workloads.size(transformer.shapes(size)) / 1e9


def _kept(contender: Contender, size: transformer.Size) -> float:
    """The bytes of the weights and the state, for each parameter."""
    shapes = transformer.shapes(size)
    params = {name: jax.ShapeDtypeStruct(x, contender.dtype) for name, x in shapes.items()}
    arrays = jax.tree.leaves((params, jax.eval_shape(contender.init, params)))
    return sum(x.size * x.dtype.itemsize for x in arrays) / workloads.size(shapes)


def largest_models(report: Report) -> None:
    if not report.on_gpu:
        return
    large = transformer.THIRTEEN_BILLION
    sizes = [large] if report.bounded_only else list(SIZES)
    columns = [] if report.bounded_only else [f"fits {limit} GB" for limit in GIGABYTES]
    title = "a Llama's whole step, at 2048 tokens, with each layer rematerialized"
    report.table(title, "step", "bytes kept a parameter", "13.0B, GB", *columns)
    for name in [FACTORED] if report.bounded_only else MODES:
        peaks: dict[transformer.Size, float] = {}
        for size in sizes:
            if size == large or max(peaks.values(), default=0) < max(GIGABYTES):
                peaks[size] = train_peak(STEPS[name], size, "H100")
        fitting = np.interp(GIGABYTES, list(peaks.values()), list(map(_billions, peaks)))
        kept_bound, peak_bound = (3.05, 72) if name == FACTORED else (None, None)
        table_row(
            name,
            report.figure(f"the state of {name}", _kept(STEPS[name], large), kept_bound),
            report.figure(f"the 13B peak of {name}", peaks[large], peak_bound),
            *(f"{billions:.1f}B" for billions in fitting[: len(columns)]),
        )


def accumulation(report: Report) -> None:
    if not report.on_gpu:
        return
    size = transformer.SEVEN_BILLION
    title = f"a 7B Llama's whole step: {FACTORED}"
    report.table(title, "accumulation", "bytes a parameter")
    rows: dict[str, tuple[dict[str, Any], float | None]] = {
        "none": ({}, None),
        "accumulate=4": ({"accumulate": 4}, None),
        "accumulate=4, in bfloat16": ({"accumulate": 4, "accumulator_dtype": jnp.bfloat16}, 8),
    }
    for name, (options, bound) in rows.items():
        if bound or not report.bounded_only:
            adamw = omp.adamw(RATE, moments="factored")
            contender = contenders.ours(None, adamw, master="stochastic", **options)
            each = train_peak(contender, size, "H100") / _billions(size)
            table_row(name, report.figure(f"the 7B peak with {name}", each, bound))
