import functools
import itertools
import math
import re
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import optax_mp as omp
from optax_mp._core import progress
from optax_mp._reports.rounding.runs import Runs
from tests.autocast.test_rules import THROUGH
from tests.helpers import arr, assert_same_bits, bf16, distance, f16, random_tree, rounding_jit

X = random_tree({"x": (32, 16)}, seed=1)["x"]


def layers(count, faulty=()):
    """The faulty ones have results beyond float16, which their norm then hides in float32."""
    weights = random_tree({f"{i:02}": (16, 16) for i in range(count)}).values()
    return {"layers": [{"w": w * (5e4 if i in faulty else 0.25)} for i, w in enumerate(weights)]}


def normed(y):
    return y * lax.rsqrt(jnp.mean(y**2))


def network(params, x):
    for layer in params["layers"]:
        x = normed(x @ layer["w"])
    return x


def test_a_sound_model_needs_nothing_and_its_error_is_the_real_one():
    cast, params = omp.autocast(network), layers(3)
    report = omp.rounding_report(cast, params, X)
    assert report.keep == []
    real = distance(rounding_jit(cast)(params, X), network(params, X))
    assert 1e-3 < report.error == pytest.approx(real, rel=0.02)
    (row,) = report.groups
    assert (row.name, row.layers, row.kept, row.share) == ("layers/*/w", 3, 0, 1)
    assert "Nothing to keep" in str(report)


def test_only_the_faulty_layers_are_kept_and_at_any_batch_size():
    params = layers(12, faulty=(1, 10))
    report = omp.rounding_report(omp.autocast(network, f16), params, X)
    assert (report.error, report.keep) == (math.inf, ["^layers/(1|10)/w$"])
    assert report.share_with_keep == pytest.approx(10 / 12)
    assert "2 of 12" in str(report)
    mended = rounding_jit(omp.autocast(network, f16, keep=report.keep))
    assert distance(mended(params, X[:5]), network(params, X[:5])) < 0.01


def test_a_layer_that_is_close_to_overflow_is_kept_with_those_that_do():
    params = layers(3, faulty=(0,))
    params["layers"][2]["w"] *= 1e4
    report = omp.rounding_report(omp.autocast(network, f16), params, X)
    assert report.keep == ["^layers/(0|2)/w$"]


def test_the_patterns_add_to_those_of_the_function():
    cast = omp.autocast(network, f16, keep="layers/0")
    report = omp.rounding_report(cast, layers(3, faulty=(0, 2)), X)
    assert report.keep == ["^layers/2/w$"]
    assert report.error_with_keep < 0.01


def test_the_ranges_are_those_on_paper():
    x = jnp.full((16, 16), 2.0).at[0].set(1e-9)
    report = omp.rounding_report(omp.autocast(jnp.dot, f16), x, 3 * jnp.eye(16))
    (row,) = report.groups
    assert (row.greatest_input, row.greatest_result) == (3, 6)
    assert row.underflow == pytest.approx(16 / (256 + 16 + 256))  # the result is in float32
    (axes,) = report.plot().axes
    assert [x.get_text() for x in axes.get_yticklabels()] == [row.name]
    assert "<table>" in report._repr_html_()


def test_it_finds_the_nearest_code_among_sound_products():
    def quantize(params, x):
        y = 20 + jnp.tanh(jnp.tanh(x @ params["first"]) @ params["second"]) / 4
        codes = params["codes"]
        distances = (y**2).sum(1, keepdims=True) - 2 * y @ codes.T + (codes**2).sum(1)
        return (codes[distances.argmin(1)] - 20) @ params["decoder"]

    params = random_tree({"first": (16, 64), "second": (64, 32), "decoder": (32, 16)})
    params = jax.tree.map(lambda w: w / len(w) ** 0.5, params)
    params["codes"] = 20 + random_tree({"c": (64, 32)}, seed=3)["c"] / 4
    report = omp.rounding_report(omp.autocast(quantize), params, X)
    assert report.error > 0.3
    assert (report.keep, report.groups[0].name) == (["^codes$"], "codes")


NESTS = st.lists(st.sampled_from(list(THROUGH)), max_size=2, unique=True)


