"""Matmuls that are no layer, as people write them, against their float32 results."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import optax_mp as omp
from tests.autocast.test_rules import exact, rules
from tests.helpers import arr, assert_same_bits, bf16, distance, f16, f32, rounding_jit

pytestmark = pytest.mark.filterwarnings("ignore:autocast leaves")


def normal(*shape):
    return arr(np.random.default_rng(shape).normal(size=shape))


def lookup(schedule):
    return lax.rsqrt(1 - jax.nn.one_hot(jnp.arange(64), 1000) @ schedule)


def spectrum(x):
    angles = 2 * np.pi * np.outer(range(256), range(129)) / 256
    return jnp.log((x @ np.float32(np.cos(angles))) ** 2 + (x @ np.float32(np.sin(angles))) ** 2)


def stem(pixels, kernel):
    return lax.conv(pixels, kernel - kernel.mean((1, 2, 3), keepdims=True), (1, 1), "VALID")


SCHEDULE = arr(np.cumprod(1 - np.linspace(1e-4, 0.02, 1000)))
TONE = arr(np.sin(np.pi * np.arange(256) / 8) + 1e-3 * np.asarray(normal(32, 256)))
UNROUNDED = {
    "a lookup": (lookup, SCHEDULE),
    "a lookup of rows": (lookup, jnp.tile(SCHEDULE[:, None], 32)),
    "a count": (lambda ones: jnp.tri(1024) @ ones, jnp.ones((1024, 32))),
    "a mean": (
        lambda h, mask: jnp.einsum("btd,bt->bd", h, mask),
        jnp.full((2, 2048, 32), 40.0),
        jnp.ones((2, 2048)),
    ),
    "a constant": (spectrum, TONE),
    "a stem": (stem, 0.8 + 0.004 * normal(2, 3, 16, 16), normal(32, 3, 3, 3)),
    "angles": (lambda x, b: jnp.sin(2 * jnp.pi * x @ b), normal(64, 16), 10 * normal(16, 64)),
    "a rotation": (lambda x, b: jnp.exp(1j * (x @ b)).real, normal(64, 16), 10 * normal(16, 64)),
    "a factorization": (
        lambda a: jnp.linalg.cholesky(a @ a.T + 0.01 * jnp.eye(64)),
        normal(64, 32),
    ),
    "a solve": (lambda a: jnp.linalg.solve(a @ a.T + 0.01 * jnp.eye(64), a), normal(64, 32)),
}


@pytest.mark.parametrize("dtype", [bf16, f16])
@pytest.mark.parametrize("name", UNROUNDED)
def test_it_has_float32s_result(name, dtype):
    fn, *args = UNROUNDED[name]
    assert distance(rounding_jit(omp.autocast(fn, dtype))(*args), rounding_jit(fn)(*args)) < 1e-5


@pytest.mark.parametrize("dtype", [bf16, f16, f32])
def test_a_one_hot_embedding_is_exact_on_the_tensor_cores(dtype):
    def embed(table, tokens):
        return jax.nn.one_hot(tokens, 64) @ table

    table, tokens = normal(64, 32).astype(dtype), jnp.arange(48)
    assert_same_bits(rounding_jit(omp.autocast(embed))(table, tokens), table[:48].astype(f32))
    gradient = jax.grad(lambda table: omp.autocast(embed)(table, tokens).sum())
    assert gradient(table).sum() == 48 * 32
    assert omp.precision_report(gradient, table).share(f32) == 0


def test_a_dispatch_to_experts_rounds_as_their_own_matmuls_would():
    def experts(x, w, chosen):
        return jnp.einsum("ecd,edh->ech", jnp.einsum("sec,sd->ecd", chosen, x), w)

    args = normal(64, 32), normal(4, 32, 32), jnp.eye(64, dtype=bool).reshape(64, 4, 16)
    assert rules(experts, *args) == ["dispatch", "last"]
    both = (rounding_jit(omp.autocast(experts, keep=x))(*args) for x in (None, "^chosen$"))
    assert_same_bits(*both)


def test_a_carry_is_variable_only_once_something_variable_reaches_it():
    def run(w, fed):
        return lax.scan(lambda c, _: (jnp.tanh(c) + fed, c @ w), jnp.ones((16, 16)) / 3, length=2)[
            1
        ]

    assert rules(lambda w: run(w, 0.5), normal(16, 16)) == ["constant operand"]
    assert rules(lambda w: run(w, w), normal(16, 16)) == ["last"]


def test_closed_over_weights_draw_a_warning_whose_remedies_work():
    w, x = normal(32, 32), normal(16, 32)
    with pytest.warns(omp.MixedPrecisionWarning, match="100%.*as arguments.*cast.*lower="):
        assert rules(lambda x: x @ w, x) == ["constant operand"]
    frozen = w.astype(bf16)
    assert rules(lambda x: x @ frozen, x) == ["last"]
    assert rules(lambda x: x @ w, x, lower=".*") == ["lower"]


def test_a_last_result_is_not_rounded_even_under_a_mean():
    def loss(a, b):
        return optax.sigmoid_binary_cross_entropy(100 * (a @ b.T) - 90, jnp.eye(32)).mean()

    a, b = (
        arr(x / jnp.linalg.norm(x, axis=1, keepdims=True), bf16).astype(f32)
        for x in 3 + normal(2, 32, 64)
    )
    assert distance(rounding_jit(omp.autocast(lambda a, b: a @ b.T))(a, b), a @ b.T) < 1e-6
    cast = omp.autocast(loss)
    assert distance(rounding_jit(jax.grad(cast))(a, b), jax.grad(loss)(a, b)) < 0.01


def test_a_layer_whose_statistics_are_returned_is_still_a_layer():
    def fn(x, w):
        h = x @ w
        return h @ w, h.mean(0)

    assert rules(fn, normal(32, 16), normal(16, 16)) == ["layer", "last"]


def by_einsum(q, k, v):
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(jnp.einsum("qhd,khd->hqk", q, k) / 8), v)


def with_keys_first(q, k, v):
    return jax.nn.softmax(k[:, 0] @ q[:, 0].T / 8, axis=0).T @ v[:, 0]


@pytest.mark.parametrize("attend", [by_einsum, with_keys_first, jax.nn.dot_product_attention])
def test_keys_may_share_an_offset(attend):
    @functools.partial(rounding_jit, static_argnums=0)
    def both(fn, q, k, v):
        value, pull_back = jax.vjp(fn, q, k + 100, v)
        return value, *pull_back(value)

    operands = normal(3, 64, 2, 64)
    for actual, expected in zip(both(omp.autocast(attend), *operands), both(attend, *operands)):
        assert distance(actual, expected) < 0.01


def test_scores_with_centred_keys_are_still_the_scores():
    def attend(q, k, v):
        scores = q @ k.T
        return scores, jax.nn.softmax(scores) @ v

    q, k, v = exact(3, 32, 64)
    assert distance(omp.autocast(attend)(q, k + 100, v)[0], attend(q, k + 100, v)[0]) < 1e-4


def test_an_attentions_projections():
    def attend(w, x):
        q, k, v = (x @ each for each in w)
        return (jax.nn.softmax((q * x) @ (k + x).T, where=jnp.tri(32, dtype=bool)) @ v) @ w[0]

    found = rules(attend, list(normal(3, 16, 16)), normal(32, 16))
    assert found == ["query or key", "query or key", "layer", "softmax or top-k", "layer", "last"]


def test_a_targets_logit_rounds_as_all_the_logits_do():
    def losses(table, h, targets):
        return jax.nn.logsumexp(h @ table.T, -1) - jnp.einsum("td,td->t", h, table[targets])

    table = normal(64, 256)
    assert rounding_jit(omp.autocast(losses))(table, table, jnp.arange(64)).min() > -1e-3


def test_a_call_that_cannot_be_entered_draws_a_warning():
    product = jax.custom_vjp(lambda x, w: x @ w)
    product.defvjp(
        lambda x, w: (x @ w, (x, w)), lambda r, g: (g @ r[1].T, r[0].T @ g), optimize_remat=True
    )
    gradient = jax.grad(lambda w, x: jnp.tanh(product(x, w)).sum())
    with pytest.warns(omp.MixedPrecisionWarning, match="can't enter.*optimize_remat"):
        omp.autocast(gradient)(normal(16, 16), normal(32, 16))


def test_a_scalar_array_that_is_closed_over_under_jit():
    half, x = jnp.array(0.5), jnp.ones((16, 16))
    assert (jax.jit(omp.autocast(lambda x: half * x @ x))(x) == 8).all()
