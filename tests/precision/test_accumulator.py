"""`accumulator_dtype`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mp as omp
from tests.helpers import INF, arr, assert_same_bits, bf16, distance, f16, filled, run, stream

WEIGHTS = jnp.zeros(4096)


def accumulating(length, **options):
    return omp.mixed_precision(
        optax.identity(), accumulate=length, accumulator_dtype=bf16, **options
    )


def all_updates(tx, gradients, **each):
    def step(state, inputs):
        return tx.update(inputs[0], state, WEIGHTS, **inputs[1])[::-1]

    return np.asarray(jax.lax.scan(step, tx.init(WEIGHTS), (arr(gradients), each))[1])


@pytest.mark.parametrize("weighted", [False, True])
def test_no_bias_over_1024_micro_batches(weighted):
    """The late gradients are larger. Rounded to nearest, the mean would never follow them."""
    rng = np.random.default_rng(0)
    gradients = np.linspace(1, 2, 1024)[:, None] + rng.normal(0, 0.01, (1024, 4096))
    weights = rng.uniform(1, 3, 1024) if weighted else None
    each = {"weight": arr(weights)} if weighted else {}
    mean = all_updates(accumulating(1024, weighted=weighted), gradients, **each)[-1]
    errors = mean / np.average(gradients, 0, weights) - 1
    assert abs(errors.mean()) < 3 * errors.std() / 4096**0.5 < 2e-3


def test_each_optimizer_step_rounds_with_other_noise():
    gradients = 1 + 2**-8 + np.random.default_rng(0).normal(0, 1e-5, (400, 4096))
    means = all_updates(accumulating(2), gradients)[1::2]
    assert np.abs(means.mean(0) - (1 + 2**-8)).max() < 2**-9


@pytest.mark.usefixtures("each_platform")
def test_a_bad_micro_batch_changes_no_bit_of_the_mean():
    tx = accumulating(4)
    _, state = run(tx, WEIGHTS, stream(WEIGHTS, 2))
    _, after = run(tx, WEIGHTS, [filled(WEIGHTS, INF)], state)
    assert_same_bits(after.window_state.mean_gradient, state.window_state.mean_gradient)
    assert 2 * 4096 < omp.memory_report(tx, WEIGHTS).rest < 2 * 4096 + 64


def test_another_dtype_is_refused_until_the_run_is_carried_over():
    wide, gradients = omp.mixed_precision(optax.identity(), accumulate=4), stream(WEIGHTS, 4)
    _, state = run(wide, WEIGHTS, gradients[:2])
    with pytest.raises(ValueError, match=r"another accumulator_dtype.*carry_over"):
        run(accumulating(4), WEIGHTS, gradients[2:], state)
    state = omp.carry_over(state, WEIGHTS, accumulating(4).init(WEIGHTS), WEIGHTS)
    actual, _ = run(accumulating(4), WEIGHTS, gradients[2:], state)
    assert distance(actual, np.mean(gradients, 0)) < 0.01
    with pytest.raises(ValueError, match="need float32's range"):
        omp.mixed_precision(optax.identity(), accumulate=2, accumulator_dtype=f16)


@pytest.mark.parametrize("counts_steps", [False, True])
def test_micro_batches_of_zeros_draw_other_noise_in_each_step(counts_steps):
    """The steps differ by their gradients or, where those are all alike, by the count."""
    inner = optax.scale_by_schedule(lambda _: 1.0) if counts_steps else optax.identity()
    tx = omp.mixed_precision(inner, accumulate=64, accumulator_dtype=bf16)
    first = jax.random.uniform(jax.random.key(0), (1 if counts_steps else 400, 64), minval=-1)
    first, params = jnp.broadcast_to(first, (400, 64)), jnp.zeros(64)
    gradients = jnp.zeros((400, 64, 64)).at[:, 0].set(first).reshape(-1, 64)
    _, updates = jax.lax.scan(
        lambda s, g: tx.update(g, s, params)[::-1], tx.init(params), gradients
    )
    errors = np.float64(updates[63::64]) * 64 / first - 1
    assert np.sqrt(np.mean(errors.mean(0) ** 2)) < 0.0012
