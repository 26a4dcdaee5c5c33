"""Weighted and short windows, skipping on request, and what the inner optimizer is told."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mp as omp
from tests import reference
from tests.helpers import INF, NAN, apply, arr, assert_same_bits, bf16, f32, random_tree, stepper

pytestmark = pytest.mark.usefixtures("each_platform")
SGD = optax.sgd(1.0)
WEIGHTED = omp.mixed_precision(
    optax.chain(omp.clip_by_global_norm(9.0), SGD),
    loss_scale=omp.dynamic_loss_scale(1, min_scale=1 / 64),
    accumulate=3,
    weighted=True,
)


def calls(tx, each):
    """The weight and the statistics after each `(gradient, extra arguments)`."""
    weight, state, seen = arr(0), tx.init(arr(0)), []
    for grad, extra in each:
        weight, state = stepper(tx)(weight, state, omp.scale_loss(arr(grad), state), **extra)
        seen.append({"weight": weight} | omp.stats(state))
    return {key: [entry[key].item() for entry in seen] for key in seen[0]}, state


def weighing(*pairs):
    return [(grad, dict(weight=float(weight))) for grad, weight in pairs]


def test_micro_batches_of_unequal_length_match_the_large_batch():
    """With an overflow in the first window, and a last window that is short."""
    rng, params = np.random.default_rng(0), random_tree({"w": (5,)}, bf16)
    tokens = [rng.normal(size=(n, 5)) for n in (2, 7, 18, 1, 3, 9, 4, 11)]
    tx = omp.mixed_precision(omp.adamw(0.1), accumulate=3, weighted=True)
    state, expected = tx.init(params), reference.AdamW(params, 0.1)
    for index, batch in enumerate(tokens):
        grads = {"w": arr(batch.mean(0) * (INF if index == 1 else 1))}
        params, state = stepper(tx)(
            params, state, grads, weight=len(batch), close_window=index == 7
        )
    for window in ([0, 2], [3, 4, 5], [6, 7]):
        expected.step({"w": np.concatenate([tokens[i] for i in window]).mean(0)})
    chex.assert_trees_all_close(omp.master_params(state, params), expected.weights, atol=1e-5)


def test_the_weighted_mean_and_its_statistics():
    seen, _ = calls(
        WEIGHTED, weighing((1, 2), (0, 18), (NAN, 0), (20, 1), (20, 1), (20, 1), (1, 1))
    )
    np.testing.assert_allclose(seen["weight"], [0, 0, -0.1, -0.1, -0.1, -9.1, -9.1], rtol=1e-6)
    np.testing.assert_allclose(seen["window_grad_norm"], [1, 0.1, 0.1, 20, 20, 20, 1], rtol=1e-6)
    assert seen["stepped"] == [False, False, True, False, False, True, False]
    assert seen["clipped"] == [False] * 5 + [True, False]
    assert (set(seen["skipped"]), set(seen["loss_scale"])) == ({False}, {1})


def test_a_weightless_call_neither_hides_a_stall_nor_counts_as_a_skip():
    seen, state = calls(WEIGHTED, weighing((INF, 1), (1, 0), (INF, 1), (NAN, 0)))
    assert seen["skipped"] == [True, False, True, False]
    assert seen["skipped_in_a_row"] == [1, 1, 2, 2]
    assert (set(seen["stepped"]), set(seen["window_grad_norm"])) == ({False}, {0})
    assert omp.keep_if_skipped(state, arr(NAN), arr(3)) == 3


@pytest.mark.parametrize("bad", [-1, NAN, INF])
def test_a_bad_weight_is_refused_or_under_jit_skipped(bad):
    with pytest.raises(ValueError, match="weight must be finite and not negative"):
        apply(WEIGHTED, arr(0), WEIGHTED.init(arr(0)), arr(1), weight=bad)
    seen, _ = calls(WEIGHTED, weighing((5, bad), (1, 1), (3, 1)))
    assert (seen["weight"][-1], seen["skipped_total"][-1], seen["loss_scale"][-1]) == (-2, 1, 1)


def test_weights_are_never_missing_or_ignored_in_silence():
    with pytest.raises(TypeError, match="each call needs its weight"):
        calls(WEIGHTED, [(1, {})])
    with pytest.raises(TypeError, match="weighted=True"):
        calls(omp.mixed_precision(SGD, accumulate=2), weighing((1, 2)))


def test_a_window_closes_early_and_the_next_is_whole():
    each = [(2, True), (1, False), (INF, True), (NAN, True), (3, False), (3, False), (6, False)]
    tx = omp.mixed_precision(SGD, accumulate=3)
    seen, _ = calls(tx, [(grad, dict(close_window=flag)) for grad, flag in each])
    assert seen["weight"] == [-2, -2, -3, -3, -3, -3, -7]
    assert seen["stepped"] == [True, False, True, False, False, False, True]


@pytest.mark.parametrize("grad", [5, INF])
def test_skip_step_leaves_everything_but_the_count_of_skips(grad):
    tx = omp.mixed_precision(
        omp.adamw(0.1), loss_scale=omp.dynamic_loss_scale(4, growth_interval=2)
    )
    _, before = calls(tx, [(1, dict(skip_step=False))])
    seen, after = calls(tx, [(1, dict(skip_step=False)), (grad, dict(skip_step=True))])
    assert_same_bits(after[:2], before[:2])
    assert (seen["skipped"], seen["stepped"]) == ([False, True], [True, False])
    assert (seen["weight"][1], seen["grad_norm"][1]) == (seen["weight"][0], grad)
    assert omp.keep_if_skipped(after, {"mean": arr(1)}, {"mean": arr(2)}) == {"mean": 2}
    assert omp.keep_if_skipped(before, {"mean": arr(1)}, {"mean": arr(2)}) == {"mean": 1}


def test_inner_never_gets_the_arguments_of_a_call_that_overflowed():
    """The window stays open for the next good call. Polyak's step is value / gradient here."""
    tx = omp.mixed_precision(optax.polyak_sgd(9.0), accumulate=2)
    each = [(1, 1.0), (NAN, NAN), (3, 4.0), (1, 1.0), (1, 1.0)]
    seen, _ = calls(tx, [(grad, dict(value=value)) for grad, value in each])
    assert seen["weight"] == [0, 0, -2, -2, -3]


def test_inner_gets_no_argument_of_the_wrappers():
    seen = []

    def spy(grads, state, params, **extra):
        seen.append(set(extra))
        return grads, state

    tx = omp.mixed_precision(optax.GradientTransformationExtraArgs(lambda _: (), spy))
    calls(tx, [(1, dict(value=1.0, skip_step=False, close_window=False))])
    assert seen == [{"value"}]


def test_unscale_gives_true_gradients_in_float32():
    state = omp.mixed_precision(SGD, loss_scale=omp.dynamic_loss_scale(2**20)).init(arr(0))
    grads = {"w": arr([2**-10], jnp.float16), "n": jnp.array(3), "none": None}
    expected = grads | {"w": arr([2**-30], f32)}
    assert_same_bits(jax.jit(omp.unscale)(grads, state), expected)
