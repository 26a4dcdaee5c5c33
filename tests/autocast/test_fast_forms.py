"""Forms that move fewer bytes on a GPU, and change no value: labels and activations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import optax_mp as omp
from optax_mp._core.platforms import simulated_platform
from tests.helpers import distance, random_tree, rounding_jit

CLASSES = 1024
LABELS = np.array([[0, 5, CLASSES - 1], [-1, CLASSES, -100_000]])


def along_the_last(logits, labels, mode):
    return jnp.take_along_axis(logits, labels[..., None], -1, mode=mode)


PICKS = {
    "optax": lambda x, y: optax.softmax_cross_entropy_with_integer_labels(x, y % CLASSES),
    "filled": lambda x, y: jnp.nan_to_num(along_the_last(x, y, "fill")),
    "clipped": functools.partial(along_the_last, mode="clip"),
    "one row": lambda x, y: along_the_last(x[:1], y[:1], None),
    "mapped": jax.vmap(jax.vmap(lambda x, y: along_the_last(x, y, "clip"))),
}


@pytest.mark.parametrize("name", PICKS)
def test_the_derivative_of_picking_labels_is_jaxs_own_with_no_scatter(name):
    def loss(logits):
        return jnp.sin(PICKS[name](logits, LABELS)).sum()

    logits = random_tree({"logits": (2, 3, CLASSES)})["logits"]
    actual, expected = (jax.jit(jax.grad(fn)) for fn in (omp.autocast(loss), loss))
    assert distance(actual(logits), expected(logits)) < 1e-6
    programs = (str(fn.trace(logits).jaxpr) for fn in (actual, expected))
    assert [f"{CLASSES}] = scatter" in x for x in programs] == [False, True]


def test_picking_from_other_rows_is_left_alone():
    def loss(logits):
        return jnp.sin(logits[np.array([1, 1]), np.array([0, 2]), LABELS[0, :2]]).sum()

    logits = random_tree({"logits": (2, 3, CLASSES)})["logits"]
    assert distance(jax.grad(omp.autocast(loss))(logits), jax.grad(loss)(logits)) < 1e-6


ACTIVATIONS = {
    "gelu": jax.nn.gelu,
    "exact gelu": functools.partial(jax.nn.gelu, approximate=False),
    "tanh": jnp.tanh,
    "silu": lambda x: x * lax.logistic(x),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_gpu_computes_an_activation_again_for_its_derivative(name):
    arguments = random_tree({"a": (32, 64), "b": (64, 32), "bias": (64,), "x": (16, 32)})

    def loss(w):
        return jnp.sin(ACTIVATIONS[name](w["x"] @ w["a"] / 4 + w["bias"]) @ w["b"] / 8).sum()

    def gradient(platform, **options):
        with simulated_platform(platform):
            traced = rounding_jit(jax.grad(omp.autocast(loss, **options))).trace(arguments)
            return "optimization_barrier" in str(traced.jaxpr), traced.lower().compile()(arguments)

    results = gradient("gpu"), gradient("gpu", recompute=False), gradient("cpu")
    assert [is_recomputed for is_recomputed, _ in results] == [True, False, False]
    assert distance(results[0][1], results[1][1]) < 1e-6
