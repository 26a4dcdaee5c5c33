"""Random programs of every kind of product, against the rules applied by hand in NumPy."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import optax_mp as omp
from tests.autocast.test_rules import THROUGH
from tests.helpers import arr, bf16, distance, f16, rounding_jit

NESTS = [name for name in THROUGH if name not in ("loop", "cond")]  # those need a square weight
WINDOW = np.array([0.3, 0.45, 0.25], np.float32)
LAYERS = st.tuples(
    st.sampled_from([3, 16, 24]),  # the width of its result
    st.sampled_from(["tanh", "softmax", "blur"]),
    st.sampled_from([None, "keep", "lower"]),
    st.lists(st.sampled_from(NESTS), max_size=2, unique=True),
)


def blur(y):
    return lax.conv(y[:, None], WINDOW[None, None], (1,), "SAME")[:, 0]


AFTER = {"tanh": jnp.tanh, "softmax": jax.nn.softmax, "blur": lambda y: blur(jnp.tanh(y))}


def program(layers, params, x):
    for (_, after, _, nests), w in zip(layers, params):
        product = functools.reduce(lambda fn, name: THROUGH[name](fn), nests, jnp.dot)
        x = AFTER[after](product(x, *w.values()))
    return x


def by_hand(layers, params, x, dtype):
    def rounded(x):
        return x.astype(np.float32).astype(dtype).astype(np.float64)

    x = np.asarray(x, np.float64)
    for (width, after, option, _), named in zip(layers, params):
        w = np.asarray(*named.values(), np.float64)
        is_thin = len(w) < 16 or max(len(x), width) < 16
        if option == "keep" or (is_thin and option != "lower"):
            y = x @ w
        else:
            y = rounded(x) @ rounded(w)
            y = y if after == "softmax" and option != "lower" else rounded(y)
        x = np.exp(y) / np.exp(y).sum(1, keepdims=True) if after == "softmax" else np.tanh(y)
        if after == "blur":
            x = np.array([np.correlate(row, WINDOW, "same") for row in x])
    return x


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
