"""A decoder from the layers of Linen, NNX and Equinox."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks.zoo.parts import Model, Size, next_token_loss


class _LinenLayer(nn.Module):
    size: Size

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array) -> tuple[jax.Array, None]:
        x += nn.MultiHeadAttention(self.size.heads, use_bias=False)(nn.RMSNorm()(x), mask=mask)
        hidden = nn.gelu(nn.Dense(4 * self.size.width)(nn.RMSNorm()(x)))
        return x + nn.Dense(self.size.width)(hidden), None


class _Linen(nn.Module):
    size: Size

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        documents = jnp.cumsum(tokens == 0, 1)
        same = nn.make_attention_mask(documents, documents, jnp.equal)
        layers = nn.scan(
            nn.remat(_LinenLayer, prevent_cse=False),
            variable_axes={"params": 1},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=self.size.layers,
        )(self.size, name="layers")
        x = nn.Embed(self.size.vocabulary, self.size.width)(tokens)
        x, _ = layers(x, nn.combine_masks(same, nn.make_causal_mask(tokens)))
        return nn.Dense(self.size.vocabulary, use_bias=False)(nn.RMSNorm()(x))


def linen(size: Size) -> Model:
    """As MaxText has it: the layers along axis 1, and a mask of packed documents above them."""
    net = _Linen(size)
    return Model(
        lambda key: net.init(key, jnp.zeros((1, 2), int)),
        lambda params, tokens: next_token_loss(net.apply(params, tokens[:, :-1]), tokens),
        {"layers": (1,)},
    )


class _NnxLayer(nnx.Module):
    def __init__(self, size: Size, rngs: nnx.Rngs) -> None:
        options = dict(decode=False, use_bias=False, keep_rngs=False, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(size.heads, size.width, **options)
        self.norm = nnx.RMSNorm(size.width, rngs=rngs)
        self.up = nnx.Linear(size.width, 4 * size.width, rngs=rngs)
        self.down = nnx.Linear(4 * size.width, size.width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        h = self.norm(x)
        mixed = self.attention(h, mask=nnx.make_causal_mask(x[..., 0]))
        return x + mixed + self.down(nnx.gelu(self.up(h)))


class _Nnx(nnx.Module):
    def __init__(self, size: Size, is_scanned: bool, key: jax.Array) -> None:
        def layer(key: jax.Array) -> _NnxLayer:
            return _NnxLayer(size, nnx.Rngs(key))

        keys = jax.random.split(key, size.layers)
        self.layers = nnx.vmap(layer)(keys) if is_scanned else nnx.List(map(layer, keys))
        self.embed = nnx.Embed(size.vocabulary, size.width, rngs=nnx.Rngs(key))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x, run = self.embed(tokens), nnx.remat(lambda x, layer: layer(x))
        if isinstance(self.layers, nnx.List):
            for layer in self.layers:
                x = run(x, layer)
            return self.embed.attend(x)
        return self.embed.attend(nnx.scan(run, out_axes=nnx.Carry)(x, self.layers))


def of_nnx(size: Size, is_scanned: bool) -> Model:
    graph = nnx.graphdef(nnx.eval_shape(lambda: _Nnx(size, is_scanned, jax.random.key(0))))
    return Model(
        lambda key: nnx.state(_Nnx(size, is_scanned, key)),
        lambda params, tokens: next_token_loss(nnx.merge(graph, params)(tokens[:, :-1]), tokens),
    )


def equinox(size: Size) -> Model:
    """Written for one sequence, and for one token, under `vmap`."""

    def layer(key: jax.Array) -> tuple[eqx.Module, ...]:
        attention = eqx.nn.MultiheadAttention(size.heads, size.width, key=key)
        mlp = eqx.nn.MLP(size.width, size.width, 4 * size.width, 1, jax.nn.gelu, key=key)
        return eqx.nn.RMSNorm(size.width), attention, mlp

    def build(key: jax.Array) -> tuple:
        embed = eqx.nn.Embedding(size.vocabulary, size.width, key=key)
        head = eqx.nn.Linear(size.width, size.vocabulary, key=key)
        return embed, eqx.filter_vmap(layer)(jax.random.split(key, size.layers)), head

    shapes = eqx.filter_eval_shape(build, jax.random.key(0))
    static = eqx.filter(shapes, lambda x: isinstance(x, jax.ShapeDtypeStruct), inverse=True)

    def logits(params: tuple, tokens: jax.Array) -> jax.Array:
        @jax.checkpoint
        def run(x: jax.Array, arrays: tuple) -> tuple[jax.Array, None]:
            norm, attention, mlp = eqx.combine(arrays, static[1])
            h, mask = jax.vmap(norm)(x), jnp.tril(jnp.ones((len(x), len(x)), bool))
            return x + attention(h, h, h, mask) + jax.vmap(mlp)(h), None

        embed, _, head = eqx.combine(params, static)
        return jax.vmap(head)(jax.lax.scan(run, jax.vmap(embed)(tokens), params[1])[0])

    def loss(params: tuple, tokens: jax.Array) -> jax.Array:
        return next_token_loss(jax.vmap(logits, (None, 0))(params, tokens[:, :-1]), tokens)

    return Model(lambda key: eqx.filter(build(key), eqx.is_array), loss)
