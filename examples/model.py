"""GPT-2's architecture in Flax NNX. It is plain float32, and its loss runs under autocast."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import optax_mp as omp

Loss = Callable[[Any, jax.Array], jax.Array]


class Size(NamedTuple):
    vocabulary: int = 256
    length: int = 64
    width: int = 64
    heads: int = 4
    layers: int = 2


def _attend(query: jax.Array, key: jax.Array, value: jax.Array, **_: Any) -> jax.Array:
    """Causal attention."""
    scores = jnp.einsum("bqhd,bkhd->bhqk", query * query.shape[-1] ** -0.5, key)
    weights = jax.nn.softmax(jnp.where(jnp.tri(query.shape[1], dtype=bool), scores, -1e30))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value)


class Block(nnx.Module):
    def __init__(self, size: Size, rngs: nnx.Rngs) -> None:
        self.norm1 = nnx.LayerNorm(size.width, epsilon=1e-5, rngs=rngs)
        self.attn = nnx.MultiHeadAttention(
            size.heads, size.width, attention_fn=_attend, decode=False, keep_rngs=False, rngs=rngs
        )
        self.norm2 = nnx.LayerNorm(size.width, epsilon=1e-5, rngs=rngs)
        self.up = nnx.Linear(size.width, 4 * size.width, rngs=rngs)
        self.down = nnx.Linear(4 * size.width, size.width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attn(self.norm1(x))
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class Transformer(nnx.Module):
    def __init__(self, size: Size, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(size.vocabulary, size.width, rngs=rngs)
        self.embed_positions = nnx.Embed(size.length, size.width, rngs=rngs)
        self.blocks = nnx.List([Block(size, rngs) for _ in range(size.layers)])
        self.norm = nnx.LayerNorm(size.width, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        table = self.embed.embedding[...]
        x = table[tokens] + self.embed_positions.embedding[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.norm(x) @ table.T


def initial_params(size: Size, seed: int = 0) -> nnx.State:
    """Random float32 weights."""
    return nnx.state(Transformer(size, nnx.Rngs(seed)))


@functools.cache
def plain_loss(size: Size) -> Loss:
    """`loss(params, batch)`: the cross-entropy, as a float32 program writes it."""
    graph = nnx.graphdef(nnx.eval_shape(lambda: Transformer(size, nnx.Rngs(0))))

    def loss(params: nnx.State, batch: jax.Array) -> jax.Array:
        logits = nnx.merge(graph, params)(batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    return loss


@functools.cache
def loss_function(size: Size, products: str | None = None) -> Loss:
    """`plain_loss`, with its products in the weights' dtype."""

    def in_the_weights_dtype(params: nnx.State, batch: jax.Array) -> jax.Array:
        dtype = jax.tree.leaves(params)[0].dtype
        return omp.autocast(plain_loss(size), dtype, products=products)(params, batch)

    return in_the_weights_dtype
