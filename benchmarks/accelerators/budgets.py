"""What `train_step` chooses for an H100, from shapes alone, with a stand-in for cuDNN."""

import contextlib
import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import optax_mp as omp
from benchmarks import cudnn_stand_ins, transformer, workloads
from benchmarks.accelerators import compilers
from benchmarks.accelerators.in_backward import THREE_BYTES, TWO_BYTES
from benchmarks.accelerators.report import Report
from benchmarks.harness import table_row
from benchmarks.transformer import EIGHT_BILLION, LLAMA_2_7B
from examples.llama import model as llama

_MANUAL = Path(__file__).parents[2] / "docs/memory.md"
_WORKSPACE = 2**25
LARGEST = transformer.Size(vocabulary=32000, width=6656, hidden=17920, layers=60)
_RATES = tuple(10000 ** (-np.arange(0, 128, 2) / 128))
LLAMA_2 = llama.Config(32000, 4096, 11008, 32, 32, 32, 128, 1e-5, False, 4096, _RATES)
MISTRAL = LLAMA_2._replace(intermediate_size=14336, num_key_value_heads=8, window=4096)


class Case(NamedTuple):
    size: transformer.Size | llama.Config
    gigabytes: float
    expected: tuple[str, ...] | None = None
    tokens: int = 2048
    tx: Any = THREE_BYTES
    has_checkpoints: bool = True
    devices: int = 1


CASES = {
    "6.7B, no checkpoints": Case(LLAMA_2_7B, 24, has_checkpoints=False),
    "6.7B": Case(LLAMA_2_7B, 76, ()),
    "8B, 16,384 tokens": Case(EIGHT_BILLION, 54, (), 16384),
    "8B, 32,768 tokens": Case(EIGHT_BILLION, 64, ("offload",), 32768),
    "32.5B, two bytes": Case(LARGEST, 72, tx=TWO_BYTES),
    "6.7B on eight devices, no checkpoints": Case(LLAMA_2_7B, 16, has_checkpoints=False, devices=8),
    "the fine-tune of Llama-2-7B (6.7B)": Case(LLAMA_2, 24),
    "the fine-tune of Mistral 7B (7.2B)": Case(MISTRAL, 26),
}
BOUNDED = "6.7B, no checkpoints", "8B, 32,768 tokens"


def _plan(case: Case) -> omp.StepPlan:
    if isinstance(case.size, llama.Config):
        shapes, loss = llama.shapes(case.size), functools.partial(llama.loss, case.size)
    else:
        shapes = transformer.shapes(case.size)
        loss = transformer.loss_function(case.size, case.has_checkpoints)
    params = workloads.abstract(shapes, jnp.bfloat16)
    tokens = jax.ShapeDtypeStruct((case.devices, case.tokens + 1), jnp.int32)
    arguments = params, jax.eval_shape(case.tx.init, params), tokens
    step = omp.train_step(loss, case.tx, max_memory=1e9 * case.gigabytes)
    with cudnn_stand_ins.moving_the_bytes():
        return step.plan(*compilers.placed(arguments, compilers.mesh("H100", case.devices)))


def _check_the_manual(report: Report) -> None:
    """Its first example must also fit a real GPU, whose compile adds a matmul's workspace."""
    names: dict[str, Any] = {}
    with contextlib.redirect_stdout(None):
        exec(re.findall(r"```python\n(.*?)```", _MANUAL.read_text(), re.DOTALL)[0], names)
    arguments = [names[x] for x in ("params", "state", "tokens")]
    plan = names["step"].plan(*compilers.placed(arguments, compilers.mesh("H100")))
    budget = plan.max_bytes / 1e9
    report.holds(
        f"the manual's example gets {plan.remedies}", plan.remedies == names["plan"].remedies
    )
    peak = report.figure("the manual's example", (plan.peak_bytes + _WORKSPACE) / 1e9, budget)
    table_row("the manual's example", budget, ", ".join(plan.remedies), peak, len(plan.tried))


def plans(report: Report) -> None:
    if not report.on_gpu:
        return
    report.table("train_step's plans", "model", "budget, GB", "remedies", "GB", "compiles")
    _check_the_manual(report)
    for name in BOUNDED if report.bounded_only else CASES:
        case, plan = CASES[name], _plan(CASES[name])
        report.holds(f"{name} gets {plan.remedies}", case.expected in (None, plan.remedies))
        report.holds(f"{name} takes {len(plan.tried)} compiles", len(plan.tried) <= 3)
        peak = report.figure(f"the peak of {name}", plan.peak_bytes / 1e9, case.gigabytes)
        table_row(name, case.gigabytes, ", ".join(plan.remedies) or "none", peak, len(plan.tried))
