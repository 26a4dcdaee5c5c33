"""Attentions at the edges of what bands and kernels assume: each gives the plain result."""

import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import optax_mp as omp
from benchmarks.arithmetic import operations
from tests.helpers import bf16, distance, f16, f32, random_tree, rounding_jit
from tests.slicing.attentions import KEY, LOWEST, by_jax

KEYS, SIZE = 64, 16
PADDING = {
    "none": np.ones((2, KEYS), bool),
    "left": np.arange(KEYS) >= np.array([[0], [20]]),
    "right": np.arange(KEYS) < np.array([[40], [KEYS]]),
}
BANDS = {
    "none": lambda offsets: offsets < 2 * KEYS,
    "causal": lambda offsets: offsets >= 0,
    "a window": lambda offsets: (offsets >= 0) & (offsets < 12),
}
HIDING = {
    "select the lowest": lambda x, mask: jnp.where(mask, x, LOWEST),
    "select -1e9": lambda x, mask: jnp.where(mask, x, -1e9),
    "select -inf": lambda x, mask: jnp.where(mask, x, -jnp.inf),
    "add the lowest": lambda x, mask: x + jnp.where(mask, 0, LOWEST),
    "add -inf": lambda x, mask: x + jnp.where(mask, 0, -jnp.inf),
}
BIASES = {
    "none": lambda offsets, gain: 0,
    "the key's position": lambda offsets, gain: 8 * gain * jnp.arange(KEYS),
    "the distance": lambda offsets, gain: -gain * abs(offsets) / 4,
    "far from zero": lambda offsets, gain: gain * jnp.sin(jnp.arange(KEYS)) - 700,
}
AFTERWARDS = {
    "nothing": lambda weights: weights,
    "smoothing": lambda weights: 0.9 * weights + 0.1 / KEYS,
    "a floor": lambda weights: jnp.maximum(weights, 0.01),
    "a filler": lambda weights: jnp.where(jnp.arange(KEYS) % 2 == 0, weights, 0.02),
    "an exponential": lambda weights: jnp.exp(weights) / KEYS,
    "dropout": lambda x: jnp.where(jax.random.bernoulli(KEY, 0.9, x.shape), x / 0.9, 0),
}


class Case(NamedTuple):
    queries: int = KEYS
    band: str = "causal"
    hides_band: str = "select the lowest"
    padding: str = "none"
    hides_padding: str = "select the lowest"
    pads_first: bool = False
    bias: str = "none"
    afterwards: str = "nothing"

    def loss(self, params, padding):
        offsets = jnp.arange(self.queries)[:, None] - jnp.arange(KEYS)
        with jax.named_scope("attn"):
            x = jnp.einsum("bqd,bkd->bqk", params["q"], params["k"]) / SIZE**0.5
            x += BIASES[self.bias](offsets, params["gain"])
            masks = [(self.hides_band, BANDS[self.band](offsets))]
            masks += [(self.hides_padding, padding[:, None])] * (self.padding != "none")
            for how, mask in reversed(masks) if self.pads_first else masks:
                x = HIDING[how](x, mask)
            mixed = AFTERWARDS[self.afterwards](jax.nn.softmax(x)) @ params["v"]
        with jax.named_scope("attn_out"):
            return jnp.sin(mixed @ params["out"] / 4).sum()

    def results(self, rewrite, jit=jax.jit):
        """Of the rewritten loss and of the plain one: the value, and each gradient."""
        shapes = {"q": (2, self.queries, SIZE), "out": (SIZE, SIZE)}
        params = random_tree(shapes | dict.fromkeys("kv", (2, KEYS, SIZE))) | {"gain": f32(1.01)}
        with warnings.catch_warnings(action="ignore", category=omp.MixedPrecisionWarning):
            return [
                jit(jax.value_and_grad(fn))(params, PADDING[self.padding])
                for fn in (rewrite(self.loss), self.loss)
            ]


def kernel(*operands, bias=None, **options):
    """As a fused one: it takes its bias in its operands' dtype, and rounds nothing inside."""
    assert bias is None or bias.dtype == operands[0].dtype
    bias = None if bias is None else bias.astype(f32)
    return by_jax(*(x.astype(f32) for x in operands), bias=bias, **options)


def assert_close(actual, expected, tolerance):
    """Where a row is -inf throughout, the plain loss is NaN, and nothing is owed."""
    if np.isfinite(expected[0]):
        weights = [[x[1][name] for name in "qkv"] for x in (actual, expected)]
        assert distance(*weights) < tolerance


CASES = st.builds(
    Case,
    st.sampled_from([KEYS, 24, 8]),
    *(st.sampled_from(list(x)) for x in (BANDS, HIDING, PADDING, HIDING)),
    st.booleans(),
    st.sampled_from(list(BIASES)),
    st.just("nothing") | st.sampled_from(list(AFTERWARDS)),
)
KERNELS = st.sampled_from([None, kernel])


