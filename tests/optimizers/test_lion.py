import chex
import jax
import optax
import pytest

import optax_mp as omp
from tests.helpers import bf16, distance, random_tree, run, stream, vector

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
