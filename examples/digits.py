"""A convolutional network with batch statistics and a weight average, in float16 and float32.

The images are the handwritten digits that scikit-learn ships (Alpaydin and Kaynak, UCI, 1998).
One batch on the way is corrupt.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import optax_mp as omp
from examples import options, training

DECAY, BATCH, HELD_OUT = 0.95, 64, 397
Batch = tuple[np.ndarray, np.ndarray]


class Network(nn.Module):
    """It computes in the dtype of its input. BatchNorm keeps its statistics in float32."""

    width: int = 16

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for features, stride in ((self.width, 1), (2 * self.width, 2)):
            x = nn.Conv(features, (3, 3), stride, use_bias=False, dtype=x.dtype)(x)
            x = nn.relu(nn.BatchNorm(not train, momentum=0.9, dtype=x.dtype)(x))
        return nn.Dense(10, dtype=x.dtype)(x.reshape(len(x), -1)).astype(jnp.float32)


def loss(params: Any, batch_stats: Any, images: jax.Array, labels: jax.Array) -> tuple[Any, Any]:
    variables = {"params": params, "batch_stats": batch_stats}
    logits, new = Network().apply(variables, images, True, mutable="batch_stats")
    value = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    return value, new["batch_stats"]


class Result(NamedTuple):
    average: Any
    batch_stats: Any
    skipped: int


def in_float16(
    optimizer: optax.GradientTransformation, variables: Any, batches: list[Batch]
) -> Result:
    inner = optax.chain(optimizer, omp.track_ema(DECAY))
    tx = omp.mixed_precision(inner, loss_scale=omp.dynamic_loss_scale(2**12))

    @training.jit
    def step(params: Any, state: Any, batch_stats: Any, images: Any, labels: Any) -> Any:
        gradient = omp.value_and_grad(loss, state, has_aux=True)
        (_, new_stats), grads = gradient(params, batch_stats, images.astype(jnp.float16), labels)
        updates, state = tx.update(grads, state, params)
        batch_stats = omp.keep_if_skipped(state, new_stats, batch_stats)
        return optax.apply_updates(params, updates), state, batch_stats

    params, state = omp.cast_and_init(tx, variables["params"], jnp.float16)
    batch_stats = variables["batch_stats"]
    for batch in batches:
        params, state, batch_stats = step(params, state, batch_stats, *batch)
    return Result(
        omp.ema_params(state, params), batch_stats, int(omp.stats(state)["skipped_total"])
    )


def in_float32(tx: optax.GradientTransformation, variables: Any, batches: list[Batch]) -> Result:
    """Plain optax, with the corrupt batch left out by hand."""

    @training.jit
    def step(params: Any, state: Any, batch_stats: Any, average: Any, *batch: Any) -> Any:
        grads, batch_stats = jax.grad(loss, has_aux=True)(params, batch_stats, *batch)
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        return params, state, batch_stats, optax.incremental_update(params, average, 1 - DECAY)

    params = variables["params"]
    carry = params, tx.init(params), variables["batch_stats"], params
    clean = [batch for batch in batches if np.isfinite(batch[0]).all()]
    for batch in clean:
        carry = step(*carry, *batch)
    return Result(carry[3], carry[2], len(batches) - len(clean))


def shuffled() -> Batch:
    """The first `HELD_OUT` are for validation."""
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.images))
    return (digits.images[order, ..., None] / 16).astype(np.float32), digits.target[order]


def data(steps: int) -> tuple[list[Batch], Batch]:
    images, labels = shuffled()
    indices = np.random.default_rng(0).integers(HELD_OUT, len(images), (steps, BATCH))
    batches = [(images[i], labels[i]) for i in indices]
    batches[steps // 2][0][0, 4, 4] = np.inf
    return batches, (images[:HELD_OUT], labels[:HELD_OUT])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=options.positive, default=300, help="default: %(default)s")
    batches, (images, labels) = data(parser.parse_args().steps)
    variables = jax.jit(Network().init, static_argnums=2)(jax.random.key(0), images[:1], False)
    optimizer = optax.sgd(0.02, momentum=0.9)
    runs: dict[str, Callable[..., Result]] = {"float32": in_float32, "float16": in_float16}
    results = {name: train(optimizer, variables, batches) for name, train in runs.items()}

    print("          accuracy of the average  skipped")
    for name, (average, batch_stats, skipped) in results.items():
        logits = Network().apply({"params": average, "batch_stats": batch_stats}, images, False)
        print(f"{name:10}{np.mean(logits.argmax(-1) == labels):23.2%}{skipped:9}")
    wide, narrow = (result.average for result in results.values())
    gap, moved = (optax.tree.norm(optax.tree.sub(wide, x)) for x in (narrow, variables["params"]))
    print(f"The averages differ by {gap / moved:.2%} of the distance that they moved.")


if __name__ == "__main__":
    main()
