"""The example's Llama as an expert would write it for a GPU: in bfloat16, with cuDNN."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from examples.llama.model import LAYERS, Config, Weights

Scaled = tuple[jax.Array, jax.Array]


def attention(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> jax.Array:
    """An odd length is made even by one hidden key."""
    (rows, length, *_), on_a_gpu = query.shape, jax.default_backend() == "gpu"
    options["implementation"] = "cudnn" if on_a_gpu else "xla"
    if length % 2:
        lengths = jnp.full(rows, length, jnp.int32)
        options |= dict(query_seq_lengths=lengths, key_value_seq_lengths=lengths)
    padded = (jnp.pad(x, [(0, 0), (0, length % 2), (0, 0), (0, 0)]) for x in (query, key, value))
    return jax.nn.dot_product_attention(*padded, **options)[:, :length]


def bfloat16_matmul(x: jax.Array, weight: jax.Array) -> jax.Array:
    return lax.optimization_barrier(x @ weight.T)


def _scaled(x: jax.Array, dtype: Any) -> Scaled:
    greatest = jnp.maximum(jnp.abs(x).max().astype(jnp.float32), 1e-30)
    scale = jnp.exp2(jnp.ceil(jnp.log2(greatest / float(jnp.finfo(dtype).max))))
    return lax.optimization_barrier((x * (1 / scale)).astype(dtype)), scale


def _contracted(spec: str, a: Scaled, b: Scaled) -> jax.Array:
    left, right = spec.split(",")
    summed = [
        [i for i, x in enumerate(own) if x in other]
        for own, other in ((left, right), (right, left))
    ]
    raw = lax.dot_general(a[0], b[0], (summed, ((), ())), preferred_element_type=jnp.bfloat16)
    return raw * (a[1] * b[1]).astype(raw.dtype)


def _forward(x: jax.Array, weight: jax.Array) -> tuple[jax.Array, tuple[Scaled, Scaled]]:
    a, b = _scaled(x, jnp.float8_e4m3fn), _scaled(weight, jnp.float8_e4m3fn)
    return _contracted("ti,oi", a, b), (a, b)


def _backward(saved: tuple[Scaled, Scaled], cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    grad = _scaled(cotangent, jnp.float8_e5m2)
    return _contracted("to,oi", grad, saved[1]), _contracted("to,ti", grad, saved[0])


_float8 = jax.custom_vjp(lambda x, weight: _forward(x, weight)[0])
_float8.defvjp(_forward, _backward)


def float8_matmul(x: jax.Array, weight: jax.Array) -> jax.Array:
    return _float8(x.reshape(-1, x.shape[-1]), weight).reshape(*x.shape[:-1], -1)


def _norm(config: Config, gain: jax.Array, x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + config.rms_norm_eps)
    return (gain * wide).astype(x.dtype)


def _rotated(config: Config, x: jax.Array) -> jax.Array:
    angles = jnp.arange(x.shape[1])[:, None, None] * jnp.array(config.rotary_rates)
    (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(
        x.dtype
    )


def llama_loss(config: Config, in_float8: bool = False) -> Callable:
    """Each layer saves its matmuls and its attention, and reads its weights in place."""
    matmul = float8_matmul if in_float8 else bfloat16_matmul
    saved = "attention", *(["dot_general", "reduce_max"] if in_float8 else ["barrier"])

    def policy(primitive: Any, *_: Any, **__: Any) -> bool:
        return any(word in primitive.name for word in saved)

    def loss(weights: Weights, tokens: jax.Array, documents: jax.Array | None = None) -> jax.Array:
        def layer(x: jax.Array, own: Weights) -> tuple[jax.Array, None]:
            def linear(name: str, x: jax.Array) -> jax.Array:
                return matmul(x, own[f"{name}_proj.weight"])

            h = _norm(config, own["input_layernorm.weight"], x)
            query, key, value = (
                linear(f"self_attn.{name}", h).reshape(*x.shape[:2], -1, config.head_dim)
                for name in "qkv"
            )
            mask = (
                None
                if documents is None
                else documents[:, None, :, None] == documents[:, None, None]
            )
            query, key = _rotated(config, query), _rotated(config, key)
            mixed = attention(query, key, value, mask=mask, is_causal=True)
            x += linear("self_attn.o", mixed.reshape(*x.shape[:2], -1))
            h = _norm(config, own["post_attention_layernorm.weight"], x)
            gated = jax.nn.silu(linear("mlp.gate", h)) * linear("mlp.up", h)
            return x + linear("mlp.down", gated), None

        layers = {k.removeprefix(LAYERS): x for k, x in weights.items() if k.startswith(LAYERS)}
        table = weights["embed_tokens.weight"]
        body = jax.checkpoint(layer, policy=policy, prevent_cse=False)
        x = _norm(config, weights["norm.weight"], lax.scan(body, table[tokens[:, :-1]], layers)[0])
        logits = (x @ weights.get("lm_head.weight", table).T).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    return loss
