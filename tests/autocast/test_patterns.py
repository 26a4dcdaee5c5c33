"""`keep`, `lower`, and the names that they search."""

import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax

import optax_mp as omp
from tests.autocast.test_autocast import W, X, layer, with_jvp, with_vjp
from tests.autocast.test_rules import handwritten, rules
from tests.helpers import bf16, distance, f32

PARAMS = {"blocks": {"up": jnp.stack([W, W]), "down": jnp.stack([W, -W])}, "head": W.astype(bf16)}


def model(params, x):
    def block(x, w):
        with jax.named_scope("mlp"):
            hidden = jax.jit(layer)(x, w["up"].T)
        return hidden @ w["down"].reshape(4, 4, 16).reshape(16, 16), None

    x, _ = lax.scan(jax.checkpoint(block), x, params["blocks"])
    return jax.nn.softmax(x @ params["head"].astype(f32))


HEAD_LINE = f"test_patterns.py:{model.__code__.co_firstlineno + 7}"


def test_the_report_has_each_products_names_and_rule():
    report = omp.precision_report(omp.autocast(model), PARAMS, X)
    assert [(x.weight, x.scope, x.rule) for x in report.products] == [
        ("blocks/up", "mlp", "layer"),
        ("blocks/down", "", "layer"),
        ("head", "", "softmax or top-k"),
    ]
    assert report.products[2].line == HEAD_LINE
    assert re.search(rf"{HEAD_LINE} +head +product .* softmax or top-k +20.0%", str(report))
    assert (report.products[2].kind, report.products[2].operations) == ("product", 2 * 20 * 16 * 16)


@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        ("^blocks/up$", [0]),
        ("mlp", [0]),
        (HEAD_LINE, [2]),
        (["down", re.compile("HEAD", re.I)], [1, 2]),
        (lambda name: name.startswith("blocks"), [0, 1]),
        ([], []),
    ],
)
def test_keep_searches_each_name(keep, kept):
    found = rules(model, PARAMS, X, keep=keep)
    assert [index for index, rule in enumerate(found) if rule == "keep"] == kept


def test_what_wins_over_lower():
    def fn(x, w):
        kept = omp.keep_float32(jnp.dot)(x, w), jnp.dot(x, w, precision="highest")
        with jax.named_scope("special"):
            special = x @ w
        return kept, special, (x[:, :2] @ w[:2]), (x @ w).max()

    expected = ["keep_float32", "as written", "keep", "lower", "lower"]
    assert rules(fn, X, W, keep="special", lower=".*") == expected


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(16, name="router")(nn.Dense(16)(x))


class Nnx(nnx.Module):
    def __init__(self):
        self.first, self.router = (nnx.Linear(16, 16, rngs=nnx.Rngs(0)) for _ in range(2))

    def __call__(self, x):
        return self.router(self.first(x))


def test_each_frameworks_own_names():
    variables, second = Linen().init(jax.random.key(0), X), ["layer", "keep"]
    assert rules(Linen().apply, variables, X, keep="^params/router/kernel$") == second
    frozen = omp.cast(variables, jnp.bfloat16)
    assert rules(lambda x: Linen().apply(frozen, x), X, keep="Linen/router") == second
    assert rules(Nnx(), X, keep="^router/kernel$") == second
    assert rules(lambda x, net: net(x), X, Nnx(), keep="^router/kernel$") == second
    mlp = eqx.nn.MLP(16, 16, 16, 1, key=jax.random.key(0))
    assert rules(mlp, X[0], keep="^layers/0/weight$") == ["keep", "last"]
    assert omp.precision_report(mlp, X[0]).products[0].weight == "layers/0/weight"


def test_a_bare_array_has_its_parameters_name():
    def fn(x, kernel, *more, head):
        return x @ kernel @ more[0] @ head

    report = omp.precision_report(omp.autocast(fn), X, W, W, head=W)
    assert [x.weight for x in report.products] == ["kernel", "args/2", "head"]


@pytest.mark.parametrize("product", [with_jvp(jnp.dot), with_vjp(jnp.dot), handwritten])
def test_a_kept_weight_is_kept_in_its_custom_derivative(product):
    def loss(params):
        return jnp.sin(jax.jit(product)(X, params["kernel"])).sum()

    params = {"kernel": W}
    assert (
        distance(*(jax.grad(f)(params) for f in (omp.autocast(loss, keep="kernel"), loss))) < 1e-6
    )


def test_a_scope_that_only_contains_the_word_is_not_kept():
    assert rules(jax.named_scope("do_not_keep_float32_here")(jnp.dot), X, W) == ["last"]


@pytest.mark.parametrize("argument", ["keep", "lower"])
def test_a_pattern_that_matches_nothing_is_refused_with_the_nearest_names(argument):
    cast = omp.autocast(model, **{argument: ["head", "dwon"]})
    with pytest.raises(ValueError, match=rf"{argument}.*'dwon'.*\['blocks/down'"):
        jax.eval_shape(cast, PARAMS, X)


@pytest.mark.parametrize(
    "weight",
    [
        lambda p: p["gain"] * p["kernel"] / jnp.linalg.norm(p["kernel"], axis=0),
        lambda p: p["kernel"].astype(jnp.int8) * p["gain"],
    ],
)
def test_a_computed_weight_is_named_by_its_array(weight):
    params = {"gain": jnp.ones(16), "kernel": W}
    report = omp.precision_report(lambda p, x: x @ weight(p), params, X)
    assert report.products[0].weight == "kernel"


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.checkpoint])
def test_a_kept_layers_derivatives_follow_it_and_no_other_layers(wrap):
    def loss(params, x):
        for w in params.values():
            x = wrap(lambda x, w: jnp.tanh(x @ w))(x, w)
        return x.sum()

    params = {f"layer_{i:02}": W for i in range(12)}
    cast = omp.autocast(jax.grad(loss, (0, 1)), keep="layer_03")
    assert omp.precision_report(cast, params, X).share(jnp.float32) == pytest.approx(1 / 12)


@pytest.mark.parametrize("argument", ["keep", "lower"])
@pytest.mark.parametrize("pattern", ["*head", ["head", "("], 3, True, b"head", [None]])
def test_what_is_no_pattern_is_refused_at_once(argument, pattern):
    with pytest.raises(ValueError, match=f"{argument} has .* no regular expression.*re.escape"):
        omp.autocast(model, **{argument: pattern})