@pytest.mark.usefixtures("three_bands")
@settings(max_examples=20)
@given(CASES, KERNELS)
@example(Case(band="a window", afterwards="smoothing"), None)
@example(Case(padding="left", hides_padding="add -inf"), None)
@example(Case(padding="left", hides_padding="add -inf"), kernel)
@example(Case(queries=24, padding="left"), None)
def test_in_float32(case, attention):
    actual, expected = case.results(
        lambda fn: omp.blockwise(fn, max_bytes=2**11, attention=attention)
    )
    assert_close(actual, expected, 1e-4)  # a bias of hundreds costs the scores a few digits


@pytest.mark.usefixtures("three_bands")
@settings(max_examples=12)
@given(CASES, KERNELS, st.sampled_from([bf16, f16]), st.sampled_from([None, "attn"]))
@example(Case(bias="far from zero"), kernel, bf16, None)
@example(Case(bias="the key's position", band="none", padding="right"), kernel, bf16, None)
@example(Case(), kernel, bf16, "attn")
def test_under_autocast(case, attention, dtype, keep):
    def rewrite(fn):
        split = omp.blockwise(fn, max_bytes=2**11, attention=attention)
        return omp.autocast(split, dtype, keep=keep)

    assert_close(*case.results(rewrite, rounding_jit), 1e-4 if keep else 0.01)


def test_dropout_keeps_the_bands():
    case = Case(afterwards="dropout")
    params = random_tree(dict.fromkeys("qkv", (2, KEYS, SIZE)) | {"out": (SIZE, SIZE), "gain": ()})
    split, plain = (
        operations("gpu", fn, params, PADDING["none"])
        for fn in (omp.blockwise(case.loss, max_bytes=2**11), case.loss)
    )
    assert split < 0.7 * plain


def test_alibi_over_1024_keys_goes_through_the_kernel():
    params, calls = random_tree(dict.fromkeys("qkv", (1, 1024, 1, SIZE))), []

    def loss(params):
        bias = 0.5 * jnp.arange(1024.0)[None, None, None]
        return jnp.sin(by_jax(*(params[x] for x in "qkv"), bias=bias, is_causal=True)).sum()

    def counted(*operands, **options):
        calls.append(options)
        return kernel(*operands, **options)

    actual = rounding_jit(jax.grad(omp.autocast(omp.blockwise(loss, attention=counted))))(params)
    assert distance(actual, jax.jit(jax.grad(loss))(params)) < 0.005
    assert len(calls) == 1


def one_attention(q, k, v):
    return jax.nn.softmax(q @ k.mT / 4) @ v


def in_scope(name, fn):
    return jax.named_scope(name)(jax.jit(fn))


def with_highest_precision_for_the_values(q, k, v):
    return jnp.matmul(jax.nn.softmax(q @ k.mT / 4), v, precision="highest")


@pytest.mark.parametrize(
    ("around", "fn", "keep"),
    [
        (lambda fn: in_scope("attn", fn), one_attention, "attn"),
        (lambda fn: fn, in_scope("attn", one_attention), lambda name: name == "attn"),
        (lambda fn: fn, one_attention, r"test_attention_edges.py:\d+"),
        (lambda fn: fn, one_attention, ["^k$", "^v$"]),
        (omp.keep_float32, one_attention, None),
        (lambda fn: fn, with_highest_precision_for_the_values, "^k$"),
    ],
)
def test_each_way_to_keep_an_attention_holds_for_a_kernel(around, fn, keep):
    q, k, v = random_tree(dict.fromkeys("qkv", (2, KEYS, SIZE))).values()
    with pytest.warns(omp.MixedPrecisionWarning, match="kept in float32"):
        actual = omp.autocast(around(omp.blockwise(fn, attention=kernel)), keep=keep)(q, k, v)
    assert distance(actual, fn(q, k, v)) < 1e-6


def test_the_other_layers_still_get_the_kernel():
    x, dtypes = random_tree({"x": (2, KEYS, SIZE)})["x"], []

    def layers(x):
        for name in ("first", "second"):
            x = in_scope(name, one_attention)(x, x, x)
        return x

    def marking(query, key, value):
        dtypes.append(query.dtype)
        return jax.lax.erf(kernel(query, key, value))

    with pytest.warns(omp.MixedPrecisionWarning, match="kept in float32"):
        program = jax.make_jaxpr(
            omp.autocast(omp.blockwise(layers, attention=marking), keep="first")
        )(x)
    assert (str(program).count("erf"), dtypes[-1]) == (1, bf16)
