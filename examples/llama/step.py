"""The fine-tune's train step. It needs no weights to be compiled."""

from collections.abc import Callable
from typing import Any

import jax
import optax

import optax_mp as omp
from examples.llama import model
from examples.llama.config import Config


def loss_function(config: Config, dtype: Any) -> Callable:
    """`loss(trained, frozen, batch)`. The frozen weights are an argument, and get no gradient."""

    def loss(trained: model.Weights, frozen: model.Weights, batch: jax.Array) -> jax.Array:
        return model.loss(config, frozen | trained, batch)

    return omp.autocast(omp.blockwise(loss), dtype)


def train_step(tx: optax.GradientTransformation, loss: Callable, in_backward: bool) -> Callable:
    def step(params: model.Weights, state: Any, frozen: model.Weights, batch: jax.Array) -> tuple:
        value, grads = omp.value_and_grad(loss, state)(params, frozen, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return omp.step_in_backward(step) if in_backward else step
