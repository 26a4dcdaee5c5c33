import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mp as omp
from optax_mp._numerics import noise, rounding
from tests.helpers import (
    INF,
    arr,
    assert_same_bits,
    bf16,
    f16,
    f32,
    filled,
    random_like,
    random_tree,
    run,
    stepper,
    stream,
)

WRAPPERS = {
    "fp32_master": omp.fp32_master,
    "full": omp.mixed_precision,
    "remainder": lambda inner: omp.mixed_precision(inner, master="remainder"),
}


@pytest.fixture(params=WRAPPERS)
def wrap(request):
    return WRAPPERS[request.param]


@pytest.mark.usefixtures("each_platform")
def test_small_steps_add_up(wrap):
    one = arr([1], bf16)
    weights, state = run(wrap(omp.adamw(1e-4, weight_decay=0)), one, [one] * 1000)
    np.testing.assert_allclose(omp.master_params(state, weights), 0.9, atol=5e-5)
    assert weights == arr([0.9], bf16)


@pytest.mark.parametrize("dtype", [f16, bf16])
def test_weights_land_on_the_rounded_master(dtype):
    rng = np.random.default_rng(0)
    weights, *gradients = arr(
        rng.normal(size=(4, 20000)) * 10 ** rng.uniform(-8, 3, (4, 20000)), dtype
    )
    expected = np.asarray(weights, f32)
    for grad in gradients:
        expected = expected - np.asarray(grad, f32) / 2
    weights, state = run(omp.fp32_master(optax.sgd(0.5)), weights, gradients)
    np.testing.assert_array_equal(state.masters, expected)
    np.testing.assert_array_equal(weights, expected.astype(dtype))


def test_inner_sees_float32_and_extra_arguments(wrap):
    seen = []

    def spy(grads, state, params, *, value, **_):
        seen.append((grads.dtype, params.dtype, value))
        return grads, state

    tx, weights = wrap(optax.GradientTransformationExtraArgs(lambda _: (), spy)), arr([1], f16)
    tx.update(weights, tx.init(weights), weights, value="passed on")
    assert seen == [(f32, f32, "passed on")]


def test_wide_leaves_get_no_copy(wrap):
    state = wrap(optax.sgd(0.1)).init({"wide": jnp.ones(5), "narrow": jnp.ones(7, bf16)})
    assert [x.size for x in jax.tree.leaves(optax.tree.get(state, "masters"))] == [7]


@pytest.mark.parametrize("dtype", [f16, bf16])
def test_an_edited_weight_wins(wrap, dtype):
    tx, edited = wrap(optax.sgd(0.1)), arr([5, 1], dtype)
    state = tx.init(arr([1, 1], dtype))
    np.testing.assert_array_equal(omp.master_params(state, edited), [5, 1])
    assert_same_bits(run(tx, edited, [filled(edited, 0)], state)[0], edited)


@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_pruned_weights_train_on(wrap, zero):
    tx, weights = wrap(optax.sgd(0.01)), random_tree({"w": (200,)}, bf16)
    weights, state = run(tx, weights, stream(weights, 2))
    weights, state = run(tx, filled(weights, zero), [filled(weights, 1)], state)
    np.testing.assert_allclose(omp.master_params(state, weights)["w"], -0.01, rtol=1e-6)


@pytest.mark.usefixtures("each_platform")
@pytest.mark.parametrize("master", ["full", "remainder", "stochastic"])
def test_float16_saturates_and_a_mask_stays(master):
    tx = omp.mixed_precision(optax.sgd(1.0), master=master)
    weights, _ = run(tx, arr([6e4, -6e4, -INF], f16), [arr([-6e4, 6e4, 0], f16)] * 2)
    np.testing.assert_array_equal(weights, [65504, -65504, -INF])


def test_fp32_master_never_skips():
    weights, _ = run(omp.fp32_master(optax.sgd(1.0)), arr([1, 1], bf16), [arr([np.nan, 1], bf16)])
    np.testing.assert_array_equal(np.asarray(weights, f32), [np.nan, 0])


def test_injected_hyperparameters_inside_act_as_in_float32(wrap):
    weights, inner = random_tree({"w": (9,)}, bf16), optax.inject_hyperparams(optax.adamw)(0.01)
    gradients = stream(weights, 3)
    expected, _ = run(inner, omp.cast(weights, f32), omp.cast(gradients, f32))
    weights, state = run(wrap(inner), weights, gradients)
    chex.assert_trees_all_close(omp.master_params(state, weights), expected, rtol=1e-6)


