"""The loops of Flax's MNIST tutorials, written for the digits, with BatchNorm and Dropout."""

import functools

import flax.linen as nn
import jax
import numpy as np
import optax
from flax import nnx
from flax.training import train_state
from sklearn.datasets import load_digits

_DIGITS = load_digits()
_ORDER = np.random.default_rng(0).permutation(len(_DIGITS.target))
IMAGES = np.float32(_DIGITS.images[_ORDER, ..., None] / 16)
LABELS = np.int32(_DIGITS.target[_ORDER])
HELD_OUT = {"image": IMAGES[1472:], "label": LABELS[1472:]}


def batches(count):
    starts = (64 * (index % 23) for index in range(count))
    return [{"image": IMAGES[x : x + 64], "label": LABELS[x : x + 64]} for x in starts]


def scored(logits, batch):
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()


class NnxCnn(nnx.Module):
    def __init__(self, rngs):
        self.conv1 = nnx.Conv(1, 16, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.dropout1 = nnx.Dropout(0.1, rngs=rngs)  # with a stream of its own
        self.linear1 = nnx.Linear(256, 64, rngs=rngs)
        self.dropout2 = nnx.Dropout(0.1)  # with the caller's
        self.linear2 = nnx.Linear(64, 10, rngs=rngs)

    def __call__(self, x, rngs=None):
        x = nnx.avg_pool(self.dropout1(nnx.relu(self.norm(self.conv1(x)))), (2, 2), (2, 2))
        x = nnx.relu(self.dropout2(self.linear1(x.reshape(len(x), -1)), rngs=rngs))
        return self.linear2(x)


def nnx_loss(model, rngs, batch):
    logits = model(batch["image"], rngs)
    return scored(logits, batch), logits


@nnx.jit
def plain_nnx_step(model, optimizer, rngs, batch):
    result, grads = nnx.value_and_grad(nnx_loss, has_aux=True)(model, rngs, batch)
    optimizer.update(model, grads)
    return result


def nnx_accuracy(model):
    model.eval()
    right = nnx.jit(NnxCnn.__call__)(model, HELD_OUT["image"]).argmax(-1) == HELD_OUT["label"]
    model.train()
    return right.mean()


class LinenCnn(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train, momentum=0.9)(nn.Conv(16, (3, 3), use_bias=False)(x))
        x = nn.avg_pool(nn.relu(x), (2, 2), (2, 2))
        x = nn.Dropout(0.1, deterministic=not train)(nn.Dense(64)(x.reshape(len(x), -1)))
        return nn.Dense(10)(nn.relu(x))


class TrainState(train_state.TrainState):
    batch_stats: dict
    key: jax.Array


@functools.cache
def _linen_variables():
    return jax.device_get(LinenCnn().init(jax.random.key(0), IMAGES[:1], train=False))


def linen_state(tx):
    variables = jax.device_put(_linen_variables(), may_alias=False)
    return TrainState.create(apply_fn=None, tx=tx, key=jax.random.key(1), **variables)


def linen_loss(params, batch_stats, batch, key):
    variables = {"params": params, "batch_stats": batch_stats}
    logits, updates = LinenCnn().apply(
        variables, batch["image"], train=True, rngs={"dropout": key}, mutable=["batch_stats"]
    )
    return scored(logits, batch), updates["batch_stats"]


@jax.jit
def plain_linen_step(state, batch, key):
    gradient = jax.value_and_grad(linen_loss, has_aux=True)
    (value, batch_stats), grads = gradient(state.params, state.batch_stats, batch, key)
    return state.apply_gradients(grads=grads, batch_stats=batch_stats), value


def linen_run(step, state, data):
    for batch in data:
        state, _ = step(state, batch, jax.random.fold_in(state.key, state.step))
    return state


def linen_accuracy(state):
    variables = {"params": state.params, "batch_stats": state.batch_stats}
    logits = LinenCnn().apply(variables, HELD_OUT["image"], train=False)
    return (logits.argmax(-1) == HELD_OUT["label"]).mean()
