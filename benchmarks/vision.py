"""ViT-B/16 and ResNet-50 in Linen, with unrolled layers. `dtype` is for annotating them by hand."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

CLASSES = 1000


class ViT(nn.Module):
    width: int = 768
    layers: int = 12
    dtype: Any = None
    attention: Callable = nn.dot_product_attention

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        dense, norm = (functools.partial(x, dtype=self.dtype) for x in (nn.Dense, nn.LayerNorm))
        x = nn.Conv(self.width, (16, 16), 16, dtype=self.dtype)(images)
        x = x.reshape(len(x), -1, self.width)
        first = self.param("first", nn.initializers.normal(0.02), (1, 1, self.width))
        x = jnp.concatenate([jnp.tile(first.astype(x.dtype), (len(x), 1, 1)), x], 1)
        x += self.param("positions", nn.initializers.normal(0.02), (1, *x.shape[1:])).astype(
            x.dtype
        )
        options = dict(dtype=self.dtype, attention_fn=self.attention)
        for _ in range(self.layers):
            x += nn.MultiHeadDotProductAttention(self.width // 64, **options)(norm()(x))
            x += dense(self.width)(nn.gelu(dense(4 * self.width)(norm()(x))))
        return dense(CLASSES)(norm()(x[:, 0]))


class ResNet(nn.Module):
    width: int = 64
    depths: tuple[int, ...] = (3, 4, 6, 3)
    dtype: Any = None

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        def conv(x: jax.Array, features: int, size: int, stride: int = 1) -> jax.Array:
            x = nn.Conv(features, (size, size), stride, use_bias=False, dtype=self.dtype)(x)
            return nn.BatchNorm(use_running_average=False, dtype=self.dtype)(x)

        x = nn.max_pool(nn.relu(conv(images, self.width, 7, 2)), (3, 3), (2, 2), "SAME")
        for stage, depth in enumerate(self.depths):
            for index in range(depth):
                width, stride = self.width << stage, 2 if stage and not index else 1
                y = conv(nn.relu(conv(nn.relu(conv(x, width, 1)), width, 3, stride)), 4 * width, 1)
                x = nn.relu(y + (x if index else conv(x, 4 * width, 1, stride)))
        return nn.Dense(CLASSES, dtype=self.dtype)(x.mean((1, 2)))


def shapes(model: nn.Module, side: int) -> Any:
    """Of its parameters."""
    return jax.eval_shape(model.init, jax.random.key(0), jnp.ones((1, side, side, 3)))["params"]


def loss_function(model: nn.Module) -> Callable:
    """`loss(params, images, labels)`, which also returns the batch's statistics."""

    def loss(params: Any, images: jax.Array, labels: jax.Array) -> tuple[jax.Array, Any]:
        logits, found = model.apply({"params": params}, images, mutable="batch_stats")
        logits = logits.astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), found

    return loss