def test_float32_gradients_inside_scan(wrap):
    tx, weights = wrap(optax.adam(0.1)), arr([1, 2], bf16)
    gradients = random_like(jnp.ones((3, 2)), 0)
    carry, _ = jax.lax.scan(
        lambda c, g: (stepper(tx)(*c, g), None), (weights, tx.init(weights)), gradients
    )
    chex.assert_trees_all_close(carry, run(tx, weights, gradients), rtol=1e-6)


@pytest.mark.usefixtures("each_platform")
@pytest.mark.usual_codegen
def test_remainder_gives_the_bits_of_full_masters():
    weights = random_tree({"a": (300, 1000), "b": (50,)}, bf16) | random_tree({"c": (9,)}, f16)
    results = []
    for master in ("full", "remainder"):
        tx = omp.mixed_precision(
            optax.chain(omp.clip_by_global_norm(1), omp.adamw(0.01)), master=master
        )
        results.append(omp.master_params(*run(tx, weights, stream(weights, 8))[::-1]))
    assert_same_bits(*results)


@pytest.mark.usual_codegen
def test_remainder_and_full_agree_where_a_step_nearly_cancels_the_weight():
    weights, results = jnp.ones(1000, bf16), []
    left = np.linspace(1e-6, 1e-5, 1000)  # too fine for a float32 difference from one
    for master in ("full", "remainder"):
        tx = omp.mixed_precision(optax.sgd(0.3), master=master)
        results.append(omp.master_params(*run(tx, weights, [arr((1 - left) / 0.3)])[::-1]))
    assert_same_bits(*results)
    np.testing.assert_allclose(results[1], left, atol=2e-7)


def test_remainder_ties_round_away_from_zero():
    tx, masters = WRAPPERS["remainder"](optax.sgd(0.1)), arr([1 + 2**-8, -1 - 2**-8])
    weights = arr([0, 0], bf16)
    weights, state = omp.with_master_params(tx.init(weights), weights, masters)
    assert_same_bits(weights, arr([1 + 2**-7, -1 - 2**-7], bf16))
    assert_same_bits(omp.master_params(state, weights), masters)


@pytest.mark.parametrize(
    ("dtype", "start", "gap"),
    [
        (bf16, 1, 2**-7),
        (bf16, -1, -(2**-7)),
        (f16, 1, 2**-10),
        (f16, 0, 2**-24),
        (f16, -(2**-20), -(2**-24)),
    ],
)
def test_stochastic_rounding_is_unbiased(dtype, start, gap):
    weights, tx = (
        jnp.full((200, 500), start, dtype),
        omp.mixed_precision(optax.identity(), master="stochastic"),
    )
    moved, state = run(tx, weights, [jnp.full(weights.shape, 0.3 * gap)])
    shares = (np.asarray(moved, np.float64) - start) / gap
    assert set(np.unique(shares)) == {0, 1}
    assert shares.mean() == pytest.approx(0.3, abs=0.006)  # four standard errors
    assert_same_bits(run(tx, moved, [jnp.zeros(weights.shape)], state)[0], moved)


def test_noise_differs_by_element_leaf_step_and_seed():
    weights = {key: jnp.ones(20000, bf16) for key in "ab"}
    grads = filled(omp.cast(weights, f32), 2**-8)

    def draws(seed):
        tx = omp.mixed_precision(optax.identity(), master="stochastic", seed=seed)
        first, state = run(tx, weights, [grads])
        second, _ = run(tx, weights, [grads], state)
        return np.array([*first.values(), *second.values()], f32)

    np.testing.assert_array_equal(base := draws(0), draws(0))
    correlations = np.corrcoef([*base, *draws(1), np.roll(base[0], 1)])
    assert np.abs(correlations - np.eye(9)).max() < 0.03


def test_masters_load_without_loss(wrap):
    masters = random_tree({"a": (99,), "b": (99,), "norm": (3,)}) | {"n": jnp.array(3)}
    params = filled(omp.cast(masters, bf16, keep="norm") | {"b": jnp.ones(99, f16)}, 3)
    tx = wrap(optax.sgd(0.1))
    params, state = omp.with_master_params(tx.init(params), params, masters)
    assert [x.dtype for x in params.values()] == [bf16, f16, jnp.int32, f32]
    params, state = run(tx, params, [filled(params, 0)], state)
    assert_same_bits(omp.master_params(state, params), masters)


