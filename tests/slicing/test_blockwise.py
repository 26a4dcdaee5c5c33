"""`blockwise` against the plain function, on losses and attentions as people write them."""

import functools

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.extend.core import jaxprs_in_params

import optax_mp as omp
from optax_mp._blockwise.planning import Planner
from optax_mp._programs.graph import Call
from optax_mp._slicing.random_bits import _times
from tests.helpers import bf16, distance, random_tree, rounding_jit, with_gradient

WORDS, WIDTH, KEY = 512, 16, jax.random.key(0)
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def largest(fn, *args):
    """The size of the largest array in the program."""

    def sizes(jaxpr):
        for equation in jaxpr.eqns:
            yield from (getattr(x.aval, "size", 0) for x in equation.outvars)
            for inner in jaxprs_in_params(equation.params):
                yield from sizes(inner)

    return max(sizes(jax.make_jaxpr(fn)(*args).jaxpr))


def assert_same_in_blocks(loss, params, whole, blocks=8):
    """`whole` is the size of the array that must never exist."""
    plain, split = map(with_gradient, (loss, omp.blockwise(loss, max_bytes=4 * whole / blocks)))
    assert largest(split, params) < whole / 2 < largest(plain, params)
    for actual, expected in zip(split(params), plain(params)):
        assert distance(actual, expected) < 1e-5


def picked(logits, labels):
    return jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]


def entropy(logits):
    return -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(-1)


def by_fancy_index(logits, labels, _):
    flat = jax.nn.log_softmax(logits[:, :-1].reshape(-1, WORDS))
    return -flat[jnp.arange(len(flat)), labels[:, 1:].reshape(-1)].mean()


@jax.custom_vjp
def with_own_derivative(logits, targets):
    return -(targets * jax.nn.log_softmax(logits)).sum(-1)


with_own_derivative.defvjp(
    lambda logits, targets: (with_own_derivative(logits, targets), (logits, targets)),
    lambda saved, g: (2 * g[..., None] * (jax.nn.softmax(saved[0]) - saved[1]), None),
)


def one_hot(labels):
    return jax.nn.one_hot(labels, WORDS)


# Each takes the logits, the labels, and a teacher's logits.
LOSSES = {
    "integer labels": lambda x, y, _: cross_entropy(x, y).mean(),
    "one-hot": lambda x, y, _: optax.softmax_cross_entropy(x, one_hot(y)).mean(),
    "safe": lambda x, y, _: optax.safe_softmax_cross_entropy(x, one_hot(y)).mean(),
    "sigmoid": lambda x, y, _: optax.sigmoid_binary_cross_entropy(x, one_hot(y)).mean(),
    "one sum": lambda x, y, _: -(jax.nn.log_softmax(x) * one_hot(y)).sum(),
    "shifted and masked": lambda x, y, _: picked(x[:, :-1], y[:, 1:]).mean(where=y[:, 1:] > 99),
    "the last tokens": lambda x, y, _: picked(x[:, 5:], y[:, 5:]).mean(),
    "flattened": by_fancy_index,
    "smoothed": lambda x, y, _: optax.softmax_cross_entropy(
        x, optax.smooth_labels(one_hot(y), 0.1)
    ).mean(),
    "z-loss": lambda x, y, _: (cross_entropy(x, y) + 0.1 * jax.nn.logsumexp(x, -1) ** 2).mean(),
    "capped": lambda x, y, _: cross_entropy(3 * jnp.tanh(x / 3), y).mean(),
    "a policy": lambda x, y, _: (jnp.exp(picked(x, y) + 6) * y / WORDS - 0.1 * entropy(x)).mean(),
    "a teacher": lambda x, _, t: optax.kl_divergence(
        jax.nn.log_softmax(x), jax.nn.softmax(t)
    ).mean(),
    "accuracy and the top five": lambda x, y, _: (
        (x.argmax(-1) == y).mean() + lax.top_k(x, 5)[0].mean()
    ),
    "centred over all tokens": lambda x, y, _: cross_entropy(x * jnp.square(x).mean(), y).mean(),
    "a custom derivative": lambda x, y, _: with_own_derivative(x, one_hot(y)).mean(),
}


