"""`train_step` in Flax's loops, on eight devices."""

import chex
import jax
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_mp as omp
from tests.helpers import f32
from tests.train_step import digits
from tests.train_step.test_loops import arrays, nnx_objects, nnx_run

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs JAX_NUM_CPU_DEVICES=8")
TX = omp.mixed_precision(optax.sgd(0.05, 0.9), accumulate=2)


def sharded(tree, axis):
    """Along that axis wherever it divides, statistics too."""
    mesh = jax.make_mesh((8,), ("devices",), axis_types=(AxisType.Auto,))

    def placed(x):
        shape, spec = getattr(x, "shape", ()), []
        if shape and shape[axis] % 8 == 0:
            spec = [None] * (axis % len(shape)) + ["devices"]
        return jax.device_put(x, NamedSharding(mesh, P(*spec)))

    return jax.tree.map(placed, tree)


def shardings(tree):
    return [x.sharding for x in jax.tree.leaves(tree)]


def test_nnx():
    ours, alone, data = nnx_objects(TX), nnx_objects(TX), digits.batches(4)
    nnx.update(ours, sharded(nnx.state(ours), -1))
    step, before = (
        omp.train_step(digits.nnx_loss, has_aux=True, dtype=f32),
        shardings(nnx.state(ours)),
    )
    actual = nnx_run(step, ours, sharded(data, 0))
    assert shardings(actual) == before
    chex.assert_trees_all_close(arrays(actual), arrays(nnx_run(step, alone, data)), atol=1e-4)


def test_linen():
    ours, data = sharded(digits.linen_state(TX), -1), digits.batches(4)
    step, before = (
        omp.train_step(digits.linen_loss, mutable="batch_stats", dtype=f32),
        shardings(ours),
    )
    actual = digits.linen_run(step, ours, sharded(data, 0))
    assert shardings(actual) == before
    expected = digits.linen_run(step, digits.linen_state(TX), data)
    chex.assert_trees_all_close(arrays(actual), arrays(expected), atol=1e-4)
