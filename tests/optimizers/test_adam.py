import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mp as omp
from tests import reference
from tests.helpers import arr, assert_same_bits, bf16, distance, f16, once, random_tree, run, stream

SHAPES = {"a": (3,), "b": (5, 7), "c": (), "d": (2, 3, 11)}


@pytest.mark.parametrize(("pack_below", "alignment"), [(0, 64), (36, 4), (math.inf, 256)])
def test_matches_optax_in_any_layout(pack_below, alignment):
    params, rate = random_tree(SHAPES), optax.cosine_decay_schedule(0.1, 10)
    options = dict(b1=0.8, b2=0.99, eps=1e-3, weight_decay=0.1)
    options["mask"] = lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)
    ours = omp.adamw(rate, pack_below=pack_below, alignment=alignment, **options)
    actual, expected = (
        run(tx, params, stream(params, 8))[0] for tx in (ours, optax.adamw(rate, **options))
    )
    chex.assert_trees_all_close(actual, expected, rtol=1e-6, atol=1e-7)


def test_float64_has_float64_precision():
    with jax.enable_x64():
        params = random_tree(SHAPES, jnp.float64)
        expected = reference.AdamW(params, 0.1)
        for grads in stream(params, 5):
            expected.step(grads)
        assert distance(run(omp.adamw(0.1), params, stream(params, 5))[0], expected.weights) < 1e-12


def test_complex_leaves_and_coupled_decay_match_optax():
    params = {"z": jnp.array([1 + 2j, -3j]), "x": arr([1, 2])}
    decay = optax.add_decayed_weights(0.3)
    results = [
        run(optax.chain(decay, adam()), params, [params] * 3)[0]
        for adam in (omp.scale_by_adam, optax.scale_by_adam)
    ]
    chex.assert_trees_all_close(*results, rtol=1e-6)


@pytest.mark.parametrize("moments", ["float32", "int8"])
def test_float16_gradients(moments):
    tx = omp.adamw(1e-3, weight_decay=0, moments=moments)
    np.testing.assert_array_equal(once(tx, arr([0, 0], f16), arr([1, 1]))[0], 0)
    updates, _ = once(tx, arr([1e-4, 300], f16), arr([1, 1]))
    np.testing.assert_allclose(updates, -1e-3, rtol=2e-4 if moments == "float32" else 0.1)


def test_decay_is_computed_in_float32():
    updates, _ = once(omp.adamw(1e-3), arr([0], f16), arr([2**-12]))
    np.testing.assert_allclose(updates, -1e-7 * 2**-12, rtol=1e-6)


@pytest.mark.parametrize(
    "tx", [omp.adamw(0.01), omp.mixed_precision(omp.adamw(0.01, moments="int8"))]
)
def test_minimizes_rosenbrock(tx):
    def step(carry, _):
        grads = jax.grad(lambda x: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2)(carry[0])
        updates, state = tx.update(grads, carry[1], carry[0])
        return (carry[0] + updates, state), None

    (end, _), _ = jax.lax.scan(step, (arr([0, 0]), tx.init(arr([0, 0]))), length=5000)
    np.testing.assert_allclose(end, 1, atol=0.03)


def test_layout_worked_out_on_paper():
    params = jax.eval_shape(lambda: {"block": random_tree(SHAPES, bf16), "n": jnp.array(1)})
    places = omp.layout(params, pack_below=66)
    assert {path: (slot.offset, slot.size) for path, slot in places.items()} == {
        "block/a": (0, 3),
        "block/b": (16, 35),
        "block/c": (64, 1),
        "block/d": (None, 66),
    }
    assert places.stats() == dict(
        leaves=4,
        elements=105,
        momentum_bytes=584,
        variance_bytes=584,
        padding_bytes=328,
        utilization=pytest.approx(105 / 146),
    )


@pytest.mark.parametrize("moments", ["float32", "bfloat16", "int8"])
def test_layout_describes_the_real_state(moments):
    params, options = random_tree(SHAPES), dict(moments=moments, pack_below=40, alignment=32)
    tx, places = omp.scale_by_adam(**options), omp.layout(params, **options)
    stats = places.stats()
    assert (
        omp.memory_report(tx, params).moments == stats["momentum_bytes"] + stats["variance_bytes"]
    )
    packed = optax.tree.get(once(tx, params)[1], "packed_first")
    slot = places["b"]
    assert slot.offset * packed.itemsize == 32
    assert (
        np.corrcoef(
            packed[slot.offset : slot.offset + slot.size].astype(float), params["b"].ravel()
        )[0, 1]
        > 0.7
    )


def test_paths_that_spell_alike_stay_apart():
    params = {"a/b": arr([1]), "a": {"b": arr([-1, -1])}}
    updates, _ = once(omp.scale_by_adam(), params)
    chex.assert_trees_all_close(updates, params, rtol=1e-4)


@pytest.mark.parametrize("pack_below", [0, 100])
@pytest.mark.parametrize("nesterov", [False, True])
def test_every_argument_of_optaxs_in_its_position(nesterov, pack_below):
    params = random_tree(SHAPES)
    arguments = 0.1, 0.8, 0.9, 1e-3, 1e-2, None, 0.3, dict.fromkeys("abc", True) | {"d": False}
    ours = omp.adamw(*arguments, nesterov=nesterov, pack_below=pack_below)
    theirs = optax.adamw(*arguments, nesterov=nesterov)
    actual, expected = (run(tx, params, stream(params, 5))[0] for tx in (ours, theirs))
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", [bf16, f16])
def test_a_narrow_first_moment_does_not_freeze(dtype):
    """To nearest, it would stop far short of the gradient."""
    tx, grads = omp.scale_by_adam(0.9999, mu_dtype=dtype, pack_below=0), jnp.ones(2000)
    state = jax.lax.fori_loop(0, 10000, lambda _, s: tx.update(grads, s)[1], tx.init(grads))
    assert (state.first_moments.dtype, state.second_moments.dtype) == (dtype, jnp.float32)
    assert state.first_moments.astype(float).mean() == pytest.approx(1 - 0.9999**10000, rel=0.01)


def test_cautious_decay_only_where_the_step_shrinks_the_weight():
    tx = omp.adamw(1.0, weight_decay=0.5, cautious=True)
    updates, _ = once(tx, arr([1, -1, 1, 0]), arr([2, 2, -2, 2]))
    np.testing.assert_allclose(updates, [-2, 1, -1, -1], rtol=1e-4)


def test_the_two_bfloat16_moments_round_with_independent_noise():
    tx = omp.scale_by_adam(0.0, 0.0, moments="bfloat16")
    grads = jnp.full(20000, 1.004)  # it and its square both lie between two bfloat16 numbers
    state = once(tx, grads)[1]
    first, second = (np.asarray(x, float) for x in (state.first_moments, state.second_moments))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int8])
def test_moments_may_be_a_dtype(dtype):
    grads = jnp.linspace(-1, 1, 70)
    by_dtype, by_name = (omp.adamw(0.1, moments=x) for x in (dtype, jnp.dtype(dtype).name))
    assert_same_bits(once(by_dtype, grads), once(by_name, grads))
