"""DPO and GRPO on the fine-tune's Llama, as trainers usually write them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.zoo.parts import Model, Size, drawn
from examples.llama import model as llama


def _on_a_llama(size: Size, loss: Callable[[jax.Array, jax.Array], jax.Array]) -> Model:
    rates = tuple(10000 ** (-np.arange(0, size.head, 2) / size.head))
    shape = size.vocabulary, size.width, 4 * size.width, size.layers, size.heads, size.heads // 2
    config = llama.Config(*shape, size.head, 1e-5, True, size.tokens, rates)
    return Model(
        drawn(llama.shapes(config)),
        lambda params, tokens: loss(llama.logits(config, params, tokens[:, :-1]), tokens[:, 1:]),
    )


def _log_probabilities(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1)[..., 0]


def dpo(size: Size, cuts_the_logits: bool = True) -> Model:
    """The first half of the batch is preferred to the second."""

    def loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
        half = len(targets) // 2
        if cuts_the_logits:
            chosen = _log_probabilities(logits[:half], targets[:half])
            rejected = _log_probabilities(logits[half:], targets[half:])
        else:
            chosen, rejected = jnp.split(_log_probabilities(logits, targets), 2)
        return -jax.nn.log_sigmoid(0.1 * (chosen.sum(1) - rejected.sum(1))).mean()

    return _on_a_llama(size, loss)


def grpo(size: Size) -> Model:
    """The last half of each sequence is the completion."""
    kept = size.tokens // 2

    def loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
        new = _log_probabilities(logits[:, -kept - 1 : -1], targets[:, -kept - 1 : -1])
        ratio = jnp.exp(new - jax.lax.stop_gradient(new))
        advantages = jnp.linspace(-1, 1, len(new))[:, None] + 0.1
        return -jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages).mean()

    return _on_a_llama(size, loss)