@settings(max_examples=8)
@given(st.lists(st.tuples(st.booleans(), NESTS), min_size=2, max_size=4), st.booleans())
def test_it_finds_planted_faults_wherever_they_lie(plan, gradients):
    names, rng = "abcd"[: len(plan)], np.random.default_rng(0)
    faulty = [name for name, (is_faulty, _) in zip(names, plan) if is_faulty]
    rotations = {name: np.linalg.qr(rng.normal(size=(16, 16)))[0] for name in names}
    params = {name: arr(w * (5e4 if name in faulty else 1)) for name, w in rotations.items()}

    def program(params, x):
        for name, (_, nests) in zip(names, plan):
            product = functools.reduce(lambda fn, nest: THROUGH[nest](fn), nests, jnp.dot)
            x = normed(product(x, params[name]))
        return jnp.dot(x, jnp.eye(16), precision="highest")  # so that none of those is the last

    gradients &= not any("loop" in nests for _, nests in plan)  # no reverse mode there
    report = omp.rounding_report(omp.autocast(program, f16), params, X, gradients=gradients)
    assert report.keep == [f"^{name}$" for name in faulty]
    assert report.error_with_keep < 0.01


def test_a_fault_in_a_handwritten_derivative_shows_only_with_gradients():
    @jax.custom_vjp
    def product(x, w):
        return x @ w

    def backward(saved, g):
        return (1e5 * g) @ saved[1].T / 1e5, saved[0].T @ g

    product.defvjp(lambda x, w: (product(x, w), (x, w)), backward)
    cast = omp.autocast(lambda p, x: product(x @ p["sound"], p["odd"]).sum(), f16)
    params = random_tree({"sound": (16, 16), "odd": (16, 16)}, f16)
    assert omp.rounding_report(cast, params, X).keep == []
    report = omp.rounding_report(cast, params, X, gradients=True)
    assert (report.error, report.keep) == (math.inf, ["^odd$"])
    assert report.error_with_keep < 0.01


def test_a_product_without_a_weight_is_named_by_its_scope_or_line():
    def gram(x):
        y = 100 * jnp.cumsum(x, 0)
        return jnp.dot(normed(y.T @ y), jnp.eye(16), precision="highest")

    report = omp.rounding_report(omp.autocast(gram, f16), X)
    assert re.fullmatch(r"test_rounding\.py:\d+", report.groups[0].name)
    assert report.error_with_keep < 1e-6
    scoped = omp.autocast(jax.named_scope("gram")(gram), f16)
    assert omp.rounding_report(scoped, x=X).keep == ["^gram$"]


def test_groups_that_differ_only_in_their_numbers_get_names_of_their_own():
    shapes = [(16, 32), (32, 16)] * 2
    params = {f"Dense_{i}": jnp.ones(shape) / 16 for i, shape in enumerate(shapes)}

    def model(params, x):
        for kernel in params.values():
            x = jnp.tanh(x @ kernel)
        return x

    report = omp.rounding_report(omp.autocast(model), params, jnp.ones((16, 16)))
    assert {x.name: x.layers for x in report.groups} == {"Dense_0, …": 2, "Dense_1, …": 2}


def test_an_nnx_model_is_left_as_it_was():
    rngs = nnx.Rngs(0)
    first, last = nnx.Linear(16, 16, rngs=rngs), nnx.Linear(16, 16, rngs=rngs)
    model = nnx.Sequential(first, nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.1, rngs=rngs), last)
    first.kernel[...] *= 5e4
    before = jax.tree.map(jnp.copy, nnx.state(model, nnx.Not(nnx.RngKey)))
    cast = omp.autocast(lambda model, x: model(x), f16)
    report = omp.rounding_report(cast, model, X, gradients=True)
    assert report.keep == ["^layers/0/kernel$"]
    assert_same_bits(nnx.state(model, nnx.Not(nnx.RngKey)), before)


def test_an_equinox_model_in_float8():
    model = eqx.nn.MLP(64, 64, 64, 1, key=jax.random.key(0))
    x = random_tree({"x": (64, 64)})["x"]
    cast = omp.autocast(lambda model, x: jax.vmap(model)(x), products="float8")
    report = omp.rounding_report(cast, model, x, gradients=True, tolerance=0.1)
    assert report.error > 0.1 > report.error_with_keep
    assert report.keep


def test_a_tolerance_that_cannot_be_reached_is_said():
    def write(cache, x):
        return cache.at[:].set(x @ x.T @ x)

    cast = omp.autocast(write, preserve_dtypes=True)
    report = omp.rounding_report(cast, jnp.zeros_like(X, bf16), X, tolerance=1e-4)
    assert report.error_with_keep > 1e-4
    assert "can't be reached" in str(report)


def test_the_compiles_do_not_grow_with_the_model(caplog):
    def compiles(count):
        params = layers(count, faulty=(1,))
        caplog.clear()
        with jax.log_compiles():
            omp.rounding_report(omp.autocast(network, f16), params, X)
        return caplog.text.count("Finished XLA compilation")

    compiles(2)  # the small helpers
    assert compiles(3) == compiles(12) == 3


