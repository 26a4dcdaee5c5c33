"""`train_step` against the README's loop."""

import functools
import math

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import optax_mp as omp
from optax_mp._programs import liveness
from optax_mp._programs.graph import Call
from optax_mp._train_step import loops, strategies
from tests.helpers import bf16, distance, f16, random_tree

WORDS, WIDTH, KEY = 1024, 64, jax.random.key(0)
TOKENS = np.random.default_rng(0).integers(0, WORDS, (4, 4, 65))
SGD = omp.mixed_precision(optax.sgd(1.0))


def scored(logits, tokens):
    value = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
    return value, {"right": (logits.argmax(-1) == tokens[:, 1:]).mean()}


def plain_tree(layers=2):
    def loss(params, tokens, key):
        def layer(x, inputs):
            w, key = inputs
            return x + jax.nn.gelu(x @ w) * jax.random.bernoulli(key, 0.9, x.shape), None

        inputs = params["layers"], jax.random.split(key, layers)
        x, _ = lax.scan(layer, params["embed"][tokens[:, :-1]], inputs)
        return scored(x @ params["embed"].T, tokens)

    shapes = {"embed": (WORDS, WIDTH), "layers": (layers, WIDTH, WIDTH)}
    return optax.tree.scale(0.1, random_tree(shapes)), loss


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dropout(0.1, deterministic=False)(nn.gelu(nn.Dense(WIDTH)(x))), None


