"""A Llama-like transformer in plain JAX, with scanned and rematerialized layers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from benchmarks.workloads import Shapes


class Size(NamedTuple):
    vocabulary: int
    width: int
    hidden: int
    layers: int
    head: int = 128


BILLION = Size(vocabulary=32000, width=2048, hidden=5632, layers=17)
SEVEN_BILLION = Size(vocabulary=32000, width=4096, hidden=11008, layers=33)
THIRTEEN_BILLION = Size(vocabulary=32000, width=5120, hidden=13824, layers=40)
LLAMA_2_7B = SEVEN_BILLION._replace(layers=32)
TWENTY_FOUR_BILLION = Size(vocabulary=32000, width=6144, hidden=16384, layers=52)
EIGHT_BILLION = Size(vocabulary=128256, width=4096, hidden=12288, layers=32)


def shapes(size: Size) -> Shapes:
    width, hidden = size.width, size.hidden
    layer = dict.fromkeys(("query", "key", "value", "out"), (width, width))
    layer |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    layer |= {"norm1": (width,), "norm2": (width,)}
    stacked = {f"layers.{name}": (size.layers, *shape) for name, shape in layer.items()}
    return stacked | {"embed": (size.vocabulary, width), "head": (width, size.vocabulary)}


def unrolled_shapes(size: Size) -> Shapes:
    """With a leaf for each layer's weight."""
    stacked = shapes(size)
    layers = {name: x[1:] for name, x in stacked.items() if "." in name}
    each = {f"{name}.{index}": x for index in range(size.layers) for name, x in layers.items()}
    return each | {name: x for name, x in stacked.items() if name not in layers}


def _norm(x: jax.Array, gain: Any = 0.0) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)
    return (wide * (1 + jnp.asarray(gain, jnp.float32))).astype(x.dtype)


def _causal_attention(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(query, key, value, is_causal=True)


def loss_function(
    size: Size, rematerialized: bool = True, attention: Callable = _causal_attention
) -> Callable[[Any, jax.Array], jax.Array]:
    """`loss(params, tokens)`, in the dtype of the weights but for norms, softmax and the loss."""

    def layer(x: jax.Array, w: dict[str, jax.Array]) -> tuple[jax.Array, None]:
        h = _norm(x, w["norm1"])
        heads = [(h @ w[k]).reshape(*x.shape[:2], -1, size.head) for k in ("query", "key", "value")]
        x += attention(*heads).reshape(x.shape) @ w["out"]
        h = _norm(x, w["norm2"])
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"], None

    def loss(params: dict[str, jax.Array], tokens: jax.Array) -> jax.Array:
        layers = {k.removeprefix("layers."): x for k, x in params.items() if "." in k}
        body = jax.checkpoint(layer) if rematerialized else layer
        x = params["embed"][tokens[:, :-1]]
        if "query" in layers:
            x, _ = jax.lax.scan(body, x, layers)
        for suffix in (f".{index}" for index in range(size.layers) if "query" not in layers):
            x, _ = body(
                x, {k.removesuffix(suffix): w for k, w in layers.items() if k.endswith(suffix)}
            )
        logits = (_norm(x) @ params["head"]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    return loss
