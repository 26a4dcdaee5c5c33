import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import optax_mp as omp
from tests.helpers import arr, bf16, distance, f16, f32, random_tree, rounding_jit

W, X = random_tree({"x": (20, 16), "w": (16, 16)}).values()
W = W / 4


def rounded(x, dtype):
    return np.asarray(x).astype(dtype).astype(np.float64)


def shares(fn, *args):
    """Of float32 arithmetic, in the function and with its derivative."""
    grad = jax.grad(lambda *args: fn(*args).sum(), range(len(args)))
    return tuple(omp.precision_report(f, *args).share(f32) for f in (fn, grad))


@pytest.mark.parametrize("dtype", [bf16, f16])
def test_only_a_product_rounds(dtype):
    mask = np.finfo(np.float32).min

    def fn(x, w):
        y = jnp.where(jnp.arange(16) < 6, x @ w, mask) + jnp.arange(1000.0, 1016.0) * 1.001
        return jnp.dot(y, jnp.eye(16), precision="highest")  # so that the first is a layer

    product = rounded((rounded(X, dtype) @ rounded(W, dtype)), dtype)
    expected = np.where(np.arange(16) < 6, product, mask) + np.arange(1000, 1016) * 1.001
    for cast in (omp.autocast(fn, dtype), rounding_jit(omp.autocast(fn, dtype))):
        assert cast(X, W).dtype == f32
        np.testing.assert_allclose(cast(X, W), expected, rtol=2e-7)


def test_a_long_product_sums_in_float32_and_so_do_a_scans_gradients():
    ones = jnp.ones(4096, bf16)
    assert omp.autocast(jnp.dot, lower=".*")(ones, ones) == 4096

    def repeated(w):
        return lax.scan(lambda total, _: (total + w @ jnp.ones(1), None), 0.0, length=4096)[0]

    assert jax.grad(omp.autocast(repeated, lower=".*"))(ones[:1]) == 4096


def test_the_gradients_of_a_values_many_readers_are_summed_in_float32():
    read_often = omp.autocast(lambda w: sum(w for _ in range(320)))
    assert jax.grad(read_often)(arr(1, bf16)) == 320  # a sum in bfloat16 stops at 256


@pytest.mark.parametrize("dtype", [bf16, f16])
def test_a_lookup_sums_its_gradient_in_float32_and_fills_in_float32(dtype):
    table, tokens = jnp.ones((2, 1), dtype), jnp.zeros(4096, int)
    lookup = omp.autocast(lambda table, tokens: table[tokens], dtype)
    for fn in (lookup, jax.vmap(lookup, (None, 0))):
        assert jax.grad(lambda table, fn=fn: fn(table, tokens).sum())(table)[0] == 4096
    assert re.search(r"16\[4096,1\] = gather", str(jax.make_jaxpr(lookup)(table, tokens)))
    beyond = omp.autocast(lambda x: x.at[jnp.array([9])].get(mode="fill", fill_value=-1e30), dtype)
    assert beyond(table) == np.float32(-1e30)


def test_a_ragged_product_is_lowered_and_reported():
    def experts(x, w):
        return lax.ragged_dot(x, jnp.stack([w, -w]), jnp.array([5, 15]))

    check_against_float32(experts, [f16, bf16])
    report = omp.precision_report(jax.grad(lambda *a: experts(*a).sum(), (0, 1)), X, W)
    assert [p.operations for p in report.products] == [2 * 20 * 16 * 16] * 3


def test_a_kept_product_has_the_users_line():
    report = omp.precision_report(lambda: omp.keep_float32(jnp.dot)(X, W))
    assert "test_autocast.py" in report.products[0].source


def test_16_bit_arguments_stand_for_float32_ones():
    def rms_norm(x, w):
        return ((x @ w) * lax.rsqrt(jnp.mean((x @ w) ** 2))).sum()

    x, w = arr([300] + [0] * 15, f16), jnp.eye(16, dtype=f16)
    assert rms_norm(x, w) == 0
    value, grads = jax.value_and_grad(omp.autocast(rms_norm, f16), (0, 1))(x, w.astype(f32))
    assert (value, value.dtype) == (pytest.approx(4), f32)
    assert [g.dtype for g in grads] == [f16, f32]