def language_model(name, batch, length, around=lambda fn: fn, flattens=False):
    params = random_tree({"embed": (WORDS, WIDTH), "teacher": (WIDTH, WORDS), "bias": (WORDS,)})
    tokens = np.random.default_rng(0).integers(0, WORDS, (2, batch, length))

    def loss(params):
        h = jnp.tanh(params["embed"][tokens[0]])
        logits = (h.reshape(-1, WIDTH) if flattens else h) @ params["embed"].T + params["bias"]
        return LOSSES[name](
            logits.reshape(batch, length, WORDS) / 2, tokens[1], h @ params["teacher"] / 2
        )

    return around(loss), params, batch * length * WORDS


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_with_a_tied_head(name):
    assert_same_in_blocks(*language_model(name, 2, 64))


NESTS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda fn: lambda p: lax.scan(lambda x, _: (x + fn(p), None), 0.0, length=2)[0],
    "cond": lambda fn: lambda p: lax.cond(p["bias"][0] < 9, fn, lambda _: 0.0, p),
}


@settings(max_examples=10)
@given(
    st.sampled_from(list(LOSSES)),
    st.integers(1, 3),
    st.integers(50, 90),
    st.integers(5, 20),
    st.sampled_from(list(NESTS)),
    st.booleans(),
)
def test_any_number_of_rows_and_blocks_anywhere(name, batch, length, blocks, nest, flattens):
    assert_same_in_blocks(*language_model(name, batch, length, NESTS[nest], flattens), blocks)


def test_a_contrastive_matrix_by_rows_and_by_columns():
    def loss(params):
        scores, labels = params["images"] @ params["texts"].T, jnp.arange(256)
        return cross_entropy(scores, labels).mean() + cross_entropy(scores.T, labels).mean()

    assert_same_in_blocks(loss, random_tree({"images": (256, 8), "texts": (256, 8)}), 256**2)


LENGTH, HEADS, SIZE = 130, 4, 4
PADDING = np.arange(LENGTH) < np.array([[100], [LENGTH]])


def by_einsum(q, k, v):
    distances = jnp.arange(LENGTH)[:, None] - jnp.arange(LENGTH)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) - 0.1 * distances * q[0, 0, :, 0, None, None]
    weights = jax.nn.softmax(jnp.where(jnp.tri(LENGTH, dtype=bool), scores, -1e9))
    kept = jax.random.bernoulli(KEY, 0.9, weights.shape)
    return jnp.einsum("bhqk,bkhd->bqhd", weights * kept, v)


def by_flax(q, k, v):
    mask = nn.combine_masks(
        nn.make_causal_mask(q[..., 0, 0]), nn.make_attention_mask(PADDING, PADDING)
    )
    return nn.dot_product_attention(
        q, k, v, mask=mask, dropout_rng=KEY, dropout_rate=0.1, broadcast_dropout=False
    )


def by_equinox(q, k, v):
    layer = eqx.nn.MultiheadAttention(HEADS, HEADS * SIZE, dropout_p=0.1, key=KEY)

    def attend(q, k, v, key):
        return layer(
            *(x.reshape(LENGTH, -1) for x in (q, k, v)), jnp.tri(LENGTH, dtype=bool), key=key
        )

    return jax.vmap(attend)(q, k, v, jax.random.split(KEY))


# test_attention.py has the plainer ones.
ATTENTIONS = {
    "jax, padded in a window": functools.partial(
        jax.nn.dot_product_attention,
        key_value_seq_lengths=np.int32([100, 130]),
        local_window_size=(120, 3),
    ),
    "einsums with a bias and dropout": by_einsum,
    "flax, with dropout for each head": by_flax,
    "equinox": by_equinox,
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_an_attention_of_an_odd_length(name, three_bands):
    def loss(params):
        return jnp.sin(ATTENTIONS[name](params["q"], params["k"], params["v"])).sum()

    params = random_tree(dict.fromkeys("qkv", (2, LENGTH, HEADS, SIZE)))
    assert_same_in_blocks(loss, params, 2 * HEADS * LENGTH**2)


def test_no_mask_of_a_bias_or_of_dropout_is_made_whole():
    operands = random_tree(dict.fromkeys("qkv", (2, LENGTH, HEADS, SIZE))).values()
    assert largest(omp.blockwise(by_einsum, max_bytes=2**14), *operands) < LENGTH**2


def test_the_index_of_a_random_number_may_pass_32_bits():
    places, factor = np.uint32([0, 1, 65535, 65537, 2**32 - 1]), 3 * 2**30 + 98765
    high, low = _times(jnp.asarray(places), factor)
    assert [(int(a) << 32) + int(b) for a, b in zip(high, low)] == [int(x) * factor for x in places]


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.gelu])
def test_a_gated_feed_forward_layer(activation):
    def loss(p):
        return jnp.sin((activation(p["x"] @ p["gate"]) * (p["x"] @ p["up"])) @ p["down"] / 99).sum()

    params = random_tree({"x": (512, 16), "gate": (16, 64), "up": (16, 64), "down": (64, 16)})
    assert_same_in_blocks(loss, params, 512 * 64)


