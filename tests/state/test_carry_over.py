import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mp as omp
from tests.helpers import (
    INF,
    arr,
    assert_same_bits,
    bf16,
    distance,
    f32,
    filled,
    random_tree,
    run,
    stream,
    vector,
)

RATE = optax.linear_schedule(0.1, 0.01, 20)
SHAPES = {"large": (8, 70), "small": (5,)}


def moved(old, old_params, tx, params):
    return omp.carry_over(old, old_params, tx.init(params), params)


@pytest.mark.parametrize("pack_below", [0, 100])
def test_new_leaves_start_fresh_and_old_ones_go_on(pack_below):
    tx = omp.mixed_precision(
        omp.adamw(0.1, pack_below=pack_below), loss_scale=omp.dynamic_loss_scale(2)
    )
    params = random_tree(SHAPES | {"dropped": (3,), "resized": (4,)}, bf16)
    params, state = run(tx, params, [filled(params, INF), *stream(params, 30)])
    added = random_tree({"adapter": (2, 3), "resized": (6,)}, bf16, seed=1)
    new = {key: params[key] for key in SHAPES} | added
    carried = moved(state, params, tx, new)
    chex.assert_trees_all_equal(omp.stats(carried), omp.stats(state))
    for _ in range(2):  # and again, now that the leaves differ in age
        after, carried = run(tx, new, [filled(new, 1)], carried)
        new, carried = after, moved(carried, after, tx, after)
    actual = omp.master_params(carried, new)
    old = omp.master_params(*run(tx, params, [filled(params, 1)] * 2, state)[::-1])
    fresh = omp.master_params(*run(tx, added, [filled(added, 2)] * 2)[::-1])
    chex.assert_trees_all_close(actual, {key: old[key] for key in SHAPES} | fresh, rtol=1e-6)


def test_from_optax_and_back():
    theirs, ours = optax.adamw(RATE), omp.mixed_precision(omp.adamw(RATE, pack_below=100))
    start = random_tree(SHAPES)
    gradients = stream(start, 9)
    wide, state = run(theirs, start, gradients[:3])
    narrow = omp.cast(wide, bf16)
    narrow, state = run(ours, narrow, gradients[3:6], moved(state, wide, ours, narrow))
    wide = omp.master_params(state, narrow)
    actual = run(theirs, wide, gradients[6:], moved(state, narrow, theirs, wide))
    chex.assert_trees_all_close(actual, run(theirs, start, gradients), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("factory", [omp.adamw, omp.muon])
def test_through_every_mode(factory):
    def build(master, moments):
        return omp.mixed_precision(factory(RATE, moments=moments), master=master, accumulate=2)

    start, tx = random_tree(SHAPES, bf16), build("full", "float32")
    gradients = stream(start, 12)
    expected, _ = run(tx, start, gradients)
    params, state = run(tx, start, gradients[:3])
    for index, mode in enumerate(
        [("remainder", "int8"), ("full", "int8"), ("stochastic", "float32")], 1
    ):
        before, tx = omp.master_params(state, params), build(*mode)
        state = moved(state, params, tx, params)
        if mode[0] != "stochastic":
            assert_same_bits(omp.master_params(state, params), before)
        params, state = run(tx, params, gradients[3 * index : 3 * index + 3], state)
    assert distance(vector(params) - vector(start), vector(expected) - vector(start)) < 0.08


@pytest.mark.parametrize("order", [("full", "remainder"), ("remainder", "full")])
def test_a_tie_survives_a_change_of_format(order):
    old, new = (omp.mixed_precision(optax.sgd(0.1), master=master) for master in order)
    weight, tie = jnp.ones(1, bf16), arr([1 + 2**-8])
    weight, state = omp.with_master_params(old.init(weight), weight, tie)
    np.testing.assert_allclose(
        omp.master_params(moved(state, weight, new, weight), weight), tie, atol=2**-23, rtol=0
    )


def test_a_replaced_weight_keeps_its_value_and_other_optimizers_carry_too():
    tx, params = (
        omp.mixed_precision(optax.lion(RATE), master="remainder"),
        random_tree(SHAPES, bf16),
    )
    params, state = run(tx, params, stream(params, 3))
    new = filled(params, 7)
    carried = moved(state, params, tx, new)
    assert_same_bits(omp.master_params(carried, new), omp.cast(new, f32))
    assert_same_bits(carried.master_state.inner_state, state.master_state.inner_state)


def test_the_wrong_old_params_are_refused():
    tx, params = omp.adamw(0.1), random_tree(SHAPES)
    with pytest.raises(ValueError, match="layout"):
        moved(tx.init(params), params | {"small": jnp.ones(6)}, tx, params)


@pytest.mark.parametrize("factory", [omp.adamw, omp.muon])
def test_through_every_moment_format(factory):
    start = random_tree({"tall": (130, 70)})
    gradients, params, state = stream(start, 8), start, factory(RATE).init(start)
    for index, moments in enumerate(["int8", "int8_columns", "bfloat16", "int8"]):
        tx = factory(RATE, moments=moments)
        params, state = run(
            tx, params, gradients[2 * index :][:2], moved(state, params, tx, params)
        )
    expected, _ = run(factory(RATE), start, gradients)
    assert distance(vector(params) - vector(start), vector(expected) - vector(start)) < 0.04


def test_from_adam_to_adamax_is_refused():
    params, state = run(optax.adam(0.1), (start := random_tree(SHAPES)), stream(start, 3))
    with pytest.raises(ValueError, match=r"Adam and Adamax.*same_moments=True"):
        moved(state, params, optax.adamax(0.1), params)
    fresh = optax.adam(0.5).init(params)
    assert_same_bits(omp.carry_over(state, params, fresh, params, same_moments=True), state)


@pytest.mark.parametrize("tx", [optax.adam(0.1), optax.adabelief(0.1)])
def test_a_new_leaf_under_one_count_is_refused(tx):
    params = random_tree(SHAPES)
    state = optax.tree.set(run(tx, params, [params])[1], count=jnp.int32(2000))
    new = params | {"adapter": jnp.ones(3)}
    with pytest.raises(ValueError, match=r"'adapter'.*up to 6.\d times the rate.*optax_mp.adamw"):
        omp.carry_over(state, params, tx.init(new), new, same_moments=True)
