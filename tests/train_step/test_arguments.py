"""What `train_step` makes of its weights, its keywords and JAX's settings."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_mp as omp
from tests.helpers import bf16, f32

SGD = omp.mixed_precision(optax.sgd(1.0))
WEIGHTED = omp.mixed_precision(optax.sgd(1.0), weighted=True)


def started(tx=SGD):
    return omp.cast_and_init(tx, jnp.ones(2), bf16)


def masked_sum(w, x, mask=1.0):
    return (w * x * mask).sum()


def test_a_keyword_goes_to_the_loss_that_names_it_and_otherwise_to_the_optimizer():
    step, mask = omp.train_step(masked_sum, SGD), np.float32([0, 3])
    params, state, value = step(*started(), np.ones(2), mask=mask, skip_step=False)
    assert (params.tolist(), value) == ([1, -2], 3)
    names = dict(jax=jax, jnp=jnp, math=math, omp=omp, optax=optax, loss=masked_sum, tx=SGD)
    exec(step.plan(params, state, np.ones(2), mask=mask, skip_step=False).code, names)
    for each in (step, names["step"]):
        params, state, value = each(params, state, np.ones(2), mask=mask, skip_step=True)
        assert (params.tolist(), value) == ([1, -2], -6)


def test_a_keyword_that_both_read_is_refused():
    def loss(w, weight):
        return weight * w.sum()

    with pytest.raises(TypeError, match=r"Both the loss and the optimizer read weight=.*position"):
        omp.train_step(loss, WEIGHTED)(*started(WEIGHTED), weight=2.0)
    assert omp.train_step(loss, WEIGHTED)(*started(WEIGHTED), 3.0, weight=2.0)[2] == 6
    assert omp.train_step(loss, SGD)(*started(), weight=2.0)[2] == 4


@pytest.mark.parametrize("keywords", [{"maks": 0.0}, {"weight": 1.0}, {"mode": "fast"}], ids=str)
def test_a_keyword_that_nothing_reads_is_refused(keywords):
    params, state = started()
    with pytest.raises(TypeError, match=f"{next(iter(keywords))}=, which nothing reads"):
        omp.train_step(masked_sum, SGD)(params, state, 1.0, **keywords)
    omp.train_step(masked_sum, SGD)(params, state, 1.0, close_window=True, skip_step=None)


def test_the_loss_is_passed_to_an_optimizer_that_needs_it():
    tx = omp.mixed_precision(optax.chain(optax.sgd(1.0), optax.contrib.reduce_on_plateau()))
    step = omp.train_step(lambda w, mask: (masked_sum(w, 2.0, mask), ()), tx, has_aux=True)
    _, state, _ = step(*started(tx), mask=2.0)
    assert optax.tree.get(state, "best_value") == 8
    _, state, _ = step(*started(tx), mask=2.0, value=5.0)
    assert optax.tree.get(state, "best_value") == 5


def test_a_setting_that_changes_the_program_gets_its_own_plan():
    step = omp.train_step(lambda w, x: (x @ w)[0, 0], SGD)

    def value():
        return step(*omp.cast_and_init(SGD, jnp.eye(16), bf16), np.full((16, 16), 1.001))[2]

    assert value() == 1
    with jax.default_matmul_precision("highest"):
        assert value() == np.float32(1.001)
    assert value() == 1


def grouped(other):
    return optax.partition({True: SGD, False: other}, {"a": True, "b": False})


@pytest.mark.parametrize("tx", [optax.adamw(1e-4), optax.sgd(1e-4), grouped(optax.sgd(1e-4))])
def test_16_bit_weights_with_no_master_are_refused(tx):
    params = {"a": jnp.ones(2, bf16), "b": jnp.ones(2, bf16)}
    step = omp.train_step(lambda w: optax.tree.sum(w), tx)
    with pytest.raises(ValueError, match=r"has no master.*mixed_precision"):
        step(params, tx.init(params))
    with pytest.raises(ValueError, match=r"has no master.*mixed_precision"):
        omp.cast_and_init(tx, params, bf16)


@pytest.mark.parametrize("injected", [False, True])
def test_frozen_16_bit_weights_need_none(injected):
    def lora(rate):
        return optax.selective_transform(optax.sgd(rate), freeze_mask={"base": True, "new": False})

    tx = optax.inject_hyperparams(lora)(0.5) if injected else lora(0.5)
    params = {"base": jnp.ones(2, bf16), "new": jnp.ones(2, f32)}
    params, _, _ = omp.train_step(lambda w: optax.tree.sum(w), tx)(params, tx.init(params))
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(params)) == {
        "base": [1, 1],
        "new": [0.5, 0.5],
    }


@pytest.mark.parametrize(
    ("layer", "kind"),
    [
        (lambda rngs: nnx.BatchNorm(2, rngs=rngs), "BatchStat"),
        (lambda rngs: nnx.Dropout(0.5, rngs=rngs), "RngCount"),
        (lambda rngs: nnx.LayerNorm(2, rngs=rngs), None),
    ],
)
def test_a_split_nnx_state_may_hold_only_parameters(layer, kind):
    rngs = nnx.Rngs(0)
    graph, params = nnx.split(nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), layer(rngs)))
    step = omp.train_step(lambda params, x: nnx.merge(graph, params)(x).sum(), SGD)
    arguments = params, SGD.init(params), np.ones((4, 2))
    if kind is None:
        assert np.isfinite(step(*arguments)[2])
        return
    with pytest.raises(TypeError, match=f"is a {kind}, and no nnx.Param.*nnx.Optimizer"):
        step(*arguments)
