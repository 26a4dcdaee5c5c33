"""`blockwise` on attentions: in XLA's bands, and through a kernel."""

import contextlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax
from jax.experimental.pallas.ops.tpu import splash_attention as splash

import optax_mp as omp
from benchmarks.arithmetic import operations
from tests.helpers import bf16, distance, f16, random_tree, rounding_jit, with_gradient
from tests.slicing.attentions import (
    ATTENTIONS,
    DATA,
    LENGTH,
    LOWEST,
    PARAMS,
    by_einsum,
    by_jax,
    loss_of,
    offsets,
)
from tests.slicing.test_blockwise import largest

SMALL = 2**12


def assert_same(loss, split, params=PARAMS, tolerance=5e-6, below=None):
    """With `below`, no array may have that many elements."""
    actual = with_gradient(split)
    assert below is None or largest(actual, params, DATA) < below
    assert distance(actual(params, DATA), with_gradient(loss)(params, DATA)) < tolerance


def recording(calls):
    def kernel(query, key, value, **options):
        calls.append((key, {name: getattr(x, "shape", x) for name, x in options.items()}))
        return by_jax(query, key, value, **options)

    return kernel


@pytest.mark.parametrize("name", ATTENTIONS)
def test_in_xla_no_scores_and_no_mask_are_whole(name, three_bands):
    loss = loss_of(ATTENTIONS[name][0])
    assert_same(loss, omp.blockwise(loss, max_bytes=2**14), below=LENGTH**2)


@pytest.mark.parametrize("name", ATTENTIONS)
def test_a_kernel_gets_only_what_is_needed(name):
    (attend, expected), calls = ATTENTIONS[name], []
    declines = isinstance(expected, str)
    with (
        pytest.warns(match=f"without the kernel.*{expected}")
        if declines
        else contextlib.nullcontext()
    ):
        assert_same(loss_of(attend), omp.blockwise(loss_of(attend), attention=recording(calls)))
    assert [options for _, options in calls] == ([] if declines else [expected])


@pytest.mark.parametrize("name", ["jax, grouped", "transformers"])
def test_a_kernels_keys_are_not_repeated(name):
    calls = []
    jax.eval_shape(
        omp.blockwise(loss_of(ATTENTIONS[name][0]), attention=recording(calls)), PARAMS, DATA
    )
    assert calls[0][0].shape == (2, LENGTH, 2, 8)


@pytest.mark.parametrize(
    ("name", "share"), [("jax", 1), ("jax, grouped", 9 / 16), ("a sliding window", 42 / 128)]
)
def test_hidden_blocks_are_left_out(name, share):
    """Band `i` of eight has 16 queries, and `16 * (i + 1)` keys; in the window at most 48."""
    loss = loss_of(ATTENTIONS[name][0])
    split, plain = (
        operations("gpu", fn, PARAMS, DATA) for fn in (omp.blockwise(loss, max_bytes=SMALL), loss)
    )
    assert split / plain == share


def by_splash(query, key, value, *, is_causal=False, scale=None):
    mask = (splash.CausalMask if is_causal else splash.FullMask)((query.shape[1], key.shape[1]))
    masks = splash.MultiHeadMask([mask] * query.shape[2])
    kernel = splash.make_splash_mha_single_device(masks, interpret=True)
    query = query * (scale or query.shape[-1] ** -0.5)
    return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (query, key, value))).swapaxes(1, 2)


def test_through_splash_attention():
    params = PARAMS | random_tree(
        {"q": (1, 128, 2, 128), "k": (1, 128, 1, 128), "v": (1, 128, 1, 128)}
    )
    loss = loss_of(lambda q, k, v, _: by_jax(q, k, v, is_causal=True))
    assert_same(loss, omp.blockwise(loss, attention=by_splash), params)


def softmax_with_a_sink(x):
    powers = jnp.exp(x - x.max(-1, keepdims=True))
    return powers / (powers.sum(-1, keepdims=True) + 1)


def normalized_by(total):
    def softmax(x):
        powers = jnp.exp(x - x.max(-1, keepdims=True))
        return powers / total(powers)

    return softmax


def with_a_hole():
    mask = np.tri(LENGTH, dtype=bool)
    mask[3, 90], mask[70, 2] = True, False
    return mask


MASKS = {
    "a diagonal": lambda n, _: offsets() >= n,
    "the future": lambda n, _: offsets() <= n,
    "a window": lambda n, _: abs(offsets()) < 9 + n,
    "a slope": lambda n, _: 2 * jnp.arange(LENGTH)[:, None] + n >= jnp.arange(LENGTH),
    "a prefix": lambda n, _: (offsets() >= 0) | (jnp.arange(LENGTH) < 40 + n),
    "an overflow": lambda n, _: (2 * offsets() + n).astype(jnp.int8) >= 0,
    "a constant with holes": lambda n, _: with_a_hole(),
    "reversed": lambda n, _: (offsets() >= n)[::-1],
    "padded on the left": lambda n, data: (offsets() >= n) & data["left"][:, None, None],
    "or padding": lambda n, data: (offsets() >= n) | ~data["right"][:, None, None],
}
HIDING = {
    "where": lambda x, mask: jnp.where(mask, x, -1e9),
    "added": lambda x, mask: x + jnp.where(mask, 0, LOWEST),
    "a weak filler": lambda x, mask: jnp.where(mask, x, -5.0),
    "a weak bias": lambda x, mask: 4000 * x - 1e4 * ~mask,
    "multiplied": lambda x, mask: x * mask,
    "capped afterwards": lambda x, mask: jnp.tanh(jnp.where(mask, x, -1e9)),
    "scaled afterwards": lambda x, mask: jnp.where(mask, 1e9 * x, -1e9) / 1e9,
    "negated afterwards": lambda x, mask: -jnp.where(mask, x, -1e9),
    "stopped": lambda x, mask: lax.stop_gradient(jnp.where(mask, x, -1e9)),
}
SOFTMAXES = {
    "over the keys": jax.nn.softmax,
    "over the queries": lambda x: jax.nn.softmax(x, -2),
    "over the heads": lambda x: jax.nn.softmax(x, 1),
    "a sink": softmax_with_a_sink,
    "a stopped sum": normalized_by(lambda x: lax.stop_gradient(x.sum(-1, keepdims=True))),
    "a sum of other rows": normalized_by(lambda x: x.sum(-1)[..., None, :]),
}


