"""The autocast on eight devices. `make test` runs this file in a process that has them."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_mp as omp
from tests.helpers import f16, random_tree

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs JAX_NUM_CPU_DEVICES=8")


@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_the_rounding_report_takes_sharded_arguments(kind):
    mesh = jax.make_mesh(
        (8,), ("x",), (AxisType.Explicit if kind == "explicit" else AxisType.Auto,)
    )
    params = random_tree({"large": (16, 16), "small": (16, 16)})
    params = jax.device_put(params | {"large": 2e4 * params["large"]}, NamedSharding(mesh, P()))
    x = jax.device_put(random_tree({"x": (128, 16)})["x"], NamedSharding(mesh, P("x")))

    def model(params, x):
        y = x @ params["large"]
        return y / jnp.linalg.norm(y, axis=1, keepdims=True) @ params["small"]

    if kind == "shard_map":
        model = jax.shard_map(model, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))
    with jax.set_mesh(mesh):
        report = omp.rounding_report(omp.autocast(model, f16), params, x, gradients=True)
    assert report.keep == ["^large$"]
    assert report.error_with_keep < 0.01
    assert report.groups[0].greatest_result == pytest.approx(
        float(abs(x @ params["large"]).max()), 1e-5
    )