@pytest.mark.parametrize(
    "product",
    [
        functools.partial(jnp.dot, precision="highest"),
        functools.partial(jnp.dot, precision="high"),
        functools.partial(jnp.dot, precision="tensorfloat32"),
        functools.partial(jnp.dot, precision="F32_F32_F32"),
        omp.keep_float32(jnp.dot),
        omp.autocast(jnp.dot, f32),
        omp.autocast(jnp.dot, keep=".*"),
        omp.keep_float32(jax.jit(jax.checkpoint(jnp.dot))),
        lambda x, w: (x.astype(f16) @ w.astype(f16)).astype(f32),
        lambda x, w: (x.astype(int) @ w.astype(int)) + (x @ (1j * w)).imag,
    ],
)
def test_the_users_word_stands(product):
    def loss(w, x):
        return jnp.tanh(product(x, w)).sum()

    expected = jax.value_and_grad(loss)(W, X)
    for fn in (
        jax.value_and_grad(omp.autocast(loss)),
        omp.autocast(jax.value_and_grad(loss)),
        jax.value_and_grad(omp.autocast(omp.autocast(loss))),
    ):
        chex.assert_trees_all_close(fn(W, X), expected, rtol=1e-5, atol=1e-6)


def test_float64_is_untouched():
    with jax.enable_x64():
        x = jnp.full((16, 16), 1 + 1e-12, jnp.float64)
        assert (omp.autocast(jnp.dot)(x, x) == x @ x).all()


def layer(x, w):
    return jnp.tanh(x @ w)


def with_jvp(fn):
    """Its rule doubles the derivative, which shows whether it is kept."""
    custom = jax.custom_jvp(fn)
    custom.defjvp(lambda p, t: (custom(*p), 2 * jax.jvp(fn, p, t)[1]))
    return custom


def with_vjp(fn):
    custom = jax.custom_vjp(fn)
    custom.defvjp(lambda *p: (fn(*p), p), lambda p, g: jax.vjp(fn, *p)[1](3 * g))
    return custom


def shard_mapped(fn):
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))


NESTS = {
    "jit": jax.jit,
    "checkpoint": lambda fn: jax.checkpoint(fn, policy=jax.checkpoint_policies.dots_saveable),
    "scan": lambda fn: (
        lambda x, w: lax.scan(lambda x, w: (fn(x, w), x @ w), x, jnp.stack([w, -w]))[1][1]
    ),
    "loop": lambda fn: lambda x, w: lax.fori_loop(0, 2, lambda _, x: fn(x, w), x),
    "cond": lambda fn: lambda x, w: lax.cond(w[0, 0] < 9, fn, lambda x, w: x, x, w),
    "vmap": lambda fn: lambda x, w: jax.vmap(fn, (0, None))(x[None], w)[0],
    "twice": lambda fn: lambda x, w: fn(x, w) + layer(x, w.T),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
}


def value_and_grads(fn):
    grad = jax.grad(lambda *args: fn(*args).sum(), (0, 1))
    return rounding_jit(lambda *args: (fn(*args), grad(*args)))(X, W)


def check_against_float32(fn, dtypes):
    expected = value_and_grads(fn)
    for dtype in dtypes:
        actual = value_and_grads(omp.autocast(fn, dtype))
        assert distance(actual, expected) < {f32: 1e-6, f16: 8e-3, bf16: 6e-2}[dtype]
    assert shares(omp.autocast(fn), X, W) == (0, 0)


@pytest.mark.parametrize("nest", [*NESTS.values(), shard_mapped], ids=[*NESTS, "shard_map"])
def test_it_goes_through_on_either_side(nest):
    check_against_float32(nest(layer), [f16])
    assert shares(nest(omp.autocast(layer)), X, W)[1] < (
        0.7 if nest in (NESTS["scan"], NESTS["twice"]) else 1e-9
    )
    inside = omp.autocast(jax.grad(lambda w, x: (nest(layer)(x, w) ** 2).sum()))
    assert omp.precision_report(inside, W, X).share(f32) == 0


@settings(max_examples=10)
@given(st.lists(st.sampled_from(list(NESTS)), min_size=2, max_size=4), st.sampled_from([f16, bf16]))
def test_random_nests(names, dtype):
    if "custom_vjp" in names:  # no forward derivative goes through it
        names = sorted(names, key=lambda name: name == "custom_vjp")
    check_against_float32(
        functools.reduce(lambda fn, name: NESTS[name](fn), names, layer), [f32, dtype]
    )


def test_a_while_loop_with_its_forward_derivative():
    def fn(x, w):
        return lax.while_loop(
            lambda c: c[0] + 0 * (c[1] @ w).sum() < 2, lambda c: (c[0] + 1, layer(c[1], w)), (0, x)
        )[1]

    actual, expected = (jax.jvp(f, (X, W), (X, W)) for f in (omp.autocast(fn, f16), fn))
    assert 1e-5 < distance(actual, expected) < 3e-3
    assert omp.precision_report(omp.autocast(fn), X, W).share(f32) == 0


