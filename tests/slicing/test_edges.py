"""Programs whose rows are not as independent as they look. Each gives the plain numbers."""

import contextlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import optax_mp as omp
from tests.helpers import distance, random_tree, with_gradient
from tests.slicing.test_blockwise import cross_entropy, largest

ROWS, WORDS = 64, 256
PARAMS = random_tree({"x": (ROWS, 8), "head": (8, WORDS)})
LABELS = np.arange(ROWS) * 3


def assert_plain_numbers(after, stays_whole=None, params=PARAMS):
    """`after` takes the logits. If they may stay whole, that must draw the warning."""

    def loss(p):
        return after(p["x"] @ p["head"] / 2)

    split = with_gradient(omp.blockwise(loss, max_bytes=ROWS * WORDS // 2))
    with pytest.warns(match=stays_whole) if stays_whole else contextlib.nullcontext():
        size = largest(split, params)
    assert bool(stays_whole) == (size >= ROWS * WORDS)
    for actual, expected in zip(split(params), with_gradient(loss)(params)):
        assert distance(actual, expected) < 3e-6


def with_backward(backward):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, x), lambda x, g: (backward(x, g),))
    return identity


def test_an_auxiliary_loss_in_a_backward_rule_counts_once():
    attach = jax.custom_vjp(lambda x, extra: x)
    attach.defvjp(lambda x, extra: (x, None), lambda _, g: (g, jnp.ones(())))

    def loss(p):
        return cross_entropy(attach(p["x"] @ p["head"], p["extra"]), LABELS).mean()

    with pytest.warns(match="custom derivative"):
        grads = jax.grad(omp.blockwise(loss, max_bytes=2**13))(PARAMS | {"extra": 0.0})
    assert grads["extra"] == 1


def test_a_backward_rule_that_clips_sees_the_whole_cotangent():
    clipped = with_backward(lambda x, g: jnp.clip(g, -1e-4, 1e-4))

    def both_ways(x):
        x = clipped(x)
        return jax.nn.logsumexp(x, 0).mean() + jax.nn.logsumexp(x, 1).mean()

    assert_plain_numbers(both_ways, "custom derivative at .*test_edges.py")


def test_a_linear_backward_rule_runs_in_blocks():
    reversed_ = with_backward(lambda x, g: -jnp.tanh(x) * g)
    assert_plain_numbers(lambda x: cross_entropy(reversed_(x), LABELS).mean())


def test_a_soft_cap_with_its_own_tangent():
    cap = jax.custom_jvp(jnp.tanh)
    cap.defjvp(lambda x, t: jax.jvp(jnp.tanh, x, t))
    assert_plain_numbers(lambda x: cross_entropy(3 * cap(x / 3), LABELS).mean())


def test_a_matmul_with_a_backward_rule_runs():
    matmul = jax.custom_vjp(jnp.matmul)
    matmul.defvjp(lambda x, w: (x @ w, (x, w)), lambda s, g: (g @ s[1].T, s[0].T @ g))

    def loss(p):
        return cross_entropy(matmul(p["x"], p["head"]), LABELS).mean()

    with pytest.warns(match="custom derivative"):
        actual = jax.grad(omp.blockwise(loss, max_bytes=2**13))(PARAMS)
    assert distance(actual, jax.grad(loss)(PARAMS)) < 3e-6


def test_windows_of_two_rows():
    def windows(x):
        pairs = jax.vmap(lambda i, j: lax.dynamic_slice(x, (i, j), (2, 1)))
        return pairs(jnp.arange(ROWS), LABELS).sum()

    assert_plain_numbers(windows, "gather at")