@pytest.mark.parametrize(
    "nested",
    [
        lambda loss: omp.autocast(omp.blockwise(loss, max_bytes=2**12)),
        lambda loss: omp.blockwise(omp.autocast(loss), max_bytes=2**12),
    ],
)
def test_the_heads_gradient_is_summed_in_float32(nested):
    def loss(head, x):
        return jax.nn.logsumexp(x @ head, -1).sum()

    head, x = jnp.zeros((16, 64), bf16), jnp.ones((16 * 512, 16))
    gradient = jax.grad(nested(loss))
    assert largest(gradient, head, x) < len(x) * 64
    assert (rounding_jit(gradient)(head, x) == 128).all()  # 512 blocks; bfloat16 stops after 256


def test_the_plan_cuts_the_axis_whose_blocks_read_the_least():
    """A block of rows reads the whole head, and a block of words all rows."""
    for rows, words in ((4096, 512), (512, 4096)):
        operands = jnp.ones((rows, 16)), jnp.ones((16, words))
        call = Call(jax.make_jaxpr(lambda x, head: jnp.exp(x @ head).sum())(*operands))
        (loop,) = Planner(call, 2**20, False, False).whole(call).loops
        assert (loop.count, loop.outputs[0].cut.size) == (8, 4096)


def test_where_nothing_is_large_the_program_is_the_same():
    loss, params, _ = language_model("safe", 2, 64, jax.jit)
    texts = [str(jax.make_jaxpr(jax.grad(fn))(params)) for fn in (omp.blockwise(loss), loss)]
    assert texts[0] == texts[1]


def test_an_nnx_model_keeps_its_changes():
    def loss(head, dropout, x):
        return jax.nn.logsumexp(dropout(head(x)), -1).mean()

    results = []
    for fn in (omp.blockwise(loss, max_bytes=2**12), loss):
        args = (
            nnx.Linear(16, 256, rngs=nnx.Rngs(0)),
            nnx.Dropout(0.5, rngs=nnx.Rngs(1)),
            jnp.ones((64, 16)),
        )
        results.append([nnx.jit(fn)(*args) for _ in range(2)])
    chex.assert_trees_all_close(*results, rtol=1e-6)
    assert results[0][0] != results[0][1]


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda x: jnp.abs(jnp.fft.fft2(x)).sum(), r"fft at \S*test_blockwise.py:\d+"),
        (lambda x: x.cumsum(0).cumsum(1).max(), r"cumsum at \S*test_blockwise.py:\d+"),
        (jnp.tanh, "the function returns it"),
    ],
)
def test_what_cannot_be_split_is_right_and_draws_a_warning(after, message):
    def fn(x):
        return after(x @ x.T)

    x = random_tree({"x": (64, 8)})["x"]
    with pytest.warns(
        omp.MixedPrecisionWarning, match=rf"matmul at \S*test_blockwise.py.*{message}"
    ):
        chex.assert_trees_all_close(omp.blockwise(fn, max_bytes=1024)(x), fn(x))


@pytest.mark.parametrize("max_bytes", [0, -1, float("nan"), None, "1GB", True])
def test_max_bytes_is_a_positive_number(max_bytes):
    with pytest.raises((TypeError, ValueError), match="max_bytes must be"):
        omp.blockwise(jnp.sum, max_bytes=max_bytes)
