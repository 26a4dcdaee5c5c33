"""Custom derivatives as libraries write them, and other calls that must pass through."""

import contextlib

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental.ode import odeint

import optax_mp as omp
from tests.autocast.test_autocast import NESTS, W, X, check_against_float32, layer
from tests.helpers import distance, f16


def closing_over(array, w):
    @jax.custom_vjp
    def product(w):
        return array @ w

    product.defvjp(lambda w: (array @ w, None), lambda _, g: (2 * array.T @ g,))
    return product(w)


def closing_over_in_a_jvp(array, w):
    product = jax.custom_jvp(lambda w: array @ w)
    product.defjvp(lambda primals, tangents: (product(*primals), 2 * array @ tangents[0]))
    return product(w)


def reversing_by(factor, y):
    """Only its rule closes over anything, and it has no product."""
    identity = jax.custom_vjp(lambda y: y)
    identity.defvjp(lambda y: (y, None), lambda _, g: (-factor * g,))
    return identity(y)


@eqx.filter_custom_vjp
def filtered(w, x):
    return x @ w


filtered.def_fwd(lambda perturbed, w, x: (x @ w, None))
filtered.def_bwd(lambda _, g, perturbed, w, x: 2 * x.T @ g)


def with_an_integer_result(w, x):
    @jax.custom_vjp
    def product(x, w):
        return x @ w, jnp.argmax(x), x

    product.defvjp(lambda x, w: (product(x, w), x), lambda x, g: (None, 2 * x.T @ g[0]))
    return product(x, w)[0]


FROZEN = X.astype(f16)
LOSSES = {
    "a constant": lambda w, x: closing_over(FROZEN, w),
    "an argument": lambda w, x: closing_over(x, w),
    "a computed value": lambda w, x: closing_over(layer(x, x[:16] / 4), w),
    "a jvp": lambda w, x: closing_over_in_a_jvp(jnp.sin(x), w),
    "a rule alone": lambda w, x: reversing_by(x.std(), x @ w),
    "equinox": filtered,
    "unused results": with_an_integer_result,
    "odeint": lambda w, x: odeint(
        lambda y, t: layer(y, w), x, jnp.array([0.0, 0.5]), rtol=1e-3, atol=1e-3
    ),
}


@pytest.mark.parametrize("outside", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("name", LOSSES)
def test_the_gradient_is_float32s_to_rounding(name, outside):
    def loss(w, x):
        return jnp.tanh(LOSSES[name](w, x)).sum()

    gradient = jax.grad(omp.autocast(loss, f16))
    if name in ("an argument", "a computed value") and jax.__version_info__ >= (0, 12):
        # This jax refuses such a forward rule wherever a function is traced before its gradient.
        for traced_first in (gradient, jax.grad(jax.jit(loss))):
            with pytest.raises(jax.errors.UnexpectedTracerError, match="closes over this value"):
                outside(traced_first)(W, X)
        return
    assert 0 < distance(outside(gradient)(W, X), outside(jax.grad(loss))(W, X)) < 5e-3
    products = omp.precision_report(gradient, W, X).products
    # odeint asks for HIGHEST in its own steps.
    assert {x.dtypes[0] for x in products if x.rule != "as written"} == {"float16"}


@contextlib.contextmanager
def upgraded(flag):
    if not hasattr(jax.config, flag):
        pytest.skip(f"this jax has no {flag}")
    before = getattr(jax.config, flag)
    jax.config.update(flag, True)
    try:
        yield
    finally:
        jax.config.update(flag, before)


@pytest.mark.parametrize(
    ("flag", "nest"),
    [
        ("jax_custom_vjp3", "custom_vjp"),
        ("jax_custom_jvp3", "custom_jvp"),
        ("jax_remat3", "checkpoint"),
    ],
)
def test_jaxs_upgrade_flags(flag, nest):
    with upgraded(flag):
        nested = NESTS[nest](layer) if nest != "checkpoint" else jax.checkpoint(layer)

        def fn(x, w):
            return jax.nn.softmax(nested(x, w)) * x

        assert [x.rule for x in omp.precision_report(omp.autocast(fn), X, W).products] == [
            "softmax or top-k"
        ]
        check_against_float32(fn, [f16])


def test_a_keyword_called_fn_is_passed_on():
    for wrap in (omp.autocast, omp.keep_float32):
        chex.assert_trees_all_equal(wrap(lambda x, fn: fn(x))(X, fn=jnp.abs), jnp.abs(X))


@jax.jit
def jitted(x, w):
    return jax.nn.softmax(lax.scan(lambda x, _: (layer(x, w), None), x, length=2)[0])


def test_a_jitted_function_compiles_once(caplog):
    with jax.log_compiles():
        for _ in range(2):
            omp.autocast(jitted)(X, W)
    assert sum("Compiling jit(jitted)" in x.message for x in caplog.records) == 1


def test_the_rewritten_programs_hold_no_tracer():
    with jax.checking_leaks():
        gradient = jax.jit(jax.grad(omp.autocast(lambda w, x: (jitted(x, w) * x).sum())))(W, X)
    assert distance(gradient, jax.grad(lambda w: (jitted(X, w) * X).sum())(W)) < 0.03
