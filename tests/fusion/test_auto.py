"""`attention="auto"`: what reaches cuDNN, and its numbers by a reference with its arguments."""

import functools
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mp as omp
from benchmarks import cudnn_stand_ins
from benchmarks.device import attentions
from optax_mp._fusion import cudnn_internals, documents, kernels
from optax_mp._programs.graph import Call
from tests.helpers import bf16, distance, f16, random_tree, rounding_jit
from tests.slicing.attentions import ATTENTIONS, DATA, PARAMS, by_jax, loss_of

needs_offsets = pytest.mark.skipif(
    jax.__version_info__ < (0, 11, 2), reason="this JAX scales grouped heads' offsets wrongly"
)


def calls_of(fn, *args):
    """For each call of cuDNN in the program, which of its optional arguments it has."""
    nodes = Call(jax.make_jaxpr(fn)(*args)).walk()
    names = {3: "bias", 4: "lengths", 6: "offsets"}
    calls = (x for x in nodes if x.name == "dot_product_attention_fwd_wrapper")
    return [[name for index, name in names.items() if x.operands[index].size] for x in calls]


def assert_same(loss, *args, calls, dtype=bf16, around=lambda fn: fn, tolerance=0.015):
    fused = omp.autocast(loss, dtype, attention="auto")
    assert calls_of(around(fused), *args) == calls
    actual, expected = (rounding_jit(around(jax.grad(fn)))(*args) for fn in (fused, loss))
    assert distance(actual, expected) < tolerance


@pytest.mark.parametrize("name", ATTENTIONS)
def test_each_spelling(name, cudnn):
    attend, arguments = ATTENTIONS[name]
    calls = []
    if isinstance(arguments, dict) and not arguments.get("local_window_size", (0, 0))[1]:
        calls = [["bias"] if arguments.keys() & {"mask", "bias"} else []]
    if name == "documents" and cudnn_internals.takes_offsets():
        calls.append(["lengths", "offsets"])
    assert_same(loss_of(attend), PARAMS, DATA, calls=calls)


def operands(queries, keys=None, rows=2):
    shape = rows, keys or queries, 2, 8
    return random_tree({"q": (rows, queries, 4, 8), "k": shape, "v": shape, "gain": (4, 1, 1)})


def loss_with(options_of):
    def loss(params, *data):
        mixed = by_jax(*(params[x] for x in "qkv"), **options_of(params, *data))
        return jnp.sin(mixed).sum()

    return loss


ODD = {
    "plain": (33, 33, lambda _: {}, ["lengths"]),
    "odd queries": (33, 32, lambda _: {}, []),
    "causal": (33, 33, lambda _: dict(is_causal=True), []),
    "causal, more queries": (40, 33, lambda _: dict(is_causal=True), ["lengths"]),
    "a window": (33, 33, lambda _: dict(is_causal=True, local_window_size=(5, 0)), []),
    "a mask": (33, 35, lambda _: dict(mask=(np.arange(35) % 3 > 0)[None, None, None]), ["bias"]),
    "a learned bias": (33, 35, lambda x: dict(bias=x["gain"] * jnp.arange(35.0)), ["bias"]),
}


@pytest.mark.parametrize("name", ODD)
def test_an_odd_length_is_padded_by_a_hidden_key(name, cudnn):
    queries, keys, options_of, arguments = ODD[name]
    assert_same(loss_with(options_of), operands(queries, keys), calls=[arguments])


def keys_below(lengths):
    return jnp.arange(32) < lengths[:, None]


PADDED = {
    "jax's lengths": (lambda _, n: dict(key_value_seq_lengths=n, query_seq_lengths=n), "lengths"),
    "causal": (lambda _, n: dict(mask=keys_below(n)[:, None, None], is_causal=True), "lengths"),
    "negated": (lambda _, n: dict(mask=~(n[:, None] <= jnp.arange(32))[:, None, None]), "lengths"),
    "linen's": (
        lambda _, n: dict(mask=nn.make_attention_mask(keys_below(n), keys_below(n)) != 0),
        "lengths",
    ),
    "on the left": (lambda _, n: dict(mask=~keys_below(n)[:, None, None]), "bias"),
    "reversed": (lambda _, n: dict(mask=keys_below(n)[:, None, None, ::-1]), "bias"),
    "in a window": (
        lambda _, n: dict(key_value_seq_lengths=n, is_causal=True, local_window_size=(3, 0)),
        "bias",
    ),
    "for each head": (
        lambda _, n: dict(
            mask=jnp.arange(32) < n[:, None, None, None] - jnp.arange(4)[:, None, None]
        ),
        "bias",
    ),
}


