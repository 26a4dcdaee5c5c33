import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mp as omp
from optax_mp._core.platforms import simulated_platform
from tests import reference
from tests.helpers import INF, NAN, arr, assert_same_bits, bf16, f16, f32, once, random_tree

CLIPPERS = {
    "global": omp.clip_by_global_norm,
    "leaf": omp.clip_by_leaf_norm,
    "value": omp.clip_by_value,
    "adaptive": omp.clip_adaptive,
    "unitwise": lambda limit: omp.clip_adaptive(limit, unitwise=True),
}


@pytest.mark.parametrize("kind", ["global", "leaf", "adaptive", "unitwise"])
@pytest.mark.parametrize(
    ("size", "dtype", "limit"),
    [(100, f16, 1), (1e25, f32, 1), (1e-25, f32, 1e-30), (8e37, f32, 1), (1e30, f32, 1e-30)],
)
def test_norms_over_the_whole_range(kind, size, dtype, limit):
    grads, unit_weights = arr([[3 * size], [4 * size]], dtype), arr([[1], [0]])
    updates, state = once(CLIPPERS[kind](limit), grads, unit_weights)
    np.testing.assert_allclose(updates, [[0.6 * limit], [0.8 * limit]], rtol=1e-6)
    assert omp.stats(state)["grad_norm"] == pytest.approx(
        5 * size if size < 1e37 else INF, rel=1e-6, abs=0
    )
    assert omp.stats(state)["clipped"]


def test_many_bfloat16_leaves():
    _, state = once(omp.clip_by_global_norm(1), [jnp.ones(1, bf16)] * 400)
    assert omp.stats(state)["grad_norm"] == 20


# A CPU adds up the GPU's form of the sums one element after another, where a GPU uses a tree.
@pytest.mark.parametrize(("platform", "rtol"), [("cpu", 2e-6), ("tpu", 2e-6), ("gpu", 5e-4)])
@pytest.mark.parametrize(
    ("dtype", "size"), [(f16, 1), (f16, 1e4), (f16, 1e-7), (bf16, 1e30), (f32, 1e-30)]
)
def test_large_and_small_leaves_keep_their_own_norms(dtype, size, platform, rtol):
    grads = random_tree({"a": (1001, 1003), "b": (70,), "c": (8192,), "d": ()})
    grads = jax.tree.map(lambda x: (x * size).astype(dtype), grads)
    with simulated_platform(platform):
        updates, state = once(omp.clip_by_leaf_norm(2 * size), grads)
    chex.assert_trees_all_close(
        updates,
        reference.clip_leaves(reference.wide(grads), 2 * size),
        rtol=rtol,
        atol=2e-38,  # XLA flushes subnormals
    )
    np.testing.assert_allclose(state.input_norm, reference.norm(*grads.values()), rtol=rtol)


def test_leaves_of_interleaved_dtypes_keep_their_own_norms():
    kinds = [(bf16, 4), (f32, 9), (f16, 100**2), (bf16, 81), (f16, 25), (f32, 49), (bf16, 36)]
    grads = [jnp.ones(size, dtype) for dtype, size in kinds]
    updates, _ = once(omp.clip_by_leaf_norm(1.0), grads)
    np.testing.assert_allclose([1 / x[-1] for x in updates], [2, 3, 100, 9, 5, 7, 6], rtol=1e-6)


@pytest.mark.parametrize("factory", CLIPPERS.values(), ids=CLIPPERS)
def test_limits(factory):
    update, weights = (
        jax.jit(lambda limit, g, s: factory(limit).update(g, s, weights)),
        arr([[1], [1]]),
    )
    grads = arr([[0.1], [-0.0]])
    passed, state = update(1.0, grads, None)
    assert_same_bits(passed, grads)
    assert not state.clipped
    for size in (0, 1):
        zeros, state = update(0.0, grads * size, state)
        np.testing.assert_array_equal(zeros, 0)
    assert (state.clipped, state.clipped_total) == (True, 1)
    for bad in (INF, -INF, NAN):
        for limit in (0.0, 1.0):
            updates, state = update(limit, arr([[bad], [5]]), state)
            assert not np.isfinite(updates[0, 0])
    assert (state.clipped, state.clipped_total) == (False, 1)


def test_zero_weights_still_train():
    updates, _ = once(omp.clip_adaptive(0.01), arr([3, 4]), arr([0, 0]))
    np.testing.assert_allclose(updates, [6e-6, 8e-6], rtol=1e-6)


@pytest.mark.parametrize("shape", [(4,), (5, 4), (2, 3, 2, 3, 4), (2, 1, 2, 2, 2, 4)])
def test_unitwise_at_any_rank(shape):
    weights, grads = random_tree({"g": shape, "w": shape}).values()
    updates, _ = once(omp.clip_adaptive(0.9, unitwise=True), grads, weights)
    for unit in range(4):
        g, w = np.asarray(grads)[..., unit], np.asarray(weights)[..., unit]
        expected = reference.shrink(g, reference.norm(g), 0.9 * reference.norm(w))
        np.testing.assert_allclose(updates[..., unit], expected, rtol=1e-5)


def test_complex_leaves():
    np.testing.assert_allclose(
        once(omp.clip_by_global_norm(1), jnp.array(3 + 4j))[0], 0.6 + 0.8j, 1e-6
    )
    assert once(omp.clip_by_value(1), jnp.array(0.5 - 4j))[0] == 0.5 - 1j


@pytest.mark.parametrize("factory", [omp.clip_by_global_norm, omp.clip_by_leaf_norm])
@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev])
def test_jacobians(factory, derivative):
    jacobian = jax.jit(derivative(lambda x: factory(1.0).update(x, None)[0]))
    np.testing.assert_array_equal(jacobian(arr([0, 0])), np.eye(2))
    np.testing.assert_array_equal(jacobian(arr([0.3, 0.4])), np.eye(2))
    np.testing.assert_allclose(jacobian(arr([3, 4])), np.array([[16, -12], [-12, 9]]) / 125, 1e-5)


def test_clipping_twice_changes_nothing_more():
    grads, tx = random_tree({"a": (3,), "b": (2, 2)}), omp.clip_by_global_norm(0.1)
    expected, _ = optax.clip_by_global_norm(0.1).update(grads, None)
    chex.assert_trees_all_close(once(optax.chain(tx, tx), grads)[0], expected, rtol=1e-6)


def test_the_wrappers_norm_is_not_used_after_another_link():
    tx = omp.mixed_precision(optax.chain(optax.scale(10.0), omp.clip_by_global_norm(1.0)))
    np.testing.assert_allclose(once(tx, arr([0.3, 0.4]))[0], [0.6, 0.8], rtol=1e-6)
