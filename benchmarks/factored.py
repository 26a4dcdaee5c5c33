"""Factored moments with stochastic masters against optax's float32 AdamW, each at three rates."""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_mp as omp
from benchmarks import gpt2, harness
from examples import data, digits, hub, model, modes, optimizers, training
from examples.llama import config as llama_config
from examples.llama import files
from examples.llama import model as llama


class Task(NamedTuple):
    loss: Callable[[Any, Any], jax.Array]  # in float32
    weights: Callable[[int], Any]  # from a seed
    batch: Callable[[int, int], np.ndarray]  # from a step and a seed
    held_out: np.ndarray
    steps: int
    rates: tuple[float, ...]
    seeds: int = 1


def demo() -> Task:
    corpus, size = data.Corpus.of_bytes(), model.Size()
    loss, weights = model.plain_loss(size), lambda seed: model.initial_params(size, seed)
    return Task(loss, weights, corpus.batch, corpus.validation(), 400, (3e-3, 8e-3, 2e-2), 5)


def distilgpt2() -> Task:
    folder = hub.locate("distilbert/distilgpt2")
    size, weights = gpt2.load(folder)
    corpus = data.Corpus(hub.tokenize(folder, data.read_text()), 128, batch_size=2)
    loss, rates = model.plain_loss(size), (5e-5, 1.5e-4, 5e-4)
    return Task(loss, lambda _: weights, corpus.batch, corpus.validation(16), 40, rates)


def smollm2() -> Task:
    folder = hub.locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = llama_config.read(folder)
    weights = files.Reader(folder, config).read(jnp.float32)
    corpus = data.Corpus(hub.tokenize(folder, data.read_text()), 256, batch_size=1)

    def loss(weights: Any, batch: jax.Array) -> jax.Array:
        return llama.loss(config, weights, batch)

    rates = 3e-5, 1e-4, 3e-4
    return Task(loss, lambda _: weights, corpus.batch, corpus.validation(16), 30, rates)


def convolutions() -> Task:
    """The digits example, four times as wide: at its own width no leaf is large enough."""
    (images, labels), network = digits.shuffled(), digits.Network(width=64)

    def loss(params: Any, indices: jax.Array) -> jax.Array:
        x, y = jnp.asarray(images)[indices], jnp.asarray(labels)[indices]
        logits, _ = network.apply({"params": params}, x, True, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def weights(seed: int) -> Any:
        return network.init(jax.random.key(seed), images[:1], False)["params"]

    def batch(step: int, seed: int) -> np.ndarray:
        return np.random.default_rng([step, seed]).integers(digits.HELD_OUT, len(images), 64)

    return Task(loss, weights, batch, np.arange(digits.HELD_OUT)[None], 300, (3e-4, 1e-3, 3e-3), 5)


TASKS = {"demo": demo, "digits": convolutions, "distilgpt2": distilgpt2, "SmolLM2": smollm2}


def losses(task: Task, mode: str) -> np.ndarray:
    """For each rate and seed. The rate lies in the state, so one compile serves all."""

    def optimizer(peak: Any) -> optax.GradientTransformation:
        return optimizers.setup(mode, optimizers.schedule(peak, task.steps))[1]

    dtype = optimizers.setup(mode, optax.constant_schedule(0))[0]
    injected = optax.inject_hyperparams(optimizer, hyperparam_dtype=jnp.float32)
    trainer = training.Trainer(injected(0.0), omp.autocast(task.loss, dtype), task.held_out)

    def final_loss(rate: float, seed: int) -> float:
        params = omp.cast(task.weights(seed), dtype)
        name, state = f"{mode}, {rate:g}", injected(rate).init(params)
        run = trainer.train(name, (params, state), lambda i: task.batch(i, seed), task.steps)
        return run.final_loss

    return np.array([[final_loss(rate, seed) for seed in range(task.seeds)] for rate in task.rates])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--modes", nargs="+", choices=modes.MODES, default=["stochastic+factored"])
    args = parser.parse_args()
    harness.table_head("task", "mode", "loss at each rate", "best", "seeds' deviation", "gap")
    for name in args.tasks:
        task, best = TASKS[name](), {}
        for mode in dict.fromkeys(["float32", *args.modes]):
            found = losses(task, mode)
            row = found[found.mean(1).argmin()]
            best[mode] = row.mean()
            each = ", ".join(f"{rate:g}: {x:.4f}" for rate, x in zip(task.rates, found.mean(1)))
            gap = f"{best[mode] / best['float32'] - 1:+.2%}"
            harness.table_row(name, mode, each, f"{row.mean():.4f}", f"{row.std():.4f}", gap)
            jax.clear_caches()


if __name__ == "__main__":
    main()
