"""The time to trace a transformer's gradient under autocast, beside the same without it."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import optax_mp as omp
from benchmarks import harness, transformer
from examples import model

TOKENS = jax.ShapeDtypeStruct((4, 65), jnp.int32)


def scanned(layers: int) -> tuple[Callable, Any]:
    size = transformer.BILLION._replace(layers=layers)
    shapes = transformer.shapes(size)
    params = {name: jax.ShapeDtypeStruct(shape, jnp.bfloat16) for name, shape in shapes.items()}
    return transformer.loss_function(size), params


def unrolled(layers: int) -> tuple[Callable, Any]:
    size = model.Size(layers=layers)
    params = jax.eval_shape(lambda: omp.cast(model.initial_params(size), jnp.bfloat16))
    return model.plain_loss(size), params


def seconds(loss: Callable, params: Any) -> float:
    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(jax.grad(loss)).trace(params, TOKENS)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    harness.describe_machine()
    harness.table_head("model", "layers", "plain, s", "under autocast, s", "ratio")
    for name, build in (("plain JAX, scanned", scanned), ("Flax NNX, unrolled", unrolled)):
        for layers in (4, 40):
            loss, params = build(layers)
            both = loss, omp.autocast(loss)
            rounds = [[seconds(fn, params) for fn in both] for _ in range(args.rounds)]
            plain, cast = map(statistics.median, zip(*rounds))
            harness.table_row(name, layers, f"{plain:.2f}", f"{cast:.2f}", f"{cast / plain:.2f}")


if __name__ == "__main__":
    main()