@pytest.mark.parametrize("name", PADDED)
def test_only_padding_that_is_proved_goes_as_a_length(name, cudnn):
    options_of, argument = PADDED[name]
    lengths = np.int32([0, 13, 40])
    assert_same(loss_with(options_of), operands(32, rows=3), lengths, calls=[[argument]])


def same(numbers):
    return numbers[:, None, :, None] == numbers[:, None, None]


PACKED = {
    "causal": lambda _, x: dict(mask=same(x), is_causal=True),
    "both ways": lambda _, x: dict(mask=same(x)),
    "a window": lambda _, x: dict(mask=same(x), is_causal=True, local_window_size=(4, 0)),
    "zero is padding": lambda _, x: dict(mask=same(x) & (x != 0)[:, None, None], is_causal=True),
}
TOKENS = np.arange(64)
ROWS = {
    "a few": (np.where(TOKENS < 25, 1 + TOKENS // 11, 0), True),
    "just enough": (1 + TOKENS // 2, True),
    "too many": (1 + np.minimum(TOKENS, documents.MOST), False),
    "one in two pieces": (1 + (abs(TOKENS - 30) < 2), False),
}


@pytest.mark.parametrize("name", PACKED)
def test_packed_documents(name, cudnn, monkeypatch):
    """Only a row that suits them takes the offsets, whose result is made NaN to show that."""
    monkeypatch.setattr(documents, "_WORKSPACE_BYTES", 2**19)  # two calls, of two heads
    loss, params, has_offsets = (
        loss_with(PACKED[name]),
        operands(64),
        cudnn_internals.takes_offsets(),
    )
    fused = omp.autocast(loss, attention="auto")
    packed_calls = [["lengths", "offsets"]] * 2 * has_offsets
    assert calls_of(fused, params, np.stack([TOKENS] * 2)) == [["bias"], *packed_calls]
    gradients = [rounding_jit(jax.grad(fn)) for fn in (fused, loss)]
    batches = {x: np.stack([1 + TOKENS // 20, row]) for x, (row, _) in ROWS.items()}
    for batch in batches.values():
        assert distance(*(fn(params, batch) for fn in gradients)) < 0.015
    monkeypatch.setattr(documents, "attention", lambda query, **_: query * jnp.nan)
    marked = jax.jit(omp.autocast(loss, attention="auto"))
    for row, batch in batches.items():
        assert np.isnan(marked(params, batch)) == (has_offsets and ROWS[row][1])


@needs_offsets
def test_long_rows_fall_back_to_blocks_and_not_to_a_whole_mask(cudnn, monkeypatch):
    monkeypatch.setattr(kernels, "_LARGEST_MASK", 1000)
    batch = np.stack([TOKENS] * 2)
    assert_same(loss_with(PACKED["causal"]), operands(64), batch, calls=[["lengths", "offsets"]])


@pytest.mark.parametrize(
    ("options_of", "argument"),
    [
        (lambda _, n: dict(is_causal=True), []),
        (PADDED["causal"][0], ["lengths"]),
        (PADDED["on the left"][0], ["bias"]),
        (lambda x, n: dict(bias=x["gain"] * jnp.arange(32.0) / 8), ["bias"]),
        (lambda _, n: dict(mask=same(jnp.arange(32) // n[:, None])), ["bias"]),
    ],
)
def test_under_vmap_of_some_operands_along_any_axis(options_of, argument, cudnn):
    params = operands(32) | random_tree({"q": (2, 3, 32, 4, 8)})
    axes = dict.fromkeys(params) | {"q": 1}

    def around(fn):
        return jax.vmap(jax.jit(fn), (axes, 0))

    lengths = np.int32([[5, 32], [9, 1], [20, 30]])
    assert_same(loss_with(options_of), params, lengths, calls=[argument], around=around)


def test_the_gradient_may_lie_outside_vmap_too(cudnn):
    loss, lengths = loss_with(PADDED["on the left"][0]), np.int32([[5, 3], [9, 1]])

    def total(fn):
        return jax.grad(lambda params: jax.vmap(fn, (None, 0))(params, lengths).sum())

    pair = (omp.autocast(loss, f16, attention="auto"), loss)
    assert distance(*(rounding_jit(total(fn))(operands(32)) for fn in pair)) < 0.003


def attention_of(tokens, size=8, dtype=jnp.float32):
    x = jax.ShapeDtypeStruct((4, tokens, 4, size), dtype)
    return functools.partial(calls_of, omp.autocast(lambda x: by_jax(x, x, x), attention="auto"), x)


def test_it_warns_only_where_large_scores_stay_unfused_on_a_gpu(cudnn):
    assert attention_of(64, size=20)() == attention_of(8)() == []
    with pytest.warns(omp.MixedPrecisionWarning, match="without the kernel.*heads of size 20"):
        assert attention_of(4096, size=20)() == []


def test_on_a_cpu_it_changes_nothing(on_a_cpu):
    loss = loss_of(ATTENTIONS["linen"][0])
    with cudnn_stand_ins.an_h100():
        both = [omp.autocast(loss, attention=x) for x in ("auto", None)]
        assert len({str(jax.make_jaxpr(fn)(PARAMS, DATA)) for fn in both}) == 1
        assert attention_of(4096)() == []


def test_a_gpu_without_cudnn_is_no_error(cudnn, monkeypatch):
    def missing():
        raise RuntimeError("cuDNN is not detected.")

    monkeypatch.setattr(cudnn_stand_ins.cudnn, "check_cudnn_version", missing)
    with pytest.warns(omp.MixedPrecisionWarning, match="there is no cuDNN"):
        assert attention_of(4096)() == []


def test_keep_holds_by_a_scope_and_by_a_number(cudnn):
    def loss(params):
        with jax.named_scope("attn"):
            return by_jax(*(jnp.tanh(params[x] @ jnp.eye(8)) for x in "qkv")).sum()

    assert calls_of(omp.autocast(loss, attention="auto", keep="attn"), operands(32)) == []
    with pytest.warns(omp.MixedPrecisionWarning, match="by its number"):
        assert calls_of(omp.autocast(loss, attention="auto", keep="#0"), operands(32)) == []


@pytest.mark.parametrize("around", [lambda fn: fn, jax.checkpoint])
@pytest.mark.parametrize("inner", ["grad", "jvp"])
def test_train_step_takes_a_loss_with_a_derivative_inside(around, inner, cudnn):
    def loss(params, x):
        model = around(lambda x: jnp.sin(by_jax(x * params["q"], params["k"], params["v"])).sum())
        slope = jax.grad(model)(x) if inner == "grad" else jax.jvp(model, (x,), (x,))[1]
        return model(x) + jnp.mean(slope**2)

    tx, weights, x = omp.mixed_precision(optax.sgd(1.0)), operands(32), jnp.ones((2, 32, 4, 8))
    params, state = omp.cast_and_init(tx, weights, bf16)
    expected = jax.grad(loss)(omp.cast(params, "float32"), x)
    with warnings.catch_warnings(action="error"):
        params, state, _ = omp.train_step(loss, tx, max_memory=1e9)(params, state, x)
    assert distance(optax.tree.sub(weights, omp.master_params(state, params)), expected) < 0.05


@pytest.mark.parametrize("name", attentions.CASES)
def test_each_of_the_checks_for_a_real_device_reaches_cudnn(name, cudnn):
    length, options_of = attentions.CASES[name]
    found = calls_of(
        omp.autocast(loss_with(lambda _: options_of()), attention="auto"), operands(length)
    )
    is_packed = ("packed" in name or "documents" in name) and cudnn_internals.takes_offsets()
    assert found
    assert (["lengths", "offsets"] in found) == is_packed
