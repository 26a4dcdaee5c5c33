"""flan-t5-small in plain float32 JAX. Some of its activations are beyond float16."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.flax import load_file

from examples import hub

Weights = dict[str, jax.Array]
_END = 1  # the token that ends a text
_SOURCE = (
    "translate English to German: The house is wonderful, and the garden behind it is full of old "
    "trees. We would like to stay here for the whole summer, if the weather is good."
)
_TARGET = (
    "Das Haus ist wunderbar, und der Garten dahinter ist voller alter Bäume. Wir möchten den "
    "ganzen Sommer hier bleiben, wenn das Wetter gut ist."
)


def load() -> tuple[Weights, dict[str, np.ndarray]]:
    """The weights, and a batch of one translation."""
    folder = hub.locate("google/flan-t5-small")
    source, target = (hub.tokenize(folder, text) for text in (_SOURCE, _TARGET))
    texts = {"source": source, "target": target}
    batch = {name: np.append(x[x != _END], _END)[None] for name, x in texts.items()}
    return load_file(folder / "model.safetensors"), batch


def _buckets(length: int, causal: bool) -> np.ndarray:
    """Of 32 for the relative positions: near ones exactly, and up to 128 by their logarithm."""
    offset = np.arange(length)[None] - np.arange(length)[:, None]
    count, distance = (32, np.maximum(-offset, 0)) if causal else (16, np.abs(offset))
    near = count // 2
    far = near + (np.log(np.maximum(distance, 1) / near) / np.log(128 / near) * near).astype(int)
    bucket = np.where(distance < near, distance, np.minimum(far, count - 1))
    return bucket if causal else bucket + count * (offset > 0)


def _stack(weights: Weights, name: str, tokens: jax.Array, encoded: Any = None) -> jax.Array:
    def linear(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"].T

    def norm(name: str, x: jax.Array) -> jax.Array:
        scale = jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)
        return weights[f"{name}.weight"] * x * scale

    def attend(name: str, x: jax.Array, context: jax.Array, **options: Any) -> jax.Array:
        inputs = zip("qkv", (x, context, context))
        heads = [linear(f"{name}.{n}", y).reshape(*y.shape[:2], 6, -1) for n, y in inputs]
        mixed = jax.nn.dot_product_attention(*heads, scale=1.0, **options)
        return linear(f"{name}.o", mixed.reshape(*x.shape[:2], -1))

    causal, x = encoded is not None, weights["shared.weight"][tokens]
    table = weights[f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
    bias = table[_buckets(tokens.shape[1], causal)].transpose(2, 0, 1)[None]
    for index in range(8):
        layer = f"{name}.block.{index}.layer"
        y = norm(f"{layer}.0.layer_norm", x)
        x += attend(f"{layer}.0.SelfAttention", y, y, bias=bias, is_causal=causal)
        if causal:
            x += attend(f"{layer}.1.EncDecAttention", norm(f"{layer}.1.layer_norm", x), encoded)
        last = f"{layer}.{2 if causal else 1}"
        y, mlp = norm(f"{last}.layer_norm", x), f"{last}.DenseReluDense"
        x += linear(f"{mlp}.wo", jax.nn.gelu(linear(f"{mlp}.wi_0", y)) * linear(f"{mlp}.wi_1", y))
    return norm(f"{name}.final_layer_norm", x)


def loss(weights: Weights, batch: dict[str, jax.Array]) -> jax.Array:
    encoded = _stack(weights, "encoder", batch["source"])
    shifted = jnp.pad(batch["target"][:, :-1], ((0, 0), (1, 0)))
    logits = _stack(weights, "decoder", shifted, encoded) @ weights["lm_head.weight"].T
    predicted = jax.nn.log_softmax(logits)
    return -jnp.take_along_axis(predicted, batch["target"][..., None], -1).mean()
