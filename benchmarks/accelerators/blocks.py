"""What `blockwise` saves and costs, on an 8B Llama with 128,256 words, in the three-byte mode."""

from collections.abc import Callable

import jax
import numpy as np

import optax_mp as omp
from benchmarks import transformer, workloads
from benchmarks.accelerators import compilers
from benchmarks.accelerators.in_backward import THREE_BYTES, Figures, figures
from benchmarks.accelerators.report import Report
from benchmarks.harness import table_row
from examples import optimizers
from examples.llama import model, step
from examples.llama.config import Config


def in_blocks(loss: Callable) -> Callable:
    return omp.autocast(omp.blockwise(loss))


def _step(tokens: int, around_loss: Callable, in_backward: bool = False) -> Figures:
    size = transformer.EIGHT_BILLION
    return figures(THREE_BYTES, size, in_backward, batch=(1, tokens), around_loss=around_loss)


def peaks(report: Report) -> None:
    if not report.on_gpu:
        return
    columns = "tokens", "step", "GB", "temporaries, GB", "arithmetic", "estimated time"
    report.table("an 8B Llama's step under autocast; ratios are to the plain one", *columns)
    bounds = {(16384, False): 58, (16384, True): 48, (32768, False): 80}
    for tokens in (16384,) if report.bounded_only else (4096, 16384, 32768, 40960):
        plain = _step(tokens, omp.autocast)
        table_row(tokens, "plain", f"{plain.gigabytes:.1f}", "", 1, 1)
        for name, in_backward in (("blockwise", False), ("and step_in_backward", True)):
            own, what = _step(tokens, in_blocks, in_backward), f"{name} at {tokens} tokens"
            arithmetic = own.operations / plain.operations
            table_row(
                "",
                name,
                report.figure(
                    f"the peak of {what}", own.gigabytes, bounds.get((tokens, in_backward))
                ),
                f"{own.compiled.temporaries / 1e9:.1f}",
                report.figure(
                    f"the arithmetic of {what}", arithmetic, None if in_backward else 1.2
                ),
                f"{own.milliseconds / plain.milliseconds:.2f}",
            )


def fine_tune(report: Report) -> None:
    """The step of `make finetune`, for the config of Llama-2-7B."""
    if not report.on_gpu:
        return
    rates = tuple(10000 ** (-np.arange(0, 128, 2) / 128))
    config = Config(32000, 4096, 11008, 32, 32, 32, 128, 1e-5, False, 4096, rates)
    dtype, tx = optimizers.setup("stochastic+factored", optimizers.schedule(1e-4, 30))
    params = workloads.abstract(model.shapes(config), dtype)
    train_step = step.train_step(tx, step.loss_function(config, dtype), in_backward=True)
    arguments = (
        params,
        jax.eval_shape(tx.init, params),
        {},
        jax.ShapeDtypeStruct((1, 2049), np.int32),
    )
    compiled = compilers.compile_step(
        lambda *x: train_step(*x)[:2], compilers.mesh("H100"), *arguments
    )
    cell = report.figure("the peak of the 7B fine-tune", compiled.peak / 1e9, 25)
    print(f"\nH100: the fine-tune's step for Llama-2-7B takes {cell} GB at 2048 tokens")