def test_long_work_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS", 0.01)
    with progress.Progress("work") as line:
        line.show("the first part")
        while "the first part" not in (shown := capsys.readouterr().err):
            time.sleep(0.01)
    assert shown.startswith("\rwork, ")


DOT = omp.autocast(lambda x: x @ x.T)


@pytest.mark.parametrize(
    ("fn", "x", "options", "message"),
    [
        (jnp.sin, X, {}, "what optax_mp.autocast returned"),
        (jax.jit(DOT), X, {}, "no jit"),
        (omp.keep_float32(jnp.sin), X, {}, "what optax_mp.autocast returned"),
        (DOT, jax.ShapeDtypeStruct(X.shape, X.dtype), {}, "shapes without values"),
        (omp.autocast(jnp.argmax), X, {}, "no floating-point array"),
        (DOT, X.at[0, 0].set(jnp.nan), {}, "result is not finite in float32 either"),
        (omp.autocast(jnp.linalg.norm), 0 * X, {"gradients": True}, "gradient of x is not finite"),
        (omp.autocast(jnp.sin), jnp.arange(3), {"gradients": True}, "weights first"),
        (DOT, X, {"tolerance": 0}, "tolerance must be positive"),
    ],
)
def test_mistakes_get_their_cause_and_remedy(fn, x, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        omp.rounding_report(fn, x, **options)


def cancelling(params, x):
    """Small differences of large terms, which bfloat16 gets wrong by far."""
    return (x + 100) @ (params["w"] - params["w"].mean(0))


CANCELLING = (
    {"w": jax.random.normal(jax.random.key(0), (64, 64))},
    jax.random.normal(jax.random.key(1), (32, 64)),
)


@pytest.mark.parametrize(
    ("fn", "worst"),
    [
        (lambda p, x: jnp.where(jnp.arange(64) < 20, cancelling(p, x), -1e9), "the result"),
        (lambda p, x: cancelling(p, x) + jnp.where(jnp.arange(64) < 20, 0, -1e9), "the result"),
        (lambda p, x: jnp.where(jnp.arange(64) < 20, cancelling(p, x), -jnp.inf), "the result"),
        (lambda p, x: (cancelling(p, x) / 1e4, jnp.float32(4096)), "the result 0"),
        (omp.autocast(cancelling), "the result"),
    ],
)
def test_nothing_large_or_inside_hides_an_error(fn, worst):
    report = omp.rounding_report(omp.autocast(fn), *CANCELLING)
    assert report.error > 0.1
    assert report.worst == worst


def test_only_the_first_scalar_is_the_loss():
    def loss(params, x):
        return 1e-9 * (x @ params["w"]).sum(), {"norm": jnp.linalg.norm(params["w"])}

    report = omp.rounding_report(omp.autocast(loss, jnp.float16), *CANCELLING, gradients=True)
    assert (report.error, report.worst) == (1, "the gradient of w")


def test_a_small_leafs_gradient_is_judged_alone_and_one_that_is_zero_is_not():
    def loss(params, x):
        logits = x @ params["head"] + params["unseen"]
        return (
            jax.nn.log_softmax(logits)[:, 0].sum()
            + (cancelling(params, x)[0] * params["gain"]).sum() / 1e3
        )

    params = CANCELLING[0] | {"gain": jnp.ones(64), "head": jnp.eye(64), "unseen": jnp.ones(())}
    report = omp.rounding_report(omp.autocast(loss), params, CANCELLING[1], gradients=True)
    assert report.worst == "the gradient of gain"
    assert report.error > 0.1 > 0.01 > report.error_with_keep


def test_like_matmuls_without_a_weight_are_kept_apart():
    def fn(params, x):
        h, total = x @ params["identity"], 0
        for offset in (0, 100, 0):
            total += (h + offset) @ (h - h.mean(0))
        return total

    x = jax.random.normal(jax.random.key(0), (64, 64))
    report = omp.rounding_report(omp.autocast(fn), {"identity": jnp.eye(64)}, x)
    assert report.keep == [r"^\#1$"]


def test_an_interrupt_keeps_what_was_found(monkeypatch):
    trial, calls = Runs.error_with_downcast, itertools.count()

    def interrupted(runs, lowered):
        if next(calls) == 1:
            raise KeyboardInterrupt
        return trial(runs, lowered)

    monkeypatch.setattr(Runs, "error_with_downcast", interrupted)
    report = omp.rounding_report(omp.autocast(cancelling), *CANCELLING)
    assert report.interrupted
    assert report.groups[0].error == report.error > 0.1
    assert "interrupted" in str(report)
