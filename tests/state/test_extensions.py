"""The readers know a format and an optimizer from outside by what their states say."""

import pickle

import chex
import jax
import numpy as np
import optax
import pytest
from flax import serialization

import optax_mp as omp
from optax_mp._formats import moments
from tests import toys
from tests.helpers import assert_same_bits, bf16, random_tree, run, stream

PARAMS = random_tree({"kernel": (4, 6), "bias": (6,)}, bf16)
BY_ROW = omp.mixed_precision(omp.adamw(0.1, moments="by_row", pack_below=0))
HEAVY_BALL = omp.mixed_precision(toys.heavy_ball())
ADAM = omp.mixed_precision(optax.adamw(0.1))


def test_the_toy_format_decides_the_step():
    tx, (grads,) = omp.scale_by_adam(moments="by_row", pack_below=0), stream(PARAMS, 1)
    directions, grad = tx.update(grads, tx.init(PARAMS))[0], np.asarray(grads["kernel"], float)
    expected = grad / np.sqrt(np.mean(grad**2, 1, keepdims=True))
    np.testing.assert_allclose(directions["kernel"], expected, rtol=1e-4)


@pytest.mark.parametrize(("tx", "floats"), [(BY_ROW, 24 + 4 + 6 + 6), (HEAVY_BALL, 24 + 6)])
def test_the_memory_report_counts_them(tx, floats):
    report = omp.memory_report(tx, PARAMS)
    assert (report.moments, report.undeclared) == (4 * floats, ())


@pytest.mark.parametrize("tx", [BY_ROW, HEAVY_BALL])
def test_they_resume(tx):
    gradients = stream(PARAMS, 4)
    params, state = run(tx, PARAMS, gradients[:2])
    by_flax = serialization.from_bytes(tx.init(PARAMS), serialization.to_bytes(state))
    for restored in (by_flax, pickle.loads(pickle.dumps(jax.device_get(state)))):
        assert_same_bits(run(tx, params, gradients[2:], restored), run(tx, PARAMS, gradients))


def test_the_toy_format_carries_over_from_adam_and_back():
    params, state = run(ADAM, PARAMS, stream(PARAMS, 3))
    by_row = omp.carry_over(state, params, BY_ROW.init(params), params)
    back = omp.carry_over(by_row, params, ADAM.init(params), params)
    old, new = (omp.inner_state(x)[0] for x in (state, back))
    means = np.broadcast_to(old.nu["kernel"].mean(1, keepdims=True), (4, 6))
    chex.assert_trees_all_close((new.mu, new.nu), (old.mu, old.nu | {"kernel": means}), rtol=1e-6)


def test_the_toy_optimizer_carries_over_to_other_parameters():
    params, state = run(HEAVY_BALL, PARAMS, stream(PARAMS, 3))
    new = {"kernel": params["kernel"], "other": params["bias"]}
    carried = omp.carry_over(state, params, HEAVY_BALL.init(new), new)
    assert_same_bits(toys.velocity(carried, "kernel"), toys.velocity(state, "kernel"))
    assert not toys.velocity(carried, "other").any()
    averages = omp.ema_params(carried, new)
    assert_same_bits(averages["kernel"], omp.inner_state(state).recent_weights["kernel"])


def test_a_name_belongs_to_one_format():
    with pytest.raises(ValueError, match="Another format is called 'int8'"):
        moments.register(toys.ByRow("int8"))
    with pytest.raises(ValueError, match="Import the code that registers it"):
        moments.named("unheard of")


def test_a_stranger_is_named_in_the_memory_report():
    assert "The arrays of ScaleByAdamState are counted" in str(omp.memory_report(ADAM, PARAMS))


@pytest.mark.parametrize("direction", [1, -1])
def test_lions_momentum_carries_over_from_optax_and_back(direction):
    old, new = (optax.lion(0.1), omp.lion(0.1))[::direction]
    start = omp.cast(PARAMS, "float32")
    gradients = stream(start, 8)
    params, state = run(old, start, gradients[:4])
    actual, _ = run(
        new, params, gradients[4:], omp.carry_over(state, params, new.init(params), params)
    )
    chex.assert_trees_all_close(actual, run(old, start, gradients)[0], atol=1e-6)


def test_moments_that_nothing_takes_draw_a_warning_at_the_users_line():
    params, state = run(ADAM, PARAMS, stream(PARAMS, 1))
    with pytest.warns(omp.MixedPrecisionWarning, match="old ScaleByAdamState") as said:
        omp.carry_over(state, params, HEAVY_BALL.init(params), params)
    assert [warning.filename for warning in said] == [__file__]
