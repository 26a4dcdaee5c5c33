"""Nothing depends on what the user calls things, and the user's functions run once."""

import functools

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import optax_mp as omp
from tests.helpers import INF, NAN, bf16, f16, f32, filled, random_tree, run, stream

PARAMS = filled(random_tree({"a": (2,), "b": (3,)}, bf16), 1)
MOMENTUM, SCALER = optax.sgd(0.5, momentum=0.5), omp.dynamic_loss_scale(1)
ONLY_A, ONLY_B = {"a": True, "b": False}, {"a": False, "b": True}
WRAPPER, SCALED = omp.mixed_precision(MOMENTUM), omp.mixed_precision(MOMENTUM, loss_scale=SCALER)


def only_a(tx):
    return optax.partition({True: tx, False: optax.set_to_zero()}, ONLY_A)


FREEZING = {
    "a group": only_a(WRAPPER),
    "a group with the scaler": only_a(SCALED),
    "a group behind the scaler": optax.chain(SCALER, only_a(omp.fp32_master(MOMENTUM))),
    "in front": optax.chain(optax.freeze(ONLY_B), WRAPPER),
    "in front of the scaler": optax.chain(optax.freeze(ONLY_B), SCALED),
    "in front of a flat chain": optax.chain(
        optax.freeze(ONLY_B), SCALER, omp.fp32_master(MOMENTUM)
    ),
    "inside, behind the scaler": optax.chain(SCALER, omp.fp32_master(only_a(MOMENTUM))),
    "inside the wrapper, behind the scaler": optax.chain(
        SCALER, omp.mixed_precision(only_a(MOMENTUM))
    ),
    "injected": optax.inject_hyperparams(lambda _: only_a(SCALED), hyperparam_dtype=f32)(1.0),
}


@pytest.mark.parametrize("name", FREEZING)
def test_a_frozen_leaf_whatever_the_helpers_are_called(name):
    tx, calls = FREEZING[name], []

    def update(grads, state, params):
        calls.append("update")
        return tx.update(grads, state, params)

    def apply(grads, state, params):
        calls.append("apply")
        updates, state = update(grads, state, params)
        return optax.apply_updates(params, updates), state, "a third result"

    grads = PARAMS | {"b": filled(PARAMS["b"], NAN)}  # which nothing reads
    params, _ = jax.jit(lambda *x: apply(*x)[:2])(grads, tx.init(PARAMS), PARAMS)
    assert (params["a"].tolist(), params["b"].tolist()) == ([0.5] * 2, [1] * 3)
    assert calls == ["apply", "update"]


def chain_by_hand(*links):
    def update(grads, state, weights):
        states = []
        for link, own in zip(links, state):
            grads, own = link.update(grads, own, weights)
            states.append(own)
        return grads, tuple(states)

    return optax.GradientTransformation(optax.chain(*links).init, update)


@pytest.mark.parametrize("last", [omp.fp32_master(MOMENTUM), WRAPPER, omp.adamw(0.1)])
def test_a_chain_by_hand_is_not_said_to_skip_and_check_names_the_remedy(last):
    scaler = omp.dynamic_loss_scale(4, growth_interval=1, hysteresis=2)
    tx, start = chain_by_hand(scaler, last), jnp.zeros((), f32)
    params, state = run(tx, start, [f32(1)])
    omp.check(state, params)
    for grad, overflowed, scale in ((INF, True, 8), (INF, True, 4), (1, False, 8)):
        params, state = run(tx, params, [f32(grad)], state)
        stats = omp.stats(state)
        assert (stats["skipped"], stats["skipped_total"]) == (False, 0)
        assert (stats["overflowed"], stats["loss_scale"]) == (overflowed, scale)
        with pytest.raises(ValueError, match=r"aren't joined by optax.chain.*loss_scale="):
            omp.check(state, params)


def test_a_chain_by_hand_inside_optaxs_is_refused():
    tx = optax.chain(chain_by_hand(SCALER, omp.fp32_master(MOMENTUM)))
    with pytest.raises(ValueError, match=r"aren't joined by optax.chain.*loss_scale="):
        run(tx, PARAMS, [PARAMS])


def test_a_wrapper_that_sees_the_nan_skips_in_any_chain():
    tx = chain_by_hand(omp.dynamic_loss_scale(1, on_overflow="nan"), WRAPPER)
    params, state = run(tx, jnp.zeros((), f16), [f16(1), f16(INF)])
    assert (params, omp.stats(state)["skipped"]) == (-0.5, True)
    omp.check(state, params)


def test_a_decorated_update_of_ours_is_called_through_its_decorator():
    adam = omp.adamw(0.5, weight_decay=0)

    @functools.wraps(adam.update)
    def doubled(*args, **extra):
        updates, state = adam.update(*args, **extra)
        return optax.tree.scale(2, updates), state

    tx = omp.mixed_precision(optax.chain(optax.GradientTransformationExtraArgs(adam.init, doubled)))
    assert abs(run(tx, jnp.ones((), bf16), [bf16(1)])[0]) < 1e-4


BRANCHING = [
    lambda tx: optax.conditionally_mask(tx, lambda step: step != 1),
    lambda tx: optax.apply_if_finite(tx, 9),
]


@pytest.mark.parametrize("around", BRANCHING)
@pytest.mark.parametrize("wrap", [omp.mixed_precision, omp.fp32_master])
def test_16_bit_gradients_under_a_combinator_that_branches(around, wrap):
    start, adam = random_tree({"a": (200,)}, bf16), optax.adam(0.01)
    gradients = stream(start, 4)
    params, state = run(around(wrap(adam)), start, gradients)
    expected, _ = run(around(adam), omp.cast(start, f32), omp.cast(gradients, f32))
    # A weight that the step halves or doubles may land one rounding of the step away.
    chex.assert_trees_all_close(omp.master_params(state, params), expected, atol=0.01 * 2**-7)
    with pytest.raises(TypeError, match=r"too coarse for the float32 weight 'a'.*inside"):
        run(around(wrap(adam)), expected, gradients)


def clipped(*rest):
    return optax.chain(omp.clip_by_global_norm(1.0), *rest)


FACTORED = functools.partial(omp.adamw, moments="factored")
AROUND = {
    "named_chain": optax.named_chain(("clip", clipped()), ("adam", FACTORED(0.1))),
    "identity": optax.chain(optax.identity(), clipped(FACTORED(0.1))),
    "masked": optax.masked(clipped(FACTORED(0.1)), True),
    "partition": clipped(optax.partition({0: FACTORED(0.1)}, 0)),
    "injected": optax.inject_hyperparams(lambda rate: clipped(FACTORED(rate)))(0.1),
    "an injected clip": optax.chain(
        optax.inject_hyperparams(omp.clip_by_global_norm)(1.0), FACTORED(0.1)
    ),
}


@pytest.mark.parametrize("name", AROUND)
def test_the_wrappers_norms_reach_ours_through_optaxs_combinators(name):
    params = random_tree({"a": (128, 128)}, bf16)

    def sums(inner):
        tx = omp.mixed_precision(inner)
        lowered = jax.jit(tx.update).trace(params, tx.init(params), params)
        return lowered.lower(lowering_platforms=("cuda",)).as_text().count("stablehlo.reduce(")

    measured_again = optax.chain(optax.scale(2.0), clipped(FACTORED(0.1)))
    assert sums(AROUND[name]) == sums(clipped(FACTORED(0.1))) < sums(measured_again)