def test_stacked_weights_enter_a_scan_without_a_float32_copy():
    fn = omp.autocast(
        lambda x, ws: lax.scan(jax.checkpoint(lambda x, w: (layer(x, w), None)), x, ws)[0].sum()
    )
    text = jax.jit(jax.grad(fn, 1)).lower(X, jnp.ones((5, 16, 16), bf16)).as_text()
    assert "5x16x16xbf16" in text
    assert "5x16x16xf32" not in text


def test_a_checkpoints_policy_is_kept():
    def products(policy):
        fn = omp.autocast(jax.checkpoint(lambda w: layer(layer(X, w), w).sum(), policy=policy))
        return len(omp.precision_report(jax.grad(fn), W).products)

    policies = jax.checkpoint_policies
    assert products(policies.nothing_saveable) == products(policies.dots_saveable) + 2


def test_what_it_cannot_enter_stays_float32_and_shows():
    def fn(x, w):
        seen = jax.pure_callback(lambda y: y * (y.dtype == np.float32), jax.typeof(x), x @ w)
        return lax.custom_linear_solve(lambda v: w @ v, (seen @ w)[0], lambda _, v: w.T @ v)

    assert 1e-5 < distance(omp.autocast(fn)(X, W), fn(X, W)) < 1e-2
    report = omp.precision_report(omp.autocast(fn), X, W)
    assert {(x.rule, x.dtypes[0]) for x in report.products} == {
        ("layer", "bfloat16"),
        ("angle or solve", "float32"),
        ("not entered", "float32"),
    }


def test_arguments_and_results_of_any_kind_and_one_trace():
    traces = []

    def fn(params, *, act, train):
        traces.append(train)
        return act(params["w"] @ params["w"]).sum(), {"name": params["name"], "n": params["n"] + 1}

    cast = omp.autocast(fn)
    step = jax.jit(
        jax.grad(
            lambda w: (lambda y, aux: (y, aux["n"]))(
                *cast({"w": w, "name": "a", "n": np.array(1)}, act=jnp.tanh, train=True)
            ),
            has_aux=True,
        )
    )
    assert [step(W)[1], step(W)[1], traces] == [2, 2, [True]]
    assert cast({"w": W, "name": "a", "n": 1}, act=abs, train=False)[1] == {"name": "a", "n": 2}


@pytest.mark.parametrize("weights", [f16, f32])
def test_an_overflow_in_a_product_reaches_the_check(weights):
    tx = omp.mixed_precision(optax.sgd(1.0), loss_scale=omp.dynamic_loss_scale(2**16))
    params, loss = W.astype(weights), omp.autocast(lambda w, x: (x @ w).sum(), f16)
    state = tx.init(params)
    updates, state = tx.update(
        jax.grad(lambda w: omp.scale_gradient(loss(w, X), state))(params), state, params
    )
    assert omp.stats(state)["skipped"]
    assert not updates.any()


def test_bad_arguments():
    for dtype in (jnp.float8_e4m3fn, np.float64):
        with pytest.raises(ValueError, match="products='float8'"):
            omp.autocast(layer, dtype)
    with pytest.raises(TypeError, match="floating dtype"):
        omp.autocast(layer, jnp.int8)
    with pytest.raises(ValueError, match="products must be"):
        omp.autocast(layer, products="int8")
    with pytest.raises(TypeError, match="Pass loss, not"):
        omp.autocast(X)


def test_the_report_worked_out_on_paper():
    def fn(image, kernel, w):
        y = lax.conv(image, kernel, (1, 1), "VALID").reshape(2, 9)
        y = lax.scan(lambda y, _: (y @ w, None), y.astype(f32), length=3)[0].astype(f16)
        return jnp.exp(y * y).sum()

    report = omp.precision_report(
        fn, jnp.ones((1, 3, 4, 4), f16), jnp.ones((2, 3, 2, 2), f16), jnp.ones((9, 9))
    )
    assert [p.operations for p in report.products] == [2 * 18 * 12, 3 * 2 * 18 * 9]
    assert report.share(f32) == pytest.approx(27 / 39)
    assert [risk.kind for risk in report.risks] == ["square", "exponential", "sum"]
    line = fn.__code__.co_firstlineno + 1
    assert f"test_autocast.py:{line}:" in report.products[0].source
    assert (
        f"test_autocast.py:{line}:"
        in omp.precision_report(
            omp.autocast(fn), jnp.ones((1, 3, 4, 4)), jnp.ones((2, 3, 2, 2)), jnp.ones((9, 9))
        )
        .products[0]
        .source
    )
    assert "69.2% of their arithmetic in float32" in str(report)
