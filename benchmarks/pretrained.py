"""How far pretrained language models are from float32 under autocast, at 1024 tokens."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import optax_mp as omp
from benchmarks import gpt2, harness
from examples import data, hub, model, training
from examples.llama import config as llama_config
from examples.llama import files
from examples.llama import model as llama

Model = tuple[Callable[[Any, jax.Array], jax.Array], Any, np.ndarray]
"""Log-probabilities as a function of weights and tokens; float32 weights; and a text's tokens."""


def smollm2() -> Model:
    folder = hub.locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = llama_config.read(folder)
    weights = files.Reader(folder, config).read(jnp.float32)

    def predict(weights: Any, tokens: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(llama.logits(config, weights, tokens))

    return predict, omp.cast(weights, jnp.float32), hub.tokenize(folder, data.read_text())


def distilgpt2() -> Model:
    folder = hub.locate("distilbert/distilgpt2")
    size, weights = gpt2.load(folder)
    graph = nnx.graphdef(nnx.eval_shape(lambda: model.Transformer(size, nnx.Rngs(0))))

    def predict(weights: Any, tokens: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(nnx.merge(graph, weights)(tokens))

    return predict, weights, hub.tokenize(folder, data.read_text())


MODELS = {"SmolLM2-135M-Instruct": smollm2, "distilgpt2": distilgpt2}


def compare(name: str, length: int) -> None:
    predict, weights, tokens = MODELS[name]()
    inputs, targets = tokens[None, :length], tokens[None, 1 : length + 1, None]
    with jax.default_matmul_precision("highest"):
        exact = training.jit(predict)(weights, inputs)

    def loss(predicted: jax.Array) -> str:
        return f"{-jnp.take_along_axis(predicted, targets, -1).mean():.4f}"

    harness.table_row(name, "float32", loss(exact), "", "")
    autocast = functools.partial(omp.autocast, predict)
    for label, fn in {"autocast": autocast(), '`lower=".*"`': autocast(lower=".*")}.items():
        predicted = training.jit(fn)(weights, inputs)
        divergence = (jnp.exp(exact) * (exact - predicted)).sum(-1).mean()
        share = omp.precision_report(fn, weights, inputs).share(jnp.bfloat16)
        harness.table_row("", label, loss(predicted), f"{divergence:.2g}", f"{share:.3%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    args = parser.parse_args()
    harness.table_head("model", "run", "loss", "KL from float32", "arithmetic in bfloat16")
    for name in args.models:
        compare(name, length=1024)


if __name__ == "__main__":
    main()
