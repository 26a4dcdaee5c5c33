import jax
import numpy as np
import optax
import pytest

import optax_mp as omp
from tests.helpers import INF, NAN, arr, f16, f32, once, run

ONE = arr([1])


def scales(tx, gradients):
    state, seen = tx.init(ONE), []
    for grad in gradients:
        _, state = run(tx, ONE, [arr([grad])], state)
        seen.append(float(omp.stats(state)["loss_scale"]))
    return seen


@pytest.fixture(params=["link", "wrapper"])
def sgd_with(request):
    if request.param == "link":
        return lambda scaler: optax.chain(scaler, optax.sgd(0.1))
    return lambda scaler: omp.mixed_precision(optax.sgd(0.1), loss_scale=scaler)


def overflows(stats, suffix=""):
    """Behind a link, optax's SGD can't skip, and `stats` says so by another name."""
    return stats[("overflowed" if "overflowed" in stats else "skipped") + suffix]


def test_static_scale_only_divides():
    updates, _ = once(omp.static_loss_scale(2.0**20), arr([2**-24, INF], f16))
    np.testing.assert_array_equal(updates, [2.0**-44, INF])


def test_grows_on_the_third_clean_step_in_a_row(sgd_with):
    tx = sgd_with(omp.dynamic_loss_scale(8, growth_interval=3))
    assert scales(tx, [1, 1, 1, 1, INF, 1, 1, 1]) == [8, 8, 16, 16, 8, 8, 8, 16]


def test_hysteresis_counts_since_the_last_growth(sgd_with):
    tx = sgd_with(omp.dynamic_loss_scale(8, growth_interval=2, hysteresis=2))
    assert scales(tx, [INF, 1, INF, NAN, 1, 1, INF, INF]) == [8, 8, 4, 2, 2, 4, 4, 2]


def test_divides_by_the_old_scale(sgd_with):
    tx = sgd_with(omp.dynamic_loss_scale(8, growth_interval=1))
    np.testing.assert_allclose(run(tx, ONE, [arr([8])])[0], 0.9)


def test_stops_at_max_scale(sgd_with):
    assert scales(sgd_with(omp.dynamic_loss_scale(growth_interval=1)), [0] * 200)[-1] == 2**24


@pytest.mark.parametrize("floor", [1, 2**-4])
def test_stops_at_min_scale_and_recovers(sgd_with, floor):
    tx = sgd_with(omp.dynamic_loss_scale(min_scale=floor))
    weights, state = run(tx, ONE, [arr([NAN])] * 170 + [arr([floor])])
    np.testing.assert_allclose(weights, 0.9)
    stats = omp.stats(state)
    assert (stats["loss_scale"], overflows(stats, "_total"), stats["skipped_in_a_row"]) == (
        floor,
        170,
        0,
    )


def test_found_overflow_counts_in_addition(sgd_with):
    tx = sgd_with(omp.dynamic_loss_scale(8))
    for grad, flag, skipped in [(1, True, True), (INF, False, True), (1, False, False)]:
        updates, state = jax.jit(tx.update)(arr([grad]), tx.init(ONE), ONE, found_overflow=flag)
        assert (overflows(omp.stats(state)), updates == 0) == (skipped, skipped)
        assert omp.stats(state)["loss_scale"] == (4 if skipped else 8)


def test_nan_fills_every_floating_leaf():
    updates, _ = once(omp.dynamic_loss_scale(on_overflow="nan"), [arr([INF, 1]), arr([1], f16)])
    assert all(np.isnan(x).all() for x in updates)


def test_an_injected_static_scale_holds_from_the_next_loss():
    tx = optax.inject_hyperparams(omp.static_loss_scale)(4.0)
    updates, state = tx.update(ONE, optax.tree.set(tx.init(ONE), scale=arr(8)), ONE)
    assert (updates, omp.scale_loss(1.0, state)) == (0.25, 8)


@pytest.mark.parametrize(
    ("tx", "scale"),
    [
        (optax.adam(0.1), 1),
        (optax.identity(), 1),
        (omp.mixed_precision(optax.sgd(0.1)), 1),
        (optax.chain(omp.dynamic_loss_scale(), optax.identity()), 2**16),
        (optax.partition({"all": omp.static_loss_scale(4)}, lambda _: "all"), 4),
        (
            omp.mixed_precision(
                optax.sgd(0.1), loss_scale=optax.inject_hyperparams(omp.dynamic_loss_scale)(8)
            ),
            8,
        ),
    ],
)
def test_the_scale_is_found_anywhere(tx, scale):
    state = tx.init(ONE)
    scaled = omp.scale_loss(arr(3, f16), state)
    assert (scaled, scaled.dtype) == (3 * scale, f32)
    assert jax.value_and_grad(omp.scale_gradient)(arr(1e38), state) == (arr(1e38), scale)
