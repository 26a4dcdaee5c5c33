"""Llama, Mistral, Qwen2 and Qwen3 in plain float32 JAX, with the layers under a scan.

The weights have their checkpoint's names, but for "model." and the layer's number: the layers are
stacked. LoRA's `NAME.lora_A.weight` and `NAME.lora_B.weight` may stand beside any `NAME.weight`.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

Weights = dict[str, jax.Array]
LAYERS = "layers."
ADAPTED = "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"


class Config(NamedTuple):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    max_position_embeddings: int
    rotary_rates: tuple[float, ...]  # in radians a token
    window: int | None = None  # the tokens that one sees, with itself
    biased: tuple[str, ...] = ()  # the projections that have a bias
    norms_heads: bool = False
    lora_scale: float = 1.0  # alpha over the rank


def shapes(config: Config) -> dict[str, tuple[int, ...]]:
    width, hidden = config.hidden_size, config.intermediate_size
    queries, keys = (
        n * config.head_dim for n in (config.num_attention_heads, config.num_key_value_heads)
    )
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    if config.norms_heads:
        layer |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (config.head_dim,))
    found = {LAYERS + name: (config.num_hidden_layers, *shape) for name, shape in layer.items()}
    found |= {"embed_tokens": (config.vocab_size, width), "norm": (width,)}
    if not config.tie_word_embeddings:
        found["lm_head"] = found["embed_tokens"]
    biases = {f"{name}.bias": x[:2] for name, x in found.items() if name.endswith(config.biased)}
    return {f"{name}.weight": shape for name, shape in found.items()} | biases


def initial_adapters(config: Config, rank: int, seed: int = 0) -> Weights:
    """They start by changing nothing."""
    rng, adapters = np.random.default_rng(seed), {}
    for key, shape in shapes(config).items():
        if (name := key.removesuffix(".weight")).endswith(ADAPTED):
            layers, outputs, inputs = shape
            adapters[f"{name}.lora_A.weight"] = rng.normal(0, inputs**-0.5, (layers, rank, inputs))
            adapters[f"{name}.lora_B.weight"] = np.zeros((layers, outputs, rank))
    return {name: jnp.asarray(x, jnp.float32) for name, x in adapters.items()}


def _linear(config: Config, weights: Weights, name: str, x: jax.Array) -> jax.Array:
    y = x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)
    if f"{name}.lora_A.weight" in weights:
        down, up = (weights[f"{name}.lora_{half}.weight"] for half in "AB")
        y += config.lora_scale * (x @ down.T @ up.T)
    return y


def _norm(config: Config, gain: jax.Array, x: jax.Array) -> jax.Array:
    return gain * x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + config.rms_norm_eps)


def _rotate(config: Config, x: jax.Array) -> jax.Array:
    """Rotary positions. The angles are a matmul, as in most ports: 16 bits would ruin them."""
    positions = jnp.arange(x.shape[1], dtype=jnp.float32)
    angles = (positions[:, None] @ jnp.array([config.rotary_rates]))[:, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _layer(config: Config, mask: jax.Array | None, x: jax.Array, weights: Weights) -> tuple:
    linear = functools.partial(_linear, config, weights)
    h = _norm(config, weights["input_layernorm.weight"], x)
    query, key, value = (
        linear(f"self_attn.{name}_proj", h).reshape(*x.shape[:2], -1, config.head_dim)
        for name in "qkv"
    )
    if config.norms_heads:
        query = _norm(config, weights["self_attn.q_norm.weight"], query)
        key = _norm(config, weights["self_attn.k_norm.weight"], key)
    query, key = _rotate(config, query), _rotate(config, key)
    window = config.window and (config.window - 1, 0)
    mixed = jax.nn.dot_product_attention(
        query, key, value, mask=mask, is_causal=True, local_window_size=window
    )
    x += linear("self_attn.o_proj", mixed.reshape(*x.shape[:2], -1))
    h = _norm(config, weights["post_attention_layernorm.weight"], x)
    gated = jax.nn.silu(linear("mlp.gate_proj", h)) * linear("mlp.up_proj", h)
    return x + linear("mlp.down_proj", gated), None


def logits(
    config: Config, weights: Weights, tokens: jax.Array, documents: jax.Array | None = None
) -> jax.Array:
    """A token sees only those with its own number in `documents`."""
    mask = None if documents is None else documents[:, None, :, None] == documents[:, None, None]
    layers = {
        name.removeprefix(LAYERS): x for name, x in weights.items() if name.startswith(LAYERS)
    }
    table = weights["embed_tokens.weight"]
    layer = jax.checkpoint(functools.partial(_layer, config, mask))
    x, _ = jax.lax.scan(layer, table[tokens], layers)
    return _norm(config, weights["norm.weight"], x) @ weights.get("lm_head.weight", table).T


def loss(config: Config, weights: Weights, batch: jax.Array) -> jax.Array:
    predicted = logits(config, weights, batch[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(predicted, batch[:, 1:]).mean()
