"""A Llama, such as SmolLM2, in plain float32 JAX. The weights keep their checkpoint's names."""

import json
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from safetensors.flax import load_file

Weights = dict[str, jax.Array]


class Config(NamedTuple):
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    rms_norm_eps: float
    rope_theta: float


def load(folder: Path) -> tuple[Config, Weights]:
    """The weights have the dtype that they were saved in."""
    saved = json.loads((folder / "config.json").read_text())
    extras = [key for key in ("rope_scaling", "attention_bias", "mlp_bias") if saved.get(key)]
    if saved.get("model_type") != "llama" or extras:
        raise SystemExit(
            f"{folder} holds a {saved.get('model_type')} model with {extras or 'no extras'}. This "
            "example runs plain Llamas, such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    return Config(*(saved[key] for key in Config._fields)), load_file(folder / "model.safetensors")


def _rotate(x: jax.Array, theta: float) -> jax.Array:
    """Rotary positions. The angles are a matmul, as in most ports: 16 bits would ruin them."""
    _, length, _, size = x.shape
    rates = theta ** (-jnp.arange(0, size, 2) / size)
    angles = (rates[:, None] @ jnp.arange(length, dtype=jnp.float32)[None]).T[:, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Llama(NamedTuple):
    """`adapters` may hold LoRA's `NAME.lora_A.weight` and `NAME.lora_B.weight` for any layer."""

    config: Config
    weights: Weights
    adapters: Weights

    def linear(self, name: str, x: jax.Array) -> jax.Array:
        y = x @ self.weights[f"{name}.weight"].T
        if f"{name}.lora_A.weight" in self.adapters:
            down, up = (self.adapters[f"{name}.lora_{half}.weight"] for half in "AB")
            y += x @ down.T @ up.T
        return y

    def norm(self, name: str, x: jax.Array) -> jax.Array:
        mean_square = jnp.mean(x**2, axis=-1, keepdims=True)
        gain = self.weights[f"{name}.weight"]
        return gain * x * jax.lax.rsqrt(mean_square + self.config.rms_norm_eps)

    def attention(self, name: str, x: jax.Array) -> jax.Array:
        def heads(projection: str, count: int) -> jax.Array:
            return self.linear(f"{name}.{projection}", x).reshape(*x.shape[:2], count, -1)

        config = self.config
        query = _rotate(heads("q_proj", config.num_attention_heads), config.rope_theta)
        key = _rotate(heads("k_proj", config.num_key_value_heads), config.rope_theta)
        value = heads("v_proj", config.num_key_value_heads)
        mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        return self.linear(f"{name}.o_proj", mixed.reshape(*x.shape[:2], -1))

    def mlp(self, name: str, x: jax.Array) -> jax.Array:
        gate = jax.nn.silu(self.linear(f"{name}.gate_proj", x))
        return self.linear(f"{name}.down_proj", gate * self.linear(f"{name}.up_proj", x))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        table = self.weights["model.embed_tokens.weight"]
        x = table[tokens]
        for index in range(self.config.num_hidden_layers):
            name = f"model.layers.{index}"
            x += self.attention(f"{name}.self_attn", self.norm(f"{name}.input_layernorm", x))
            x += self.mlp(f"{name}.mlp", self.norm(f"{name}.post_attention_layernorm", x))
        return self.norm("model.norm", x) @ self.weights.get("lm_head.weight", table).T


def log_probabilities(
    config: Config, weights: Weights, adapters: Weights, tokens: jax.Array
) -> jax.Array:
    """Of each next token, at each position."""
    return jax.nn.log_softmax(Llama(config, weights, adapters)(tokens))


def loss(config: Config, weights: Weights, adapters: Weights, batch: jax.Array) -> jax.Array:
    predicted = log_probabilities(config, weights, adapters, batch[:, :-1])
    return -jnp.take_along_axis(predicted, batch[:, 1:, None], axis=-1).mean()