@pytest.mark.parametrize("kind", ["threefry2x32", "rbg", "unsafe_rbg"])
@pytest.mark.parametrize("partitionable", [True, False])
def test_dropout_draws_the_same_numbers(kind, partitionable):
    key = jax.random.key(0, impl=kind)

    def dropped(x):
        with jax.threefry_partitionable(partitionable):
            each = jax.vmap(lambda k: jax.random.bernoulli(k, 0.5, (WORDS,)))
            kept = each(jax.random.split(key, ROWS)) & jax.random.bernoulli(key, 0.5, x.shape)
        return jax.nn.logsumexp(x * kept, -1).mean()

    def loss(p):
        return dropped(p["x"] @ p["head"])

    with warnings.catch_warnings(action="ignore"):  # of a mask that stays whole
        _, actual = with_gradient(omp.blockwise(loss, max_bytes=2**13))(PARAMS)
    assert distance(actual, with_gradient(loss)(PARAMS)[1]) < 3e-6


def test_a_checkpoint_between_the_logits_and_the_loss_runs_in_blocks():
    capped = jax.checkpoint(lambda x: 3 * jnp.tanh(x / 3))
    assert_plain_numbers(lambda x: cross_entropy(capped(x), LABELS).mean())


def test_ties_share_a_gradient_evenly():
    x = jnp.zeros((ROWS, 1)).at[jnp.array([0, 1, 9])].set(1)  # in blocks of one and of two
    highest = omp.blockwise(lambda x: (x @ jnp.ones((1, WORDS))).max(), max_bytes=2**13)
    np.testing.assert_allclose(jax.grad(highest)(x), x / 3, rtol=1e-5)


def renormalized(x):
    for _ in range(300):
        x = x - x.mean(-1, keepdims=True)
    return x


def halves(x):
    chosen, rejected = jnp.split(x, 2)
    return jax.nn.softplus(
        cross_entropy(chosen, LABELS[::2]) - cross_entropy(rejected, LABELS[1::2])
    )


BEFORE_THE_LOSS = {
    "a roll over a batch of one": lambda x: jnp.roll(x[None], 1, 0)[0],
    "a roll over the tokens": lambda x: jnp.roll(x, -1, 0),
    "log2": lambda x: jnp.log2(1 + x**2),
    "a tile": lambda x: jnp.tile(x[:, : WORDS // 2], (1, 2)) + x,
    "padding words": lambda x: x.at[..., -8:].set(-1e9),
    "a first token": lambda x: x.at[0].set(0),
}


@pytest.mark.parametrize("name", BEFORE_THE_LOSS)
def test_logits_that_are_changed_before_the_loss(name):
    assert_plain_numbers(lambda x: cross_entropy(BEFORE_THE_LOSS[name](x), LABELS).mean())


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: halves(x).mean(),
        lambda x: cross_entropy(x[-41:-1], LABELS[-40:]).mean(),
        lambda x: jnp.diag(jax.nn.log_softmax(x, 0) + jax.nn.log_softmax(x, 1)).mean(),
    ],
    ids=["DPO", "GRPO", "CLIP"],
)
def test_logits_of_which_the_loss_takes_parts(loss):
    assert_plain_numbers(loss)


def test_a_long_stretch_needs_no_recursion():
    def loss(p):
        return jnp.square(renormalized(p["x"] @ p["head"])).sum()

    assert largest(omp.blockwise(loss, max_bytes=2**13), PARAMS) < ROWS * WORDS


def test_a_gradient_inside_is_told_to_go_outside():
    gradient = jax.grad(lambda p: cross_entropy(p["x"] @ p["head"], LABELS).mean())
    with pytest.warns(match="takes a gradient itself. Put blockwise around the loss"):
        omp.blockwise(gradient, max_bytes=2**13)(PARAMS)


def test_a_layer_that_reads_the_whole_stack_sees_no_stepped_layer():
    def step(w, x):
        def loss(w):
            layer = jax.checkpoint(lambda x, own: (jnp.tanh(x @ own + x @ w[-1]), None))
            return lax.scan(layer, x, w)[0].sum()

        return optax.apply_updates(w, -0.5 * jax.grad(loss)(w))

    w, x = optax.tree.scale(0.1, random_tree({"w": (4, 64, 64), "x": (8, 64)})).values()
    with warnings.catch_warnings(action="ignore"):
        actual = jax.jit(omp.step_in_backward(step))(w, x)
    assert distance(actual - w, jax.jit(step)(w, x) - w) < 3e-6