class Linen(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        streams = {"params": True, "dropout": True}
        layers = nn.scan(Layer, variable_axes={"params": 0}, split_rngs=streams, length=2)
        return nn.Dense(WORDS)(layers()(nn.Embed(WORDS, WIDTH)(tokens), None)[0])


def linen():
    def loss(params, tokens, key):
        return scored(Linen().apply(params, tokens[:, :-1], rngs={"dropout": key}), tokens)

    return jax.jit(Linen().init)(KEY, TOKENS[0]), loss


def equinox():
    def loss(model, tokens, key):
        keys = jax.random.split(key, tokens[:, 1:].shape)
        return scored(
            jax.vmap(jax.vmap(lambda x, k: model(x, key=k)))(tokens[:, :-1], keys), tokens
        )

    layers = eqx.nn.Embedding(WORDS, WIDTH, key=KEY), eqx.nn.Dropout(0.1)
    return eqx.nn.Sequential([*layers, eqx.nn.MLP(WIDTH, WORDS, 128, 1, key=KEY)]), loss


def by_hand(loss, tx, dtype):
    @eqx.filter_jit
    def step(params, state, *batch, **extra):
        gradient = omp.value_and_grad(omp.autocast(loss, dtype), state, has_aux=True)
        value, grads = gradient(params, *batch)
        weights, rest = eqx.partition(params, eqx.is_array)
        updates, state = tx.update(grads, state, weights, **extra)
        return eqx.combine(optax.apply_updates(weights, updates), rest), state, value

    return step


def trained(step, tx, weights, dtype):
    params, state = omp.cast_and_init(tx, weights, dtype)
    for index, tokens in enumerate(TOKENS[:2]):
        params, state, value = step(
            params, state, tokens, jax.random.key(index), weight=index + 1.0
        )
    arrays = functools.partial(eqx.filter, filter_spec=eqx.is_array)
    return optax.tree.sub(arrays(omp.master_params(state, params)), arrays(weights)), value


EVERY = "checkpoint", "blockwise", "offload", "step_in_backward"


@pytest.mark.parametrize(
    ("model", "dtype", "remedies"),
    [
        (plain_tree, bf16, ()),
        (plain_tree, f16, EVERY),
        (linen, f16, EVERY[:1]),
        (linen, bf16, EVERY),
        (equinox, bf16, EVERY[1:2]),
        (equinox, f16, EVERY[3:]),
    ],
)
def test_each_form_gives_the_weights_of_the_loop_by_hand(model, dtype, remedies, monkeypatch):
    monkeypatch.setattr(strategies.StepBuilder, "candidates", lambda *_: [remedies])
    monkeypatch.setattr("optax_mp._train_step.transform._LARGEST_BLOCK", 2**18)
    scaler = omp.dynamic_loss_scale(256) if dtype == f16 else None
    inner = optax.chain(omp.clip_by_global_norm(0.1), optax.sgd(1.0, 0.5))
    tx = omp.mixed_precision(inner, loss_scale=scaler, accumulate=2, weighted=True)
    weights, loss = model()
    steps = omp.train_step(loss, tx, has_aux=True), by_hand(loss, tx, dtype)
    actual, expected = (trained(step, tx, weights, dtype) for step in steps)
    # A block rounds its own part of a gradient to 16 bits.
    assert distance(actual[0], expected[0]) < (4e-3 if remedies else 1e-6)
    assert distance(actual[1], expected[1]) < 1e-4


@functools.cache
def deep():
    weights, loss = plain_tree(layers=48)
    arguments = *jax.eval_shape(lambda: omp.cast_and_init(SGD, weights, bf16)), TOKENS[0], KEY
    return loss, arguments, omp.train_step(loss, SGD, has_aux=True).plan(*arguments)


def test_it_takes_only_what_a_budget_needs(on_a_cpu):
    loss, arguments, plain = deep()
    assert (plain.remedies, list(plain.tried)) == ((), [()])
    assert plain.resident_bytes == omp.memory_report(SGD, arguments[0]).total

    def planned(budget):
        return omp.train_step(loss, SGD, has_aux=True, max_memory=budget).plan(*arguments)

    assert planned(plain.peak_bytes).remedies == ()
    plan = planned(0.85 * plain.peak_bytes)
    assert plan.remedies == ("checkpoint",)
    assert plan.peak_bytes <= 0.85 * plain.peak_bytes
    assert "scan at" in str(plan)
    assert "test_train_step.py" in str(plan)
    # The estimate sees no gain beyond the checkpoint's here, so the compiler must tell.
    tight = planned(plan.peak_bytes - 1)
    assert len(tight.remedies) == 2
    assert str(tight).count("too large") == sum(x > tight.max_bytes for x in tight.tried.values())


def test_the_plans_code_makes_the_same_step():
    (weights, loss), form = plain_tree(), strategies.Strategy(("blockwise", "step_in_backward"))
    own = strategies.StepBuilder(
        loss, loops.Loop(SGD, False), True, "auto", {}, jnp.dtype(bf16), 2**18
    )
    names = dict(jax=jax, jnp=jnp, math=math, omp=omp, optax=optax, loss=loss, tx=SGD)
    exec(own.code(form, []), names)
    start, batch = omp.cast_and_init(SGD, weights, bf16), (TOKENS[0], KEY)
    expected = jax.jit(own.step(form))(*start, None, batch, {})
    expected = *expected[:2], expected[3]
    assert distance(names["step"](*start, *batch), expected) == 0


def test_what_cannot_fit_is_refused_with_a_mode_that_would(on_a_cpu):
    arguments = deep()[1]
    adam, count = omp.mixed_precision(omp.adamw(1e-3)), WORDS * WIDTH + 48 * WIDTH**2
    state = jax.eval_shape(adam.init, arguments[0])
    step = omp.train_step(lambda *_: 1 / 0, adam, max_memory=5 * count)  # nothing is even traced
    with pytest.raises(ValueError, match=r"alone take 3.67 MB.*moments='int8'.*4.1 bytes"):
        step.plan(arguments[0], state)
    step = omp.train_step(lambda w: (w @ w).sum(), SGD, max_memory=6.1 * 256**2)
    with pytest.raises(ValueError, match=r"smallest form of the step takes \d.*0.40 MB"):
        step(*omp.cast_and_init(SGD, jnp.eye(256), bf16))


def test_each_shape_gets_one_plan_and_the_old_arrays_are_donated():
    shapes = []

    def loss(w, x, factor):
        shapes.append(x.shape)
        return factor * (w * x).sum()

    step, (params, state) = omp.train_step(loss, SGD), omp.cast_and_init(SGD, jnp.zeros(()), bf16)
    plan, first = step.plan(params, state, np.ones(2), 1.0), params
    traces = len(shapes)
    for length, factor in ((2, 1.0), (2, 2.0), (3, 1.0), (2, 1.0)):
        params, state, _ = step(params, state, np.ones(length), factor)
    assert (params, shapes) == (-11, [(2,)] * traces + [(3,)] * traces)
    assert first.is_deleted()
    assert step.plan(params, state, jax.ShapeDtypeStruct((2,), "float32"), 1.0) is plan


def test_the_estimate_on_paper():
    """Two results of 4 MB are alive at once. The inputs and the sum's fused operand are not."""
    x = jax.ShapeDtypeStruct((1000, 1000), "float32")
    program = jax.make_jaxpr(lambda x: jnp.tanh(x @ x @ x @ x).sum())(x)
    assert liveness.temporary_bytes(Call(program)) == 8e6


@pytest.mark.parametrize("budget", [0, -1, float("nan"), "24GB", True, [1]])
def test_a_budget_is_a_positive_number(budget):
    with pytest.raises((TypeError, ValueError), match="max_memory must be"):
        omp.train_step(jnp.sum, SGD, max_memory=budget)


def test_what_it_does_not_take():
    step, (params, state) = omp.train_step(jnp.sum, SGD), omp.cast_and_init(SGD, jnp.ones(2), bf16)
    mistakes = {
        "Leave tx out": lambda: step(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), state),
        "jitted already": lambda: jax.jit(step)(params, state),
        "can't be hashed": lambda: step(params, state, {1}),
        "no floating-point array": lambda: step(TOKENS, state),
        "some are float16": lambda: step([params, params.astype(f16)], state),
        "Pass loss, not": lambda: omp.train_step(params, SGD),
    }
    for remedy, mistake in mistakes.items():
        with pytest.raises(TypeError, match=remedy):
            mistake()
    assert not params.is_deleted()


def test_a_dropout_rate_is_neither_trained_nor_decayed():
    model, loss = equinox()
    tx = omp.mixed_precision(omp.adamw(0.1, weight_decay=1.0))
    params, state = omp.cast_and_init(tx, model, bf16)
    params, state, _ = omp.train_step(loss, tx, has_aux=True)(params, state, TOKENS[0], KEY)
    for rate in (params[1].p, omp.master_params(state, params)[1].p):
        assert (type(rate), rate) == (float, 0.1)


def test_a_state_that_trained_the_dropout_rate_carries_over():
    model, tx = equinox()[0], omp.mixed_precision(omp.adamw(0.1))
    params = omp.cast(model, bf16)
    grads = jax.tree.map(lambda x: x if eqx.is_inexact_array_like(x) else None, params)
    _, old = tx.update(grads, tx.init(params), params)
    arrays = eqx.filter(params, eqx.is_array)
    state = omp.carry_over(old, params, tx.init(arrays), arrays)
    assert jax.tree.structure(state) == jax.tree.structure(omp.cast_and_init(tx, model, bf16)[1])
    assert optax.tree.get(state, "count") == 1
