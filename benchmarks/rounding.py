"""What `rounding_report` finds in pretrained models, and its time, memory and compiles."""

import argparse
import concurrent.futures
import functools
import multiprocessing
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import optax_mp as omp
from benchmarks import harness, t5
from examples import data, hub, model, training
from examples.llama import config as llama_config
from examples.llama import files
from examples.llama import model as llama

Case = tuple[Callable, Any, Any, Any]  # a loss, its weights, a batch, and the dtype to try


def flan_t5() -> Case:
    return t5.loss, *t5.load(), jnp.float16


def smollm2() -> Case:
    folder = hub.locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = llama_config.read(folder)
    weights = files.Reader(folder, config).read(jnp.float32)
    batch = hub.tokenize(folder, data.read_text())[None, :257]

    def loss(weights: Any, batch: jax.Array) -> jax.Array:
        return llama.loss(config, weights, batch)

    return loss, omp.cast(weights, jnp.float32), batch, jnp.bfloat16


def demo(layers: int) -> Case:
    size = model.Size(layers=layers)
    batch = data.Corpus.of_bytes().batch(0)
    return model.plain_loss(size), model.initial_params(size), batch, jnp.bfloat16


CASES = {
    "flan-t5-small": flan_t5,
    "SmolLM2": smollm2,
    "4 layers": functools.partial(demo, 4),
    "40 layers": functools.partial(demo, 40),
}


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def in_float32(name: str) -> tuple[float, float]:
    loss, weights, batch, _ = CASES[name]()
    return float(jax.jit(loss)(weights, batch)), _peak_megabytes()


def reported(name: str, plot: Path) -> tuple[float, int, float, float]:
    """The seconds, the compiles of the model, the peak memory, and the loss with `keep`."""
    loss, weights, batch, dtype = CASES[name]()
    compiles = []

    def count(event: str, _: float, fun_name: str = "", **__: Any) -> None:
        if event.endswith("backend_compile_duration"):
            compiles.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(count)
    start = time.perf_counter()
    report = omp.rounding_report(omp.autocast(loss, dtype), weights, batch)
    costs = time.perf_counter() - start, len(compiles), _peak_megabytes()
    if report.keep:
        print(report)
        training.save(report.plot(), plot)
    mended = training.jit(omp.autocast(loss, dtype, keep=report.keep))
    return *costs, float(mended(weights, batch))


def in_a_new_process(fn: Callable, *args: Any) -> Any:
    """So that each has a peak of its own."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--plot", type=Path, default=Path("out/rounding.png"))
    args = parser.parse_args()
    harness.describe_machine()
    rows = []
    for name in args.models:
        exact, baseline = in_a_new_process(in_float32, name)
        seconds, compiles, peak, loss = in_a_new_process(reported, name, args.plot)
        costs = f"{seconds:.0f}", compiles, f"{peak / baseline:.2f}"
        rows.append((name, *costs, f"{exact:.4f}", f"{loss:.4f}"))
    harness.table_head("model", "seconds", "compiles", "memory over float32's", "loss", "with keep")
    for row in rows:
        harness.table_row(*row)


if __name__ == "__main__":
    main()
