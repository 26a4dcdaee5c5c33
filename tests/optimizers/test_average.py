import chex
import jax
import numpy as np
import optax
import pytest

import optax_mp as omp
from tests import reference
from tests.helpers import (
    INF,
    arr,
    assert_same_bits,
    bf16,
    each_value,
    f32,
    filled,
    random_tree,
    run,
    stream,
)

PARAMS = random_tree({"a": (50,), "b": (3,)}, bf16)


def tracking(decay, **options):
    return omp.mixed_precision(optax.chain(optax.sgd(1e-3), omp.track_ema(decay)), **options)


@pytest.mark.parametrize(
    ("decay", "each_platform"),
    each_value([0.999, optax.linear_schedule(0.0, 0.9, 10)], ["cpu", "gpu", "tpu"]),
    indirect=["each_platform"],
)
def test_the_average_of_the_masters_moves_only_with_the_optimizer(decay, each_platform):
    gradients, weights = stream(PARAMS, 20), reference.wide(PARAMS)
    expected = dict(weights)
    for count, grads in enumerate(map(reference.wide, gradients)):
        kept = float(decay(count)) if callable(decay) else decay
        weights = {key: x - 1e-3 * grads[key] for key, x in weights.items()}
        expected = {key: kept * x + (1 - kept) * weights[key] for key, x in expected.items()}
    doubled = [g for grads in gradients for g in (filled(grads, INF), grads)]
    for tx in (tracking(decay), tracking(decay, accumulate=2)):
        params, state = run(tx, PARAMS, doubled)
        chex.assert_trees_all_close(jax.jit(omp.ema_params)(state, params), expected, atol=1e-6)


def test_it_follows_loaded_weights_and_a_move():
    tx, loaded = tracking(0.5), random_tree({"a": (50,), "b": (3,)}, seed=1)
    params, state = omp.with_master_params(tx.init(PARAMS), PARAMS, loaded)
    assert_same_bits(omp.ema_params(state, params), loaded)
    params, state = run(tx, params, stream(params, 2), state)
    grown = params | {"c": arr([7], bf16)}
    carried = omp.carry_over(state, params, tracking(0.5, master="remainder").init(grown), grown)
    assert_same_bits(
        omp.ema_params(carried, grown), omp.ema_params(state, params) | {"c": arr([7])}
    )


def test_an_average_added_in_mid_run_starts_from_the_masters():
    params, state = run(omp.mixed_precision(optax.sgd(1e-3)), PARAMS, stream(PARAMS, 2))
    carried = omp.carry_over(state, params, tracking(0.5).init(params), params)
    assert_same_bits(omp.ema_params(carried, params), omp.master_params(state, params))


def test_frozen_and_infinite_weights_are_their_own_average():
    params = {"a": arr([1, -INF], bf16), "b": arr([3], bf16)}
    tx = optax.partition({"a": tracking(0.5), "b": optax.set_to_zero()}, {"a": "a", "b": "b"})
    average = omp.ema_params(*run(tx, params, [filled(params, 1000)])[::-1])
    np.testing.assert_array_equal(average["a"], [0.5, -INF])
    assert_same_bits(average["b"], arr([3], f32))


def test_mistakes():
    with pytest.raises(ValueError, match="keeps no average"):
        omp.ema_params(optax.adam(0.1).init(PARAMS), PARAMS)
    with pytest.raises(ValueError, match="Several track_ema"):
        omp.ema_params(optax.chain(omp.track_ema(0.9), omp.track_ema(0.99)).init(PARAMS), PARAMS)
    with pytest.raises(ValueError, match=r"decay must be in \[0, 1\]"):
        omp.track_ema(1.5)
    with pytest.raises(ValueError, match="follows track_ema"):
        omp.scale_loss(1.0, optax.chain(omp.track_ema(0.9), optax.sgd(0.1)).init(PARAMS))


def test_a_slow_average_moves():
    tx, start = omp.track_ema(0.99999), np.linspace(1, 1.99, 256, dtype=np.float32)

    def step(_, state):
        return tx.update(0 * start, state, 1.004 * start)[1]

    average = jax.lax.fori_loop(0, 100_000, step, tx.init(start)).average
    np.testing.assert_allclose((average / start - 1) / 0.004, 1 - np.exp(-1), atol=0.015)
