"""Random programs of every kind of product, against the rules applied by hand in NumPy."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import optax_mp as omp
from tests.autocast.test_rules import THROUGH
from tests.helpers import arr, assert_same_bits, bf16, distance, f16, rounding_jit

NESTS = [name for name in THROUGH if name not in ("loop", "cond")]  # those need a square weight
WINDOW = np.array([0.3, 0.45, 0.25], np.float32)
LAYERS = st.tuples(
    st.sampled_from([3, 16, 24]),  # the width of its result
    st.sampled_from(["tanh", "softmax", "blur", "sin", "constant"]),
    st.sampled_from([None, "keep", "lower"]),
    st.lists(st.sampled_from(NESTS), max_size=2, unique=True),
)


def blur(y):
    return lax.conv(y[:, None], WINDOW[None, None], (1,), "SAME")[:, 0]


def mixing(width):
    return np.cos(np.outer(range(width), range(width)), dtype=np.float32) / 4


AFTER = {
    "tanh": jnp.tanh,
    "softmax": lambda y: jax.nn.softmax(y + jnp.arange(y.shape[1])),
    "blur": lambda y: blur(jnp.tanh(y)),
    "sin": jnp.sin,
    "constant": lambda y: jnp.tanh(y) @ mixing(y.shape[1]),
}


def program(layers, params, x):
    for (_, after, _, nests), w in zip(layers, params):
        product = functools.reduce(lambda fn, name: THROUGH[name](fn), nests, jnp.dot)
        x = AFTER[after](product(x, *w.values()))
    return x


def by_hand(layers, params, x, dtype):
    def rounded(x):
        return x.astype(np.float32).astype(dtype).astype(np.float64)

    x = np.asarray(x, np.float64)
    for index, ((width, after, option, _), named) in enumerate(zip(layers, params)):
        w = np.asarray(*named.values(), np.float64)
        is_thin = len(w) < 16 or max(len(x), width) < 16
        if option == "keep" or ((is_thin or after == "sin") and option != "lower"):
            y = x @ w
        else:
            y = rounded(x) @ rounded(w)
            is_last = index == len(layers) - 1 and after in ("tanh", "softmax")
            stays_wide = after == "softmax" or is_last or len(x) == 1
            y = y if stays_wide and option != "lower" else rounded(y)
        if after == "softmax":
            y = np.exp(y + np.arange(width))
        x = {"softmax": y / y.sum(1, keepdims=True), "sin": np.sin(y)}.get(after, np.tanh(y))
        if after == "blur":
            x = np.array([np.correlate(row, WINDOW, "same") for row in x])
        if after == "constant":
            x = x @ mixing(width)
    return x


@pytest.mark.filterwarnings("ignore:autocast leaves")
@settings(max_examples=40)
@given(
    st.lists(LAYERS, min_size=1, max_size=4), st.sampled_from([2, 16]), st.sampled_from([bf16, f16])
)
def test_each_product_follows_its_rule(layers, rows, dtype):
    rng, widths = np.random.default_rng(0), [16, *(layer[0] for layer in layers)]
    options = [layer[2] for layer in layers]
    params = [
        {option or "plain": arr(rng.normal(size=shape) / 2)}
        for option, shape in zip(options, itertools.pairwise(widths))
    ]
    x = arr(rng.normal(size=(rows, 16)))
    patterns = {option: f"/{option}$" for option in options if option}
    cast = omp.autocast(functools.partial(program, layers), dtype, **patterns)
    actual, expected = rounding_jit(cast)(params, x), by_hand(layers, params, x, dtype)
    # A value on the edge may round the other way, which changes a row. The others agree closely.
    errors = [distance(*pair) for pair in zip(actual, expected)]
    assert np.quantile(errors, 0.4) < 5e-6
    assert max(errors) < 0.02


def by_where(q, k, v, mask):
    return jax.nn.softmax(jnp.where(mask, q @ k.T, -1e9)) @ v


def by_bias(q, k, v, mask):
    return jax.nn.softmax(q @ k.T + jnp.where(mask, 0, -jnp.inf)) @ v


def by_argument(q, k, v, mask):
    return jax.nn.softmax(q @ k.T, where=mask) @ v


def by_jax(q, k, v, mask):
    return jax.nn.dot_product_attention(*(x[:, None] for x in (q, k, v)), mask=mask[None, None])


def beside_its_unmasked_max(q, k, v, mask):
    scores = q @ k.T
    return jax.nn.softmax(scores, where=mask) @ v + 0 * scores.max(-1, keepdims=True)


@given(
    st.sampled_from([by_where, by_bias, by_argument, by_jax, beside_its_unmasked_max]),
    st.sampled_from([bf16, f16]),
    st.integers(1, 31),
    st.booleans(),
)
def test_a_masked_or_later_token_changes_no_bit_of_anothers_result(attend, dtype, seen, causal):
    rng = np.random.default_rng(seen)
    mask = np.tri(32, dtype=bool) if causal else np.tile(np.arange(32) < seen, (32, 1))
    weights, x = arr(rng.normal(size=(3, 16, 16)) / 4), arr(rng.normal(size=(32, 16)) + 3)
    model = rounding_jit(omp.autocast(lambda w, x: attend(*(x @ each for each in w), mask), dtype))
    changed = x.at[seen:].multiply(-7)
    assert_same_bits(model(weights, changed)[:seen], model(weights, x)[:seen])
