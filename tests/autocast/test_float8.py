import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_mp as omp
from optax_mp._autocast import float8
from optax_mp._programs.graph import Call
from optax_mp._programs.jaxprs import dimensions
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
    assert not IN_FLOAT8(0 * x, w).any()
    for bad in (INF, NAN):
        assert not np.isfinite(IN_FLOAT8(x.at[0, 0, 0].set(bad), w)).all()


@pytest.mark.parametrize("bad", [INF, NAN])
def test_the_scale_itself_carries_an_overflow(bad):
    """A GPU's cast to float8 saturates, so the values alone could hide it."""
    assert not np.isfinite(float8._scaled(jnp.array([1, bad]), jnp.float8_e4m3fn).scale)


@pytest.mark.parametrize("side", [48, 72, 511])
def test_a_side_that_is_short_or_too_short_to_pad_stays_in_16_bits_with_a_warning(side):
    dot, x = omp.autocast(jnp.dot, products="float8"), jnp.ones((64, side))
    with pytest.warns(omp.MixedPrecisionWarning, match=f"leaves 100%.*a side of {side},"):
        assert omp.precision_report(dot, x, x.T).share(bf16) == 1


def test_a_large_matmul_with_batch_axes_stays_in_16_bits():
    x = jnp.ones((2, 64, 64))
    batched = omp.autocast(jnp.matmul, products="float8")
    with pytest.warns(omp.MixedPrecisionWarning, match="has batch axes"):
        report, result = omp.precision_report(batched, x, x), batched(x, x)
    assert report.share(bf16) == 1
    chex.assert_trees_all_equal(result, 64 * x)


def layer_loss(w, x):
    return jnp.tanh(x @ w / 8).sum()


def float8_matmuls(fn, *args):
    nodes = Call(jax.make_jaxpr(fn)(*args)).walk()
    matmuls = [x.equation for x in nodes if x.name == "dot_general"]
    assert matmuls
    assert all(x.invars[0].aval.dtype.itemsize == 1 for x in matmuls)
    return matmuls


@pytest.mark.parametrize("tokens", [(1, 64), (1, 80), (1, 513), (4, 2047)])
def test_a_long_side_is_padded_to_a_multiple_of_16(tokens):
    w, x = random_tree({"kernel": (64, 64), "tokens": (*tokens, 64)}).values()
    gradient = jax.grad(omp.autocast(layer_loss, products="float8"), (0, 1))
    assert all(side % 16 == 0 for x in float8_matmuls(gradient, w, x) for side in dimensions(x)[1:])
    assert distance(jax.jit(gradient)(w, x), jax.grad(layer_loss, (0, 1))(w, x)) < 0.08


def test_blocks_are_cut_to_suit_it():
    """30,000 tokens once fell into eight blocks of 3750."""

    def loss(w, x):
        return jnp.tanh(jax.nn.gelu(x @ w) @ w.T).sum()

    shapes = [jax.ShapeDtypeStruct(x, "float32") for x in ((64, 4096), (30_000, 64))]
    gradient = jax.grad(omp.autocast(omp.blockwise(loss, max_bytes=2**26), products="float8"))
    matmuls = float8_matmuls(gradient, *shapes)
    assert max(side for x in matmuls for side in dimensions(x)[1:]) < 30_000


def test_masked_rows_of_any_size_cost_the_others_nothing():
    w, x = random_tree({"kernel": (64, 64), "tokens": (128, 64)}).values()
    is_real = (np.arange(128) < 100)[:, None]

    def loss(w, x):
        return jnp.where(is_real, jnp.tanh(jnp.where(is_real, x, -1e9) @ w / 8), 0).sum()

    gradients = (jax.grad(fn, (0, 1))(w, x) for fn in (omp.autocast(loss, products="float8"), loss))
    for actual, expected in zip(*gradients):
        assert distance(actual, expected) < 0.08


@pytest.mark.parametrize("tokens", [16384, 16400])
def test_sums_of_more_than_16384_terms_are_exact(tokens):
    w, x = (jax.ShapeDtypeStruct((rows, 64), "float32") for rows in (64, tokens))
    gradient = jax.grad(omp.autocast(layer_loss, products="float8"), (0, 1))
    matmuls = float8_matmuls(gradient, w, x)
    exact = [dimensions(x).terms for x in matmuls if "HIGHEST" in str(x.params["precision"])]
    assert exact == [tokens] * (tokens > 16384)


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


def test_a_later_token_never_changes_an_earlier_one():
    x, w = LARGE
    changed = x.at[:, -1].multiply(1e5)
    chex.assert_trees_all_equal(IN_FLOAT8(changed, w)[:, :-1], IN_FLOAT8(x, w)[:, :-1])
