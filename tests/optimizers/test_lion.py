import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mp as omp
from tests.helpers import arr, bf16, distance, random_tree, run, stream, vector

PARAMS = random_tree({"kernel": (70, 70), "bias": (5,)})
GRADIENTS = stream(PARAMS, 40)


def test_matches_optax():
    options = dict(b1=0.8, b2=0.95, weight_decay=0.1, mask={"kernel": True, "bias": False})
    rate = optax.linear_schedule(0.1, 0.01, 40)
    ours, theirs = (
        run(lion(rate, **options), PARAMS, GRADIENTS)[0] for lion in (omp.lion, optax.lion)
    )
    chex.assert_trees_all_close(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("moments", ["bfloat16", "int8", "int8_columns"])
def test_a_compact_momentum_follows_float32_and_carries_over(moments):
    """A sign flips where the blend is within rounding of zero."""
    compact, wide = omp.lion(0.1, moments=moments), omp.lion(0.1)
    params, state = run(compact, PARAMS, GRADIENTS[:20])
    params, _ = run(
        wide, params, GRADIENTS[20:], omp.carry_over(state, params, wide.init(params), params)
    )
    expected, _ = run(optax.lion(0.1), PARAMS, GRADIENTS)
    assert distance(vector(params) - vector(PARAMS), vector(expected) - vector(PARAMS)) < 0.07


def test_with_8_bits_and_no_master_it_takes_just_over_3_bytes():
    tx = omp.mixed_precision(omp.lion(0.1, moments="int8"), master="stochastic")
    report = omp.memory_report(tx, jax.ShapeDtypeStruct((4096, 4096), bf16))
    assert report.bytes_per_parameter == pytest.approx(2 + 1 + 4 / 64, abs=1e-4)


def test_every_argument_of_optaxs_in_its_position():
    ours, theirs = (list(inspect.signature(x).parameters) for x in (omp.lion, optax.lion))
    assert ours[: len(theirs)] == theirs
    assert omp.lion(0.1, 0.9, 0.99, jnp.bfloat16).init(jnp.ones(2))[0].momenta.dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("moments", "least", "most"), [("int8", 0.25, 0.4), ("int8_columns", 0.9, 1.1)]
)
def test_small_gradients_beside_large_columns(moments, least, most):
    """The manual gives the first figure as a limit of `int8`, and `int8_columns` as the remedy."""
    sizes = np.where(np.arange(64) % 32, 1, 1000)
    gradients = list(arr(np.random.default_rng(0).normal(0.3, 1, (300, 64, 64)) * sizes))

    def moved(moments):
        tx = omp.lion(1.0, weight_decay=0.0, moments=moments)
        return run(tx, jnp.zeros((64, 64)), gradients)[0][:, sizes == 1].mean()

    assert least < moved(moments) / moved("float32") < most
