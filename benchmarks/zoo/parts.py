"""What the models share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax


class Size(NamedTuple):
    vocabulary: int = 128256
    width: int = 2048
    layers: int = 16
    head: int = 128
    batch: int = 8
    tokens: int = 2048

    @property
    def heads(self) -> int:
        return self.width // self.head


class Model(NamedTuple):
    init: Callable[[jax.Array], Any]
    loss: Callable[[Any, jax.Array], jax.Array]  # of the weights, and tokens (batch, tokens + 1)
    stacked: dict[str, tuple[int, ...]] | None = None


def drawn(shapes: dict[str, tuple[int, ...]]) -> Callable[[jax.Array], dict[str, jax.Array]]:
    def init(key: jax.Array) -> dict[str, jax.Array]:
        pairs = zip(shapes.items(), jax.random.split(key, len(shapes)))
        return {name: 0.05 * jax.random.normal(own, shape) for (name, shape), own in pairs}

    return init


def next_token_loss(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
