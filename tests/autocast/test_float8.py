import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_mp as omp
from optax_mp._autocast import float8
from tests.helpers import INF, NAN, bf16, distance, random_tree

LARGE = tuple(random_tree({"input": (2, 32, 64), "kernel": (64, 4, 32)}).values())
IN_FLOAT8 = omp.autocast(lambda x, w: jnp.einsum("btd,dhk->bthk", x, w), products="float8")


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_float8_products_scale_themselves(size):
    x, w = LARGE[0] * size, LARGE[1]
    actual, expected = (jax.vjp(fn, x, w) for fn in (IN_FLOAT8, IN_FLOAT8.__wrapped__))
    assert 0.01 < distance(actual[0], expected[0]) < 0.05
    for ours, theirs in zip(actual[1](expected[0]), expected[1](expected[0])):
        assert distance(ours, theirs) < 0.08


def test_float8_operands_zeros_and_overflows():
    x, w = LARGE
    report = omp.precision_report(jax.grad(lambda *a: IN_FLOAT8(*a).sum(), (0, 1)), x, w)
    e4, e5 = "float8_e4m3fn", "float8_e5m2"
    assert [p.dtypes[:2] for p in report.products] == [(e4, e4), (e5, e4), (e4, e5)]
    assert omp.precision_report(IN_FLOAT8, x[:1], w).share(bf16) == 1
    assert not IN_FLOAT8(0 * x, w).any()
    for bad in (INF, NAN):
        assert not np.isfinite(IN_FLOAT8(x.at[0, 0, 0].set(bad), w)).all()


@pytest.mark.parametrize("bad", [INF, NAN])
def test_the_scale_itself_carries_an_overflow(bad):
    """A GPU's cast to float8 saturates, so the values alone could hide it."""
    assert not np.isfinite(float8._scaled(jnp.array([1, bad]), jnp.float8_e4m3fn).unit)


@pytest.mark.parametrize(("side", "share"), [(48, 1), (64, 0), (72, 1), (80, 0)])
def test_a_side_below_64_or_no_multiple_of_16_stays_in_16_bits(side, share):
    dot = omp.autocast(jnp.dot, products="float8")
    assert (
        omp.precision_report(dot, jnp.ones((64, side)), jnp.ones((side, 64))).share(bf16) == share
    )


def test_a_large_matmul_with_batch_axes_stays_in_16_bits():
    x = jnp.ones((2, 64, 64))
    batched = omp.autocast(jnp.matmul, products="float8")
    assert omp.precision_report(batched, x, x).share(bf16) == 1
    chex.assert_trees_all_equal(batched(x, x), 64 * x)


def test_derivatives_that_float8_lacks_are_refused():
    x, w = LARGE
    gradient = jax.grad(lambda x: jnp.tanh(IN_FLOAT8(x, w)).sum())
    with pytest.raises(TypeError, match=r"no second derivatives.*without that option"):
        jax.grad(lambda x: gradient(x).sum())(x)
    with pytest.raises(TypeError, match="no second derivatives"):
        jax.jvp(gradient, (x,), (x,))


def test_a_symbolic_batch_size():
    x, w = LARGE
    gradient = jax.jit(jax.grad(lambda x, w: jnp.sin(IN_FLOAT8(x, w) / 8).sum(), 1))
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 32, 64"), x.dtype)
    exported = jax.export.export(gradient)(any_batch, w)
    assert "f8E4M3FN" in exported.mlir_module()
    assert distance(exported.call(x, w), gradient(x, w)) < 1e-6


def test_a_later_token_changes_an_earlier_one_only_through_the_shared_scale():
    """The scale is a power of two, so only values that it pushes below float8's range change."""
    x, w = LARGE

    def change(factor):
        return distance(IN_FLOAT8(x.at[:, -1].multiply(factor), w)[:, :-1], IN_FLOAT8(x, w)[:, :-1])

    assert change(100) < 0.003
    assert change(1e5) > 0.1
