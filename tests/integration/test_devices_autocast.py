"""The autocast on eight devices. `make test` runs this file in a process that has them."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_mp as omp
from tests.helpers import distance, f16, random_tree, rounding_jit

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


@pytest.mark.parametrize(
    "options", [{}, {"products": "float8"}, {"reduce_dtype": "float32"}], ids=str
)
def test_unreduced_gradients_on_an_explicit_mesh(options):
    mesh = jax.make_mesh((8,), ("x",), (AxisType.Explicit,))
    w, x = random_tree({"w": (64, 64), "x": (128, 64)}).values()

    def loss(w, x):
        return jnp.tanh(x @ w / 8).sum()

    expected = jax.grad(loss)(w, x)
    with jax.set_mesh(mesh):
        w, x = jax.device_put(w, P(reduced={"x"})), jax.device_put(x, P("x"))
        parts = jax.jit(jax.grad(omp.autocast(loss, **options)))(w, x)
        assert parts.sharding.spec.unreduced == {"x"}
        actual = jax.jit(lambda parts: jax.reshard(parts, P()))(parts)
    assert distance(actual, expected) < (0.1 if "products" in options else 0.01)


def test_reduce_dtype_adds_the_devices_parts_in_float32():
    """One device has 257, which is 256 in bfloat16, and another has -256."""
    mesh = jax.make_mesh((8,), ("x",), (AxisType.Auto,))
    rows = jnp.zeros((8, 16, 16)).at[0, 0].set(256).at[0, 1].set(1).at[1, 0].set(-256)
    x = jax.device_put(rows.reshape(128, 16), NamedSharding(mesh, P("x")))

    def gradient(reduce_dtype):
        loss = omp.autocast(lambda w, x: (x @ w).sum(), reduce_dtype=reduce_dtype)
        return rounding_jit(jax.grad(loss))(jnp.ones((16, 16)), x)[0, 0]

    assert (gradient(None), gradient(jnp.float32)) == (0, 1)


@pytest.mark.parametrize("rewrite", [lambda fn: fn, lambda fn: omp.blockwise(fn, max_bytes=2**14)])
@pytest.mark.parametrize("options", [{}, {"preserve_dtypes": True}])
def test_a_16_bit_table_that_is_read_on_auto_and_on_explicit_axes(rewrite, options):
    """A lookup with `out_sharding` runs under `auto_axes`, and the head outside it."""
    mesh = jax.make_mesh((8,), ("x",))
    table = jax.device_put(random_tree({"x": (256, 16)}, "bfloat16")["x"], NamedSharding(mesh, P()))
    tokens = jax.device_put(jnp.arange(1024) % 256, NamedSharding(mesh, P("x")))

    def loss(table, tokens):
        logits = table.at[tokens].get(out_sharding=P("x")) @ table.T
        return jax.nn.logsumexp(logits, -1).mean()

    with jax.set_mesh(mesh):
        actual = jax.jit(jax.value_and_grad(omp.autocast(rewrite(loss), **options)))(table, tokens)
        expected = jax.jit(jax.value_and_grad(loss))(table.astype("float32"), tokens)
    assert max(map(distance, actual, expected)) < 0.01
