"""What `train_step` makes of an 8B Llama with no option, with a stand-in for cuDNN's two calls."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import optax_mp as omp
from benchmarks import cudnn_stand_ins, llamas, workloads
from benchmarks.accelerators import compilers
from benchmarks.accelerators.hlo import Program
from benchmarks.accelerators.report import Report
from benchmarks.harness import table_row
from examples.llama import model

TOKENS = 8192


class Case(NamedTuple):
    gigabytes: float
    most_matmuls: float  # that run, over those needed
    most_moved: float | None = None  # in GB
    products: str | None = None
    is_packed: bool = False


CASES = {
    "72 GB": Case(72, 1.01, 680),
    "58 GB": Case(58, 1.15),
    "72 GB, float8": Case(72, 1.01, 830, "float8"),
    "76 GB, packed documents": Case(76, 1.01, is_packed=True),
}


def plan_of(case: Case) -> omp.StepPlan:
    config, tx = llamas.EIGHT_BILLION, llamas.THREE_BYTES
    params = workloads.abstract(model.shapes(config), jnp.bfloat16)
    batch = [jax.ShapeDtypeStruct((1, TOKENS + x), jnp.int32) for x in (1, 0)[: 1 + case.is_packed]]
    arguments = params, jax.eval_shape(tx.init, params), *batch
    options = dict(max_memory=1e9 * case.gigabytes, products=case.products)
    step = omp.train_step(llamas.loss_function(config), tx, **options)
    with cudnn_stand_ins.moving_the_bytes():
        return step.plan(*compilers.placed(arguments, compilers.mesh("H100")))


def steps(report: Report) -> None:
    if not report.on_gpu:
        return
    columns = "peak, GB", "matmuls that run, over those needed", "in float8", "GB moved"
    report.table("an 8B Llama's step on 8192 tokens, by train_step", "budget", *columns)
    needed = llamas.needed_operations(llamas.EIGHT_BILLION, TOKENS)
    for name, case in CASES.items():
        if report.bounded_only and case.is_packed:
            continue
        plan = plan_of(case)
        cost = Program(plan.compiled.as_text()).cost()
        share = cost.in_float8 / cost.operations
        report.holds(f"{name}: the counter misses matmuls", cost.operations >= needed)
        report.holds(f"{name} has {share:.0%} in float8", share >= 0.9 or not case.products)
        table_row(
            name,
            report.figure(f"the peak at {name}", plan.peak_bytes / 1e9, case.gigabytes),
            report.figure(f"the matmuls at {name}", cost.operations / needed, case.most_matmuls),
            f"{share:.0%}",
            report.figure(f"the traffic at {name}", cost.traffic / 1e9, case.most_moved),
        )