@pytest.mark.usefixtures("three_bands")
@settings(max_examples=20)
@given(
    st.sampled_from(list(MASKS)),
    st.integers(-1, 1),
    st.sampled_from(list(HIDING)),
    st.just("over the keys") | st.sampled_from(list(SOFTMAXES)),
    st.sampled_from([None, by_jax]),
)
@example("a diagonal", 1, "where", "over the keys", None)
@example("a diagonal", 1, "where", "over the keys", by_jax)
@example("padded on the left", 0, "where", "over the keys", by_jax)
def test_a_near_miss_is_not_taken_for_what_it_is_not(mask, shift, hiding, softmax, kernel):
    def attend(q, k, v, data):
        scores = jnp.einsum("bqd,bkd->bqk", q[:, :, 0], k[:, :, 0])[:, None]
        weights = SOFTMAXES[softmax](HIDING[hiding](scores, MASKS[mask](shift, data)))
        return weights[:, 0] @ v[:, :, 0]

    split = omp.blockwise(loss_of(attend), max_bytes=2**15, attention=kernel)
    with warnings.catch_warnings(action="ignore", category=omp.MixedPrecisionWarning):
        # Scores in the thousands have only so many digits.
        assert_same(loss_of(attend), split, tolerance=1e-2 if hiding == "a weak bias" else 1e-5)


def declining(*args, **options):
    raise NotImplementedError("no heads of this size")


@pytest.mark.parametrize(
    ("fn", "kernel", "message"),
    [
        (lambda x: by_jax(x, x, x), declining, "without the kernel: no heads of this size"),
        (lambda x: ((w := jax.nn.softmax(x @ x.mT)) @ x, w), by_jax, "weights are also returned"),
        (lambda x: x @ x.mT, by_jax, "finds no attention"),
    ],
)
def test_what_a_kernel_does_not_run_draws_a_warning(fn, kernel, message):
    with pytest.warns(omp.MixedPrecisionWarning, match=message):
        assert distance(omp.blockwise(fn, attention=kernel)(PARAMS["q"]), fn(PARAMS["q"])) < 1e-6


@pytest.mark.parametrize("dtype", [bf16, f16])
def test_under_autocast_a_kernel_gets_16_bits_and_centred_keys(dtype):
    padding = by_einsum(lambda x, data: x + jnp.where(data["right"], 0, LOWEST)[:, None, None])
    loss, params = loss_of(padding), PARAMS | {"k": PARAMS["k"] + 100}

    def kernel(*operands, bias):
        assert {x.dtype for x in (*operands, bias)} == {np.dtype(dtype)}
        return by_jax(*(x.astype(float) for x in operands), bias=bias.astype(float))

    split = omp.autocast(omp.blockwise(loss, attention=kernel), dtype)
    assert (
        distance(rounding_jit(jax.grad(split))(params, DATA), with_gradient(loss)(params, DATA)[1])
        < 0.02
    )


def test_bad_arguments():
    loss = loss_of(ATTENTIONS["jax"][0])
    with pytest.raises(ValueError, match="attention must be None, 'auto', 'cudnn' or a function"):
        omp.blockwise(loss, attention="flash")
    with pytest.raises(TypeError, match="Put autocast around blockwise"):
        omp.blockwise(loss, attention="cudnn")(PARAMS, DATA)
    with pytest.raises(TypeError, match=r"one array like its query, \(2, 128, 4, 8\)"):
        omp.blockwise(loss, attention=lambda q, k, v: (q, k))(PARAMS, DATA)


def layers_of(kind):
    def loss(params, data):
        mask = data["documents"][:, None, :, None] == data["documents"][:, None, None]
        mask &= offsets() >= 0

        @jax.checkpoint
        def layer(x, gain):
            return x + by_jax(x * gain, x, x, mask=mask), None

        x = params["q"] @ params["k"][0, :8, 0] / 8**0.5
        if kind == "scanned":
            return jnp.sin(lax.scan(layer, x, params["table"][:2, 0])[0]).sum()
        return jnp.sin(layer(layer(x, 1.0)[0], 2.0)[0]).sum()

    return loss


@pytest.mark.parametrize("kind", ["scanned", "unrolled"])
def test_a_mask_above_the_layers_is_never_whole_and_their_inputs_go_to_the_host(kind, three_bands):
    split = omp.blockwise(loss := layers_of(kind), max_bytes=2**15, offload=True)
    assert "<host>" in str(with_gradient(split).trace(PARAMS, DATA).jaxpr)
    assert_same(loss, split, below=2 * PARAMS["q"].size + 1)


def test_with_no_checkpoint_there_is_nothing_to_offload():
    with pytest.warns(match="no layer to offload. Put jax.checkpoint"):
        omp.blockwise(jnp.sum, offload=True)(PARAMS["q"])
