"""Attentions as people write them. Each takes (batch, tokens, heads, size) arrays."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from tests.helpers import random_tree

LENGTH, HEADS, SIZE, KEY = 128, 4, 8, jax.random.key(0)
PARAMS = random_tree(dict.fromkeys("qkv", (2, LENGTH, HEADS, SIZE)) | {"table": (HEADS, 9)})
DATA = {
    "right": np.arange(LENGTH) < np.array([[100], [LENGTH]]),
    "left": np.arange(LENGTH) >= np.array([[0], [20]]),
    "documents": np.arange(LENGTH) // np.array([[50], [70]]),
}
LOWEST = np.finfo(np.float32).min
by_jax = jax.nn.dot_product_attention


def offsets():
    return jnp.arange(LENGTH)[:, None] - jnp.arange(LENGTH)


def by_einsum(change, after=lambda weights: weights):
    def attend(q, k, v, data):
        scores = change(jnp.einsum("bqhd,bkhd->bhqk", q, k) / SIZE**0.5, data)
        return jnp.einsum("bhqk,bkhd->bqhd", after(jax.nn.softmax(scores)), v)

    return attend


def by_linen(q, k, v, data, **options):
    padding = nn.make_attention_mask(data["right"], data["right"])
    mask = nn.combine_masks(nn.make_causal_mask(q[..., 0, 0]), padding)
    return nn.dot_product_attention(q, k, v, mask=mask, **options)


def by_equinox(q, k, v, data):
    layer = eqx.nn.MultiheadAttention(HEADS, HEADS * SIZE, key=KEY)
    attend = functools.partial(layer, mask=jnp.tril(jnp.ones((LENGTH, LENGTH), bool)))
    return jax.vmap(attend)(*(x.reshape(2, LENGTH, -1) for x in (q, k, v)))


def as_transformers_does(q, k, v, data):
    """Repeated keys, batched matmuls, and one mask of floats that is added."""
    k, v = (jnp.repeat(x[:, :, :2], 2, 2) for x in (k, v))
    q, k, v = (x.swapaxes(1, 2).reshape(-1, LENGTH, SIZE) for x in (q, k, v))
    mask = jnp.where((offsets() >= 0) & data["left"][:, None, None], 0, LOWEST)
    scores = (q @ k.mT).reshape(2, HEADS, LENGTH, LENGTH) * SIZE**-0.5 + mask
    return jax.nn.softmax(scores).reshape(-1, LENGTH, LENGTH) @ v


def with_keys_first(q, k, v, data):
    scores = jnp.where(offsets() <= 0, k[0, :, 0] @ q[0, :, 0].T, -jnp.inf)
    powers = jnp.exp(scores - scores.max(0, keepdims=True))
    return v[0, :, 0].T @ (powers / powers.sum(0, keepdims=True))


def in_documents(scores, data):
    same = data["documents"][:, None, :, None] == data["documents"][:, None, None]
    return jnp.where(same & (offsets() >= 0), scores, -1e30)


def dropped(weights):
    return weights * jax.random.bernoulli(KEY, 0.9, weights.shape)


CAUSAL = {"is_causal": True}
BY_KEY, WHOLE = (2, 1, 1, LENGTH), (2, 1, LENGTH, LENGTH)
# With what a kernel gets beside its three operands, or the reason why it isn't called.
ATTENTIONS = {
    "jax": (lambda q, k, v, data: by_jax(q, k, v), {}),
    "jax, grouped": (lambda q, k, v, data: by_jax(q, k[:, :, :2], v[:, :, :2], **CAUSAL), CAUSAL),
    "jax, one head of keys": (
        lambda q, k, v, data: by_jax(q, k[:, :, :1], v[:, :, :1], scale=0.5, **CAUSAL),
        CAUSAL | {"scale": 0.5},
    ),
    "jax, a window": (
        lambda q, k, v, data: by_jax(q, k, v, local_window_size=(20, 3)),
        {"local_window_size": (20, 3)},
    ),
    "jax, fewer queries": (lambda q, k, v, data: by_jax(q[:, :50], k, v, **CAUSAL), CAUSAL),
    "linen": (by_linen, CAUSAL | {"mask": WHOLE, "scale": 1}),
    "linen, dropout": (functools.partial(by_linen, dropout_rng=KEY, dropout_rate=0.1), "dropout"),
    "nnx": (
        lambda q, k, v, data: nnx.dot_product_attention(q, k, v, mask=data["right"][:, None, None]),
        {"mask": BY_KEY},
    ),
    "equinox": (by_equinox, CAUSAL | {"scale": 1}),
    "transformers": (as_transformers_does, CAUSAL | {"bias": WHOLE}),
    "keys first": (with_keys_first, CAUSAL | {"scale": 1}),
    "a constant is added": (
        by_einsum(lambda x, _: x + np.triu(np.full((LENGTH, LENGTH), -np.inf, np.float32), 1)),
        CAUSAL,
    ),
    "a slice of a buffer": (
        by_einsum(lambda x, _: x - 1e9 * (1 - jnp.asarray(np.tri(200))[:LENGTH, :LENGTH])),
        CAUSAL,
    ),
    "a sliding window": (
        by_einsum(lambda x, _: jnp.where((offsets() < 0) | (offsets() >= 30), LOWEST, x)),
        CAUSAL | {"local_window_size": (29, 0)},
    ),
    "documents": (by_einsum(in_documents), CAUSAL | {"mask": WHOLE}),
    "a learned bias": (
        by_einsum(lambda x, data: x + data["table"][:, jnp.clip(offsets(), -4, 4) + 4]),
        {"bias": (1, HEADS, LENGTH, LENGTH)},
    ),
    "a learned temperature": (by_einsum(lambda x, data: x * data["table"][:, :1, None]), {}),
    "a soft cap": (
        by_einsum(lambda x, _: jnp.where(offsets() >= 0, 2 * jnp.tanh(x / 2), -1e9)),
        "a soft cap",
    ),
    "dropout for each head": (by_einsum(lambda x, _: x, dropped), "dropout"),
}


@functools.cache
def loss_of(attend):
    def loss(params, data):
        mixed = attend(*(params[x] for x in "qkv"), data | {"table": params["table"]})
        return jnp.sin(mixed).sum()

    return loss
