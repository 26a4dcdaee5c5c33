"""Llama 3's shapes for the example's plain float32 model, and the optimizers that train them."""

import functools
from collections.abc import Callable

import jax
import numpy as np
import optax

import optax_mp as omp
from examples.llama import model
from examples.llama.model import Config


def _llama(width: int, hidden: int, layers: int, head: int, tied: bool, vocabulary: int) -> Config:
    heads, rates = width // head, tuple(500_000 ** (-np.arange(0, head, 2) / head))
    return Config(
        vocabulary, width, hidden, layers, heads, heads // 4, head, 1e-5, tied, 2**17, rates
    )


EIGHT_BILLION = _llama(4096, 14336, 32, 128, False, 128256)
ONE_BILLION = _llama(2048, 8192, 16, 64, True, 128256)
TINY = _llama(128, 256, 2, 16, True, 256)

_CLIP = omp.clip_by_global_norm(1.0)
THREE_BYTES = omp.mixed_precision(
    optax.chain(_CLIP, omp.adamw(1e-4, moments="factored")), master="stochastic"
)
FULL = omp.mixed_precision(optax.chain(_CLIP, omp.adamw(1e-4)))


def _loss(
    config: Config, weights: model.Weights, tokens: jax.Array, documents: jax.Array | None = None
) -> jax.Array:
    logits = model.logits(config, weights, tokens[:, :-1], documents)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def loss_function(config: Config) -> Callable:
    """`loss(weights, tokens, documents=None)`."""
    return functools.partial(_loss, config)


def needed_operations(config: Config, tokens: int) -> int:
    """Of the weights' matmuls in a step: one forward and two backward."""
    shapes = model.shapes(config).items()
    in_layers = sum(np.prod(x) for name, x in shapes if name.endswith("proj.weight"))
    return int(6 * tokens * (in_layers + config.vocab_size * config.hidden_size))
