"""With 8-bit moments, the weights follow the path that optax's float32 Adam takes."""

import numpy as np
import optax
import pytest

import optax_mp as omp
from optax_mp._formats import quantization
from tests.helpers import INF, NAN, arr, distance, once, scanned

OURS, THEIRS = omp.scale_by_adam(moments="int8", pack_below=100), optax.scale_by_adam()


def updates(tx, gradients):
    return scanned(tx, gradients)[1]


def noisy(shape=(2, 100), steps=3000):
    rng = np.random.default_rng(0)
    return rng.normal(size=(steps, *shape)) + 0.3 * rng.normal(size=shape)


def assert_close_paths(gradients, tolerance, since=0):
    ours, theirs = (np.asarray(updates(tx, arr(gradients)))[since:] for tx in (OURS, THEIRS))
    assert distance(ours.sum(0), theirs.sum(0)) < tolerance
    assert np.abs(ours).max() < 1.3 * np.abs(theirs).max()


@pytest.mark.parametrize("size", [1e-30, 1e-12, 1e-6, 1, 1e6, 1e16])
def test_any_magnitude(size):
    assert_close_paths(noisy() * size, 0.03)


@pytest.mark.parametrize("shape", [(), (70,), (50, 3), (3, 4, 40)])
def test_any_shape(shape):
    assert_close_paths(noisy(shape, 300), 0.03)


@pytest.mark.parametrize("factor", [1e2, 1e4])
def test_an_outlier_in_each_group(factor):
    gradients = noisy()
    gradients[..., ::64] *= factor
    assert_close_paths(gradients, 0.1)


def test_after_large_gradients_have_died_down():
    gradients = noisy(steps=9000)
    gradients[:100, :, ::2] *= 100
    assert_close_paths(gradients, 0.1, since=6000)


def test_a_square_beyond_float32_spares_its_group():
    result, _ = once(OURS, arr([1e30, 0, -1e25]))
    np.testing.assert_allclose(result, [1, 0, -1], rtol=0.05)


@pytest.mark.parametrize("bad", [INF, NAN])
@pytest.mark.parametrize("tx", [OURS, omp.scale_by_muon(moments="int8", nesterov=False)])
def test_an_overflow_is_not_hidden(tx, bad):
    assert not np.isfinite(np.asarray(updates(tx, arr([[bad, 1], [1, 1]])))[:, 0]).any()


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_muons_momentum(size):
    gradients = arr(noisy((16, 70), 200) * size)
    ours, exact = (
        updates(omp.scale_by_muon(moments=m), gradients).sum(0) for m in ("int8", "float32")
    )
    assert distance(ours, exact) < 0.02


def rms_steps(tx, sizes):
    """Each element's, over the last 200 of 5000 steps."""
    gradients = arr(np.random.default_rng(1).normal(size=(5000, *sizes.shape)) * sizes)
    return np.sqrt(np.mean(np.square(updates(tx, gradients)[-200:]), 0))


@pytest.mark.parametrize(
    ("moments", "kind", "within"),
    [
        ("int8", "equal", 0.02),
        ("int8", "spread", 0.1),
        ("int8", "one tiny", 0.11),
        ("bfloat16", "spread", 0.05),
    ],
)
def test_the_drift_of_eight_in_ten_elements(moments, kind, within):
    sizes = (
        100 ** np.random.default_rng(0).random((16, 64)) if kind == "spread" else np.ones((16, 64))
    )
    sizes[:, 0] *= 1e-7 if kind == "one tiny" else 1
    ratios = rms_steps(omp.scale_by_adam(moments=moments), sizes) / rms_steps(THEIRS, sizes)
    np.testing.assert_allclose(np.percentile(ratios, [10, 90]), 1, atol=within)
    assert ratios.max() < 1.4


def test_many_small_elements_keep_their_steps_and_a_late_one_starts_whole():
    gradients = noisy((64,), 300) * np.where(np.arange(64) < 8, 1e-4, 1)
    gradients[:200, -1] = 0
    ours, theirs = (np.abs(updates(tx, arr(gradients))) for tx in (OURS, THEIRS))
    np.testing.assert_allclose(ours[:, :8].mean(0), theirs[:, :8].mean(0), rtol=0.15)
    np.testing.assert_allclose(ours[200, -1], theirs[200, -1], rtol=0.1)


@pytest.mark.parametrize("shape", [(70,), (3, 70), (130, 3), (64, 2, 5)])
def test_groups_down_the_columns(shape):
    gradients, tx = arr(noisy(shape, 300)), omp.scale_by_adam(moments="int8_columns", pack_below=0)
    assert distance(updates(tx, gradients).sum(0), updates(THEIRS, gradients).sum(0)) < 0.03
    grid = optax.tree.get(tx.init(gradients[0]), "first_scale")
    assert (
        grid.shape == {(70,): (2,), (3, 70): (3, 2), (130, 3): (3, 3), (64, 2, 5): (1, 2, 5)}[shape]
    )


@pytest.mark.parametrize("level", [-127, -126.75, -0.001, 0, 0.3, 5, 126.999, 127])
def test_a_level_is_rounded_to_a_neighbour_without_bias(level):
    x = np.full(2**18, level, np.float32)
    stored = np.asarray(quantization.encode_signed(lambda x: x, x, np.float32(1), np.uint32(7)))
    assert set(stored.tolist()) == {np.floor(level), np.ceil(level)}
    assert stored.mean() == pytest.approx(level, abs=2e-5)