@pytest.mark.parametrize("keep", ["norm", ["^ln", "norm/"], lambda path: "norm" in path])
def test_cast(keep):
    tree = {
        "a": {"norm": {"scale": jnp.ones(1)}},
        "b": np.ones(2),
        "c": jnp.array(1j),
        "ln": jnp.array(1),
    }
    dtypes = [x.dtype for x in jax.tree.leaves(omp.cast(tree, "bfloat16", keep=keep))]
    assert dtypes == [f32, bf16, jnp.complex64, jnp.int32]


def test_a_finite_value_rounds_to_a_finite_one_and_every_nan_of_arithmetic_stays():
    largest = [0x7F7F0000, 0x7F7F0001, 0x7F7FFFFF, 0xFF7FFFFF]
    others = [0x7F800000, 0xFF800000, 0x7FC00000, 0xFFC00000, 0x7FFFFFFF]  # the last is a GPU's
    x = np.array(largest + others, np.uint32).view(np.float32)
    expected = np.r_[np.sign(x[:4]) * float(jnp.finfo(bf16).max), x[4:]]
    for fn in (rounding.stochastic, rounding.stochastic_value):
        actual = fn(jnp.asarray(x), np.dtype(bf16), jnp.full(x.shape, 2**32 - 1, jnp.uint32))
        np.testing.assert_array_equal(np.asarray(actual, np.float32), expected)


def roundings(moments, steps):
    """The errors of the weights and of each moment after each first step, as (steps, 128, 128)."""
    adam = omp.scale_by_adam(0.0, 0.0, moments=moments)
    tx = omp.mixed_precision(optax.chain(adam, optax.scale(0.003)), master="stochastic")
    weights = jnp.ones((128, 128), bf16)
    # Each row and each group has the same sizes, so that equal gradients get equal levels.
    sizes = jnp.array([1.004, 0.5, 1.5, 1.004])[jnp.add.outer(jnp.arange(128), jnp.arange(128)) % 4]

    def after(count):
        state = optax.tree.set(tx.init(weights), rounding_count=count)
        updates, state = tx.update(sizes, state, weights)
        stored = omp.inner_state(state)[0]
        return updates, *jax.tree.leaves((stored.first_moments, stored.second_moments))

    stored = jax.jit(jax.vmap(after))(jnp.arange(steps))
    chosen = np.asarray(sizes == 1.004)
    return [np.asarray(x, np.float64)[:, chosen] for x in stored], np.float64(sizes[0, 0])


def test_the_roundings_of_a_weight_and_of_its_moments_are_unbiased():
    stored, size = roundings("bfloat16", 64)
    ratio = stored[1] / np.sqrt(stored[2])
    for x, exact in zip(stored, (0.003 * ratio, size, size**2)):
        assert abs((x - exact).mean()) < 4 * x.std() / np.sqrt(x.size)


@pytest.mark.parametrize("moments", ["bfloat16", "int8", "factored"])
def test_the_roundings_of_a_weight_and_of_its_moments_are_independent(moments, also_as_on_a_gpu):
    """They share one hash. Each combination of up and down must be as likely as the product."""
    stored = roundings(moments, 64)[0]
    ups = [x > x.min() for x in stored]
    assert all(0.02 < x.mean() < 0.98 for x in ups)
    for outcome in itertools.product([False, True], repeat=len(ups)):
        each = [x == up for x, up in zip(ups, outcome)]
        expected = np.prod([x.mean() for x in each])
        assert np.all(each, 0).mean() == pytest.approx(expected, abs=0.004)


@pytest.mark.parametrize("which", list(noise.Rounding))
def test_noise_is_independent_between_elements_at_any_distance(which):
    """A short hash could leave a stride at which whole rows round alike."""
    for key in (0, 1, 0xDEADBEEF):
        bits = noise.noise_like(jnp.zeros((512, 1024)), jnp.uint32(key), which)
        spectrum = np.abs(np.fft.rfft(np.asarray(bits).ravel() / 2**32 - 0.5)) ** 2
        correlations = np.fft.irfft(spectrum)
        assert np.abs(correlations[1:] / correlations[0]).max() < 0.05
