import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mp as omp
from tests.helpers import (
    apply,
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
from tests.integration.test_optax_optimizers import REFUSED, arguments, loss, optimizers

PARAMS = random_tree({"kernel": (16, 24)})


def keeps_parameter_shapes(name):
    state = jax.eval_shape(optimizers()[name]().init, PARAMS)
    return any(x.shape == (16, 24) for x in jax.tree.leaves(state))


@pytest.mark.parametrize("name", sorted(optimizers().keys() - {*REFUSED, "optimistic_adam"}))
def test_around_every_optimizer_of_optaxs(name):
    plain = optimizers()[name]()
    compact = omp.compress_state(plain)
    if not keeps_parameter_shapes(name):
        chex.assert_trees_all_equal_dtypes(compact.init(PARAMS).inner_state, plain.init(PARAMS))
        return

    def movement(tx):
        @jax.jit
        def step(params, state):
            return apply(tx, params, state, jax.grad(loss)(params), **arguments(name, params))

        carry = PARAMS, tx.init(PARAMS)
        for _ in range(4):
            carry = step(*carry)
        chex.assert_trees_all_equal_shapes_and_dtypes(carry[1], tx.init(PARAMS))
        return vector(carry[0]) - vector(PARAMS)

    # L-BFGS subtracts the stored gradient from the new one.
    assert distance(movement(compact), movement(plain)) < (0.1 if name == "lbfgs" else 0.03)


@pytest.mark.parametrize(
    ("inner", "keep", "wide", "narrow"),
    [
        (optax.adamw(0.1), None, 0, 2),
        (optax.adamw(0.1), "nu/", 1, 1),
        (optax.adagrad(0.1), None, 0, 1),
        (optax.contrib.schedule_free_adamw(0.1), None, 1, 1),
        (optax.contrib.prodigy(), None, 1, 3),
        (optax.chain(optax.trace(0.9), omp.track_ema(0.9)), None, 1, 1),
    ],
)
def test_copies_of_the_weights_stay_float32(inner, keep, wide, narrow):
    tx = omp.mixed_precision(omp.compress_state(inner, keep=keep), master="stochastic")
    state = jax.jit(tx.init)(omp.cast(PARAMS, bf16))
    dtypes = [x.dtype for x in jax.tree.leaves(state) if x.shape == (16, 24)]
    assert (dtypes.count(f32), dtypes.count(bf16)) == (wide, narrow)


def test_a_slow_moment_does_not_freeze():
    tx, grads = omp.compress_state(optax.scale_by_adam()), jnp.ones(2000)
    state = jax.lax.fori_loop(0, 3000, lambda _, s: tx.update(grads, s)[1], tx.init(grads))
    np.testing.assert_allclose(state.inner_state.nu.astype(f32).mean(), 1 - 0.999**3000, rtol=0.01)


@pytest.mark.parametrize("inner", [optax.adamw(0.1), omp.adamw(0.1, pack_below=0)])
def test_a_run_moves_in_and_out_and_the_report_counts_it(inner):
    compact, gradients = omp.compress_state(inner), stream(PARAMS, 6)
    params, state = run(inner, PARAMS, gradients[:2])
    for tx, part in ((compact, gradients[2:4]), (inner, gradients[4:])):
        params, state = run(
            tx,
            params,
            part,
            omp.carry_over(state, params, tx.init(params), params, same_moments=True),
        )
    assert distance(params, run(inner, PARAMS, gradients)[0]) < 2e-3
    assert omp.memory_report(compact, PARAMS).moments == 4 * 16 * 24


def test_around_the_wrapper_it_is_refused():
    with pytest.raises(ValueError, match="Turn it round"):
        omp.compress_state(omp.mixed_precision(optax.adam(0.1))).init(PARAMS)


@pytest.mark.parametrize("inner", [optax.rmsprop(1e-3, centered=True), optax.scale_by_lbfgs()])
def test_arrays_whose_differences_matter_stay_in_float32(inner):
    weights = jnp.linspace(1, 2, 64)
    tx = omp.compress_state(inner)
    assert bf16 not in [x.dtype for x in jax.tree.leaves(tx.init(weights))]
    np.testing.assert_array_equal(*(run(x, weights, [weights] * 200)[0] for x in (tx, inner)))


def test_lbfgs_with_its_line_search_stays_in_float32():
    state = omp.compress_state(optax.lbfgs()).init(jnp.ones(8)).inner_state
    assert state[0].params.dtype == state[0].updates.dtype == jnp.float32


def test_differences_behind_an_unknown_argument_are_refused():
    centered = optax.rmsprop(1e-3, centered=True)
    inner = optax.GradientTransformationExtraArgs(
        centered.init, lambda grads, state, params, *, mine: centered.update(grads, state, params)
    )
    tx, weights = omp.compress_state(inner), jnp.ones(4)
    with pytest.raises(ValueError, match=r"'0/mu', '0/nu'.*keep="):
        tx.update(weights, tx.init(weights), weights, mine=1)


def test_a_preconditioner_of_a_square_weight_stays_in_float32():
    def init(params):
        return {"left": jax.tree.map(lambda x: jnp.eye(len(x)), params), "trace": filled(params, 0)}

    shampoo = optax.GradientTransformation(init, lambda grads, state, _: (grads, state))
    state = omp.compress_state(shampoo).init({"w": jnp.ones((4, 4))}).inner_state
    assert (state["left"]["w"].dtype, state["trace"]["w"].dtype) == (jnp.float32, bf16)


def test_a_state_that_is_in_bfloat16_already_stays_as_it_is():
    lion, weights = omp.lion(0.1, moments="bfloat16"), jnp.linspace(1, 2, 64)
    params, state = run(omp.compress_state(lion), weights, stream(weights, 3))
    assert_same_bits((params, state.inner_state), run(lion, weights, stream(weights, 3)))


@pytest.mark.parametrize(
    "around", [lambda x: optax.apply_if_finite(x, 9), lambda x: optax.MultiSteps(x, 2)]
)
def test_differences_inside_a_branch_are_found(around):
    inner, weights = around(optax.rmsprop(1e-3, centered=True)), jnp.linspace(1, 2, 64)
    actual, expected = (
        run(x, weights, [weights] * 200) for x in (omp.compress_state(inner), inner)
    )
    assert optax.tree.get(actual[1], "mu").dtype == optax.tree.get(actual[1], "nu").dtype == f32
    np.testing.assert_allclose(actual[0], expected[0], rtol=0.05)
