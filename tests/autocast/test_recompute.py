"""`recompute` and `reduce_dtype`, which change how a derivative is computed and not its value."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import optax_mp as omp
from tests.helpers import assert_same_bits, bf16, distance, f16, random_tree, rounding_jit

STACK, X = random_tree({"x": (32, 16), "stack": (3, 16, 16)}).values()


@jax.custom_vjp
def own_matmul(x, w):
    return x @ w


own_matmul.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (g @ r[1].T, r[0].T @ g))
MATMULS = {
    "plain": jnp.dot,
    "softmax or top-k": lambda x, w: jax.nn.softmax(x @ w),
    "convolution": lambda x, w: lax.conv(x.T[None], w[..., None], (1,), "SAME")[0].T,
    "ragged": lambda x, w: lax.ragged_dot(x, jnp.stack([w, -w]), jnp.array([20, 12])),
    "custom_vjp": own_matmul,
}


def scanned(matmul, around=lambda body: body):
    def layer(x, w):
        return jax.nn.sigmoid(jnp.tanh(jnp.exp(matmul(x, w) / 8) * x) * x), None

    return lambda stack, x: lax.scan(around(layer), x, stack)[0].sum()


def saved_bytes(fn):
    return sum(
        x.size * x.dtype.itemsize
        for x in jax.tree.leaves(jax.eval_shape(lambda: jax.vjp(fn, STACK, X)[1]))
    )


@pytest.mark.parametrize("matmul", MATMULS.values(), ids=MATMULS)
def test_it_saves_less_runs_no_matmul_twice_and_changes_no_value(matmul):
    both = [omp.autocast(scanned(matmul), recompute=flag) for flag in (True, False)]
    assert saved_bytes(both[0]) < 0.5 * saved_bytes(both[1])
    gradients = [jax.value_and_grad(fn, (0, 1)) for fn in both]
    counts = [len(omp.precision_report(fn, STACK, X).products) for fn in gradients]
    assert counts[0] == counts[1]
    with jax.disable_jit():
        assert_same_bits(*(fn(STACK, X) for fn in gradients))


def printing(body):
    def layer(x, w):
        jax.debug.callback(lambda: None)
        return body(x, w)

    return layer


@pytest.mark.parametrize("around", [jax.checkpoint, printing])
def test_a_body_with_a_checkpoint_or_an_effect_stays_as_it_is(around):
    loss = scanned(jnp.dot, around)
    assert saved_bytes(omp.autocast(loss)) == saved_bytes(omp.autocast(loss, recompute=False))


def test_a_matmul_in_an_inner_while_loop_does_not_run_twice():
    def iterated(x, w):
        start = 0, lax.stop_gradient(x)
        fixed = lax.stop_gradient(w)
        return x * lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] @ fixed), start)[1]

    gradient = jax.value_and_grad(omp.autocast(scanned(iterated)), 1)
    assert len(omp.precision_report(gradient, STACK, X).products) == 1


@pytest.mark.parametrize("matmul", MATMULS.values(), ids=MATMULS)
def test_reduce_dtype_gives_every_matmul_16_bit_inputs_and_a_float32_result(matmul):
    loss = scanned(matmul)
    gradient = jax.grad(omp.autocast(loss, reduce_dtype=jnp.float32), (0, 1))
    found = {x.dtypes for x in omp.precision_report(gradient, STACK, X).products}
    assert found == {("bfloat16", "bfloat16", "float32")}
    expected = rounding_jit(jax.grad(omp.autocast(loss), (0, 1)))(STACK, X)
    assert distance(rounding_jit(gradient)(STACK, X), expected) < 0.005


def test_a_reduce_dtype_that_is_neither_is_refused():
    with pytest.raises(ValueError, match="None, float32 or bfloat16, but got float16"):
        omp.autocast(jnp.dot, bf16, reduce_dtype=f16)


def saved_for(fn, *args):
    return jax.tree.leaves(jax.eval_shape(lambda: jax.vjp(fn, *args)[1]))


def into_a_buffer(w, x):
    def step(h, t):
        return h.at[t + 1].set(jnp.tanh(h[t] @ w)), None

    return lax.scan(step, jnp.zeros((101, *x.shape)).at[0].set(x), jnp.arange(100))[0].sum()


def linear(w, x):
    return lax.scan(lambda h, _: (h @ w, None), x, length=100)[0].sum()


def beside_a_large_carry(w, x):
    def step(carry, _):
        h, history = carry
        return (jnp.tanh((h + history.mean(0)) @ w), 0.9 * history + h), None

    return lax.scan(step, (x, jnp.zeros((64, *x.shape))), length=100)[0][0].sum()


@pytest.mark.parametrize("loss", [into_a_buffer, linear, beside_a_large_carry])
def test_it_never_saves_more(loss):
    with_it, without = (
        sum(x.size * x.dtype.itemsize for x in saved)
        for flag in (True, False)
        for saved in [saved_for(omp.autocast(loss, recompute=flag), STACK[0], X)]
    )
    assert with_it <= without


def test_a_loop_over_chunks_of_logits_saves_none():
    def loss(head, chunks):
        return lax.map(lambda h: jax.nn.logsumexp(h @ head, -1).sum(), chunks).sum()

    saved = saved_for(omp.autocast(loss), jnp.ones((16, 512)), jnp.ones((8, 32, 16)))
    assert max(x.size for x in saved) < 8 * 32 * 512


def test_a_rule_that_calls_its_function_runs_no_matmul_twice():
    product = jax.custom_jvp(lambda x, w: x @ w)
    product.defjvp(lambda p, t: (product(*p), t[0] @ p[1] + p[0] @ t[1]))
    gradient = jax.grad(omp.autocast(scanned(product)), (0, 1))
    assert len(omp.precision_report(gradient, STACK, X).products) == 3


def test_a_stateful_random_number_is_drawn_once():
    loss = scanned(lambda x, w: (x @ w) * lax.rng_uniform(0.0, 1.0, (32, 16)))
    assert str(jax.make_jaxpr(jax.grad(omp.autocast(loss)))(STACK, X)).count("rng_uniform") == 1
