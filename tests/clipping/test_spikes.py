import jax
import numpy as np
import pytest

import optax_mp as omp
from tests.helpers import INF, NAN, arr


def clipped(norms, **options):
    tx = omp.clip_spikes(**options)
    return np.asarray(jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(0.0), arr(norms))[1])


@pytest.mark.parametrize("size", [1, 1e-25, 1e25])
def test_follows_the_formula(size):
    norms = np.random.default_rng(0).lognormal(0, 0.3, 200) * size
    norms[[10, 60, 61, 150]] *= 8
    expected, mean, variance = list(norms[:25]), norms[:25].mean(), norms[:25].var()
    for norm in norms[25:]:
        z = (norm - mean) / variance**0.5
        expected.append(mean + 2.5**2 * variance**0.5 / z if z > 2.5 else norm)
        mean = 0.97 * mean + 0.03 * expected[-1]
        variance = 0.97 * variance + 0.03 * (expected[-1] - mean) ** 2
    assert (expected < norms).sum() >= 3
    np.testing.assert_allclose(clipped(norms), expected, rtol=1e-4)


def test_a_steady_norm_leaves_room():
    np.testing.assert_allclose(clipped([1] * 50 + [1.1])[-1], 1.1)


def test_a_lasting_rise_is_accepted():
    result = clipped([1] * 30 + [10] * 60)
    assert (result[30:55] < 1.1).all()
    np.testing.assert_array_equal(result[55:], 10)


def test_zero_and_overflow_leave_no_trace():
    result = clipped([0, 0, 0, 1, NAN, 3, INF, 127], warmup=2)
    np.testing.assert_allclose(result, [0, 0, 0, 1, NAN, 3, INF, 2.05], rtol=1e-6)
