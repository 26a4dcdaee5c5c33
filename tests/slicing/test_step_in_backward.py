"""`step_in_backward` against the plain step."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax

import optax_mp as omp
from benchmarks.arithmetic import operations
from optax_mp._core.platforms import simulated_platform
from tests.helpers import (
    apply,
    assert_same_bits,
    bf16,
    distance,
    f16,
    f32,
    muon_tolerance,
    random_tree,
    rounding_jit,
)

LAYERS, WIDTH, HIDDEN = 3, 64, 128
STACK = {"up": (LAYERS, WIDTH, HIDDEN), "down": (LAYERS, HIDDEN, WIDTH), "gain": (LAYERS, WIDTH)}
TOKENS = np.random.default_rng(0).integers(0, 160, (100, 8, 17))
CLIP, wrap = omp.clip_by_global_norm(0.5), omp.mixed_precision


def layer(x, w):
    return x + jnp.tanh((x * (1 + w["gain"])) @ w["up"]) @ w["down"]


def scanned(x, stack, around=lambda fn: fn):
    return lax.scan(lambda x, w: (around(layer)(x, w), None), x, stack)[0]


def unrolled(x, layers, around=lambda fn: fn):
    return functools.reduce(around(layer), layers, x)


def model(kind, around=lambda fn: fn):
    """Float32 weights, and a loss. The head is tied to the embedding."""
    stacks = [optax.tree.scale(0.1, random_tree(STACK, seed=seed)) for seed in range(2)]
    layers = {
        "scanned": stacks[:1],
        "two scans": stacks,
        "unrolled": [[jax.tree.map(lambda x, i=i: x[i], stacks[0]) for i in range(2)]],
    }[kind]

    def loss(params, tokens):
        x = params["embed"][tokens[:, :-1]]
        for stack in params["layers"]:
            x = (unrolled if kind == "unrolled" else scanned)(x, stack, around)
        logits = (x @ params["embed"].T).astype(f32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    return {"embed": random_tree({"x": (160, WIDTH)})["x"] / 10, "layers": layers}, loss


def step_of(tx, loss):
    def step(params, state, tokens, factor=1.0):
        value, grads = omp.value_and_grad(lambda p: factor * loss(p, tokens), state)(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, omp.stats(state) | {"loss": value}

    return step


def both_steps(tx, loss):
    """In the backward pass, and plain."""
    plain = step_of(tx, loss)
    return rounding_jit(omp.step_in_backward(plain)), rounding_jit(plain)


def train(step, start, steps, overflow_at=None):
    params, state = start
    for index in steps:
        params, state, log = step(
            params, state, TOKENS[index], np.inf if index == overflow_at else 1.0
        )
    return params, state, log


def backward_scans(jitted, *args):
    equations = jitted.trace(*args).jaxpr.eqns
    return [x for x in equations if x.primitive.name == "scan" and x.params["reverse"]]


def stacks_made(jitted, *args):
    """The large results of the step's scans that it doesn't update in place."""
    found = []
    for equation in backward_scans(jitted, *args):
        body = jax.tree.leaves(equation.params["jaxpr"])[0].out_avals
        stacked = (x.aval for x, y in zip(equation.outvars, body) if x.aval.ndim > y.ndim)
        found += [x for x in stacked if x.size >= LAYERS * WIDTH * HIDDEN]
    return found


def muon(**options):
    return omp.muon(0.01, stacked={"layers": 1}, **options)


# With the number of backward passes.
OPTIMIZERS = {
    "adamw": (wrap(optax.chain(CLIP, omp.adamw(1e-2))), 2),
    "remainder": (wrap(omp.adamw(1e-2, moments="bfloat16", nesterov=True), master="remainder"), 2),
    "factored": (
        wrap(optax.chain(CLIP, omp.adamw(1e-2, moments="factored")), master="stochastic"),
        2,
    ),
    "int8": (wrap(omp.adamw(1e-2, moments="int8"), master="stochastic"), 2),
    "int8_columns": (wrap(omp.adamw(1e-2, moments="int8_columns")), 2),
    "lion": (wrap(optax.chain(omp.lion(1e-3, moments="int8"), omp.track_ema(0.9))), 2),
    "muon": (wrap(optax.chain(CLIP, muon(normuon=True, split={"up": 2}))), 2),
    "compressed": (wrap(omp.compress_state(optax.adabelief(1e-2))), 2),
    "optax": (wrap(optax.chain(optax.clip_by_global_norm(0.5), optax.lion(1e-3))), 2),
    "lamb": (wrap(optax.lamb(1e-2)), 3),
    "accumulate": (
        wrap(optax.chain(CLIP, omp.adamw(1e-2)), accumulate=2, accumulator_dtype=bf16),
        2,
    ),
    "one pass": (wrap(omp.adamw(1e-2, moments="factored"), skip_nonfinite=False), 1),
    "one pass, accumulate": (
        wrap(optax.chain(CLIP, omp.adamw(1e-2)), accumulate=2, skip_nonfinite=False),
        1,
    ),
    "flat": (optax.chain(omp.dynamic_loss_scale(4), CLIP, omp.fp32_master(omp.adamw(1e-2))), 3),
}


def assert_same_run(both, start, steps=range(4), tolerance=2e-3):
    """Each step starts both from one state: a 16-bit model amplifies a last bit of a weight."""
    for index in steps:
        actual, expected = (fn(*start, TOKENS[index], np.inf if index == 1 else 1.0) for fn in both)
        before = omp.master_params(*start[::-1])
        moved = [optax.tree.sub(omp.master_params(x[1], x[0]), before) for x in (actual, expected)]
        for x, y in zip(*(jax.tree.leaves((m, s[1])) for m, s in zip(moved, (actual, expected)))):
            # A remainder wraps around where its weight rounds the other way; `moved` has its value.
            is_remainder = x.dtype == jnp.int16
            assert (
                is_remainder or np.array_equal(x, y, equal_nan=True) or distance(x, y) < tolerance
            )
        assert jax.tree.structure(actual) == jax.tree.structure(expected)
        for key, value in expected[2].items():
            np.testing.assert_allclose(actual[2][key], value, rtol=1e-3)
        start = expected[:2]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_steps_layer_by_layer(name):
    (tx, count), (weights, loss) = OPTIMIZERS[name], model("scanned", jax.checkpoint)
    start, both = omp.cast_and_init(tx, weights, bf16), both_steps(tx, omp.autocast(loss))
    assert [len(stacks_made(step, *start, TOKENS[0], 1.0)) for step in both] == [0, 2]
    assert len(backward_scans(both[0], *start, TOKENS[0], 1.0)) == count
    assert_same_run(both, start, tolerance=muon_tolerance(2e-3) if name == "muon" else 2e-3)


def test_muon_steps_layer_by_layer_in_a_gpus_float16():
    with simulated_platform("gpu"):
        test_each_optimizer_steps_layer_by_layer("muon")


@settings(max_examples=3)
@given(
    st.sampled_from(["scanned", "two scans", "unrolled"]),
    st.sampled_from([name for name in OPTIMIZERS if name != "muon"]),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
@example("two scans", "factored", True, True, False)
@example("unrolled", "accumulate", False, True, True)
def test_any_model_with_any_optimizer(kind, name, checkpointed, cast, frozen):
    weights, loss = model(kind, jax.checkpoint if checkpointed else lambda fn: fn)
    tx = OPTIMIZERS[name][0]
    if frozen:
        labels = jax.tree.map_with_path(lambda path, _: "up" in str(path), weights)
        tx = optax.partition({True: optax.set_to_zero(), False: tx}, labels)
    both = both_steps(tx, omp.autocast(loss) if cast else loss)
    assert_same_run(both, omp.cast_and_init(tx, weights, bf16))


@pytest.mark.usual_codegen
@pytest.mark.parametrize("kind", ["scanned", "unrolled"])
def test_a_hundred_steps_in_float16_are_the_plain_ones_and_a_checkpoint_goes_both_ways(
    kind, on_a_cpu
):
    tx = wrap(
        omp.adamw(1e-3, moments="bfloat16"),
        loss_scale=omp.dynamic_loss_scale(256),
        master="stochastic",
    )
    weights, loss = model(kind)
    start = jax.jit(lambda weights: omp.cast_and_init(tx, weights, f16))(weights)
    in_backward, plain = both_steps(tx, omp.autocast(loss, f16))
    expected, saved = train(plain, start, range(100), overflow_at=40), start
    for step, steps in (
        (in_backward, range(50)),
        (plain, range(50, 60)),
        (in_backward, range(60, 100)),
    ):
        *saved, log = train(step, saved, steps, overflow_at=40)
        saved = serialization.from_bytes(list(start), serialization.to_bytes(saved))
    assert log["skipped_total"] == 1
    assert_same_bits((saved[0], saved[1].master_state), (expected[0], expected[1].master_state))


def test_an_unrolled_model_runs_its_backward_pass_twice_or_once():
    weights, loss = model("unrolled")
    for name, ratio in (("adamw", 5 / 3), ("one pass", 1)):
        tx = OPTIMIZERS[name][0]
        args, plain = (*omp.cast_and_init(tx, weights, bf16), TOKENS[0]), step_of(tx, loss)
        both = [operations("gpu", step, *args) for step in (omp.step_in_backward(plain), plain)]
        assert both[0] / both[1] == pytest.approx(ratio)


def test_an_optimizer_that_mixes_the_layers_is_right_and_draws_a_warning():
    def smoothed(grads, _):
        return jax.tree.map(lambda g: g + jnp.roll(g, 1, 0) if g.shape[-1] == HIDDEN else g, grads)

    tx, (weights, loss) = (
        wrap(optax.chain(optax.stateless(smoothed), optax.sgd(0.1))),
        model("scanned"),
    )
    start = omp.cast_and_init(tx, weights, bf16)
    with pytest.warns(
        omp.MixedPrecisionWarning, match=r"layers/0/up \(3, 64, 128\), for \w+ at .*test_step"
    ) as said:
        assert_same_run(both_steps(tx, loss), start)
    assert "down" not in str(said[0].message)


def test_a_model_that_is_called_twice_or_in_a_loop_runs_once_and_draws_a_warning():
    tx, (weights, once) = OPTIMIZERS["adamw"][0], model("scanned")
    arguments = *omp.cast_and_init(tx, weights, bf16), TOKENS[0]
    losses = {
        "Join the batches": lambda p, x: once(p, x[:4]) - once(p, x[4:]),
        "inside a loop": lambda p, x: lax.map(
            functools.partial(once, p), x.reshape(2, 4, -1)
        ).sum(),
    }
    for remedy, loss in losses.items():
        plain = step_of(tx, loss)
        with pytest.warns(omp.MixedPrecisionWarning, match=remedy) as said:
            work = operations("gpu", omp.step_in_backward(plain), *arguments)
        assert work == operations("gpu", plain, *arguments)
        assert str(said[0].message).count("layers/0/up") <= 1


@pytest.mark.parametrize("inner", [optax.adamw(1e-2), omp.adamw(1e-2)], ids=["optax", "ours"])
def test_layers_along_the_second_axis(inner):
    def turned(params):
        return params | {"layers": jax.tree.map(lambda x: x.swapaxes(0, 1), params["layers"])}

    tx, (weights, of_stacks) = wrap(optax.chain(CLIP, inner)), model("scanned")
    start = omp.cast_and_init(tx, turned(weights), bf16)
    loss = omp.autocast(lambda params, tokens: of_stacks(turned(params), tokens))
    both = both_steps(tx, loss)
    assert stacks_made(both[0], *start, TOKENS[0], 1.0) == []
    assert_same_run(both, start, range(1))


def test_a_function_with_no_gradient_is_refused_and_one_inside_a_loop_draws_a_warning():
    with pytest.raises(ValueError, match=r"takes no gradient.*whole train step"):
        omp.step_in_backward(jnp.tanh)(1.0)
    with pytest.warns(omp.MixedPrecisionWarning, match="inside a loop"):
        assert omp.step_in_backward(lambda x: lax.map(jax.grad(jnp.square), x))(jnp.ones(1)) == 2


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        hidden = nn.BatchNorm(use_running_average=False)(nn.Dense(HIDDEN)(x))
        return x + nn.Dense(WIDTH)(nn.Dropout(0.1, deterministic=False)(nn.relu(hidden))), None


X, KEY = random_tree({"x": (16, WIDTH)})["x"], jax.random.key(0)
SGD = wrap(optax.chain(CLIP, optax.sgd(0.1, momentum=0.9)))


def test_linen_with_dropout_and_batch_statistics():
    axes, rngs = {"params": 0, "batch_stats": 0}, {"params": True, "dropout": True}
    net = nn.scan(Block, variable_axes=axes, split_rngs=rngs, length=LAYERS)()
    variables = jax.jit(net.init)(KEY, X, None)

    def step(state, statistics):
        def loss(params):
            given = {"params": params, "batch_stats": statistics}
            (y, _), new = net.apply(given, X, None, rngs={"dropout": KEY}, mutable="batch_stats")
            return jnp.mean(y**2), new

        (_, new), grads = omp.value_and_grad(loss, state, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads), new

    args = (
        TrainState.create(apply_fn=None, params=variables["params"], tx=SGD),
        variables["batch_stats"],
    )
    in_backward = jax.jit(omp.step_in_backward(step))
    assert stacks_made(in_backward, *args) == []
    assert distance(in_backward(*args), jax.jit(step)(*args)) < 1e-6


def test_nnx_keeps_its_changes():
    def make():
        layers = nnx.vmap(lambda key: nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(key)))
        net = nnx.Dict(
            layers=layers(jax.random.split(KEY, LAYERS)), drop=nnx.Dropout(0.5, rngs=nnx.Rngs(1))
        )
        return omp.cast_and_init(SGD, net, bf16)

    def loss(net):
        run = nnx.scan(lambda x, layer: jnp.tanh(layer(x)), out_axes=nnx.Carry)
        return jnp.mean(run(net.drop(X), net.layers) ** 2)

    def step(net, optimizer):
        value, grads = omp.value_and_grad(loss, optimizer)(net)
        optimizer.update(net, grads)
        return value

    runs = []
    for fn in map(nnx.jit, (omp.step_in_backward(step), step)):
        net, optimizer = make()
        runs.append(([fn(net, optimizer) for _ in range(3)], nnx.state(optimizer)))
    assert distance(*runs) < 1e-5


def test_equinox():
    net = eqx.filter_vmap(lambda key: eqx.nn.MLP(WIDTH, WIDTH, HIDDEN, 1, key=key))(
        jax.random.split(KEY, LAYERS)
    )

    def loss(net):
        arrays, static = eqx.partition(net, eqx.is_array)
        y, _ = lax.scan(lambda x, w: (x + jax.vmap(eqx.combine(w, static))(x), None), X, arrays)
        return jnp.mean(y**2)

    def step(net, state):
        params, static = eqx.partition(net, eqx.is_array)
        updates, state = SGD.update(omp.value_and_grad(loss, state)(net)[1], state, params)
        return eqx.combine(optax.apply_updates(params, updates), static), state

    state = SGD.init(eqx.filter(net, eqx.is_array))
    runs = [eqx.filter_jit(fn)(net, state) for fn in (omp.step_in_backward(step), step)]
    assert distance(*(eqx.filter(x, eqx.is_array) for x in runs)) < 1e-6


@pytest.mark.filterwarnings("ignore:step_in_backward keeps")  # the first step's weights
@pytest.mark.parametrize("kind", ["scanned", "unrolled"])
def test_two_steps_in_one_function_and_effects_in_their_order(kind):
    weights, loss = model(kind)
    one, seen = step_of(SGD, loss), []

    def two(params, state):
        for tokens in TOKENS[:2]:
            params, state, log = one(params, state, tokens)
            jax.debug.callback(lambda x: seen.append(float(x)), log["grad_norm"], ordered=True)
        return params, state

    runs = [jax.jit(fn)(weights, SGD.init(weights)) for fn in (omp.step_in_backward(two), two)]
    jax.effects_barrier()
    assert distance(*runs) < 1e-6
    assert seen[:2] == pytest.approx(seen[2:], rel=1e-5)


def test_without_the_skip_an_inf_counts_as_zero_and_is_told():
    tx, params = wrap(optax.sgd(1.0), skip_nonfinite=False), {"a": jnp.zeros(3), "b": jnp.zeros(1)}
    grads = {"a": jnp.array([np.inf, 3, np.nan]), "b": jnp.array([4.0])}
    updates, state = tx.update(grads, tx.init(params), params)
    stats = omp.stats(state)
    assert (updates["a"].tolist(), stats["grad_norm"], stats["zeroed"], stats["skipped"]) == (
        [0, -3, 0],
        5,
        True,
        False,
    )
    assert omp.last_overflow(state, params) == ["a"]
    for flag in ("skip_step", "found_overflow"):
        updates, after = tx.update(optax.tree.ones_like(params), state, params, **{flag: True})
        assert (updates["b"], omp.stats(after)["skipped"], omp.stats(after)["zeroed"]) == (
            0,
            True,
            False,
        )
    with pytest.raises(ValueError, match="can't go with dynamic_loss_scale"):
        wrap(optax.sgd(1.0), skip_nonfinite=False, loss_scale=omp.dynamic_loss_scale())
    flat = optax.chain(omp.dynamic_loss_scale(), tx)
    with pytest.raises(ValueError, match="can't go with dynamic_loss_scale"):
        flat.update(grads, flat.init(params), params)


@pytest.mark.parametrize(
    "reduction",
    [jnp.max, jnp.min, lambda x: jnp.any(x == 3), lambda x: jnp.all(x < 3)],
    ids=["max", "min", "any", "all"],
)
def test_a_reduction_of_the_gradient_takes_all_layers(reduction):
    scales = np.array([2, 3, 1], np.float32)  # each layer's gradient, in every element

    def step(stack):
        def loss(stack):
            return lax.scan(lambda y, x: (y + (x[0] * x[1]).sum(), None), 0.0, (stack, scales))[0]

        return reduction(jax.grad(loss)(stack))

    stack = jnp.ones(STACK["up"])
    assert stacks_made(jax.jit(omp.step_in_backward(step)), stack) == []
    assert omp.step_in_backward(step)(stack) == reduction(scales)


@pytest.mark.parametrize("unroll", [False, True], ids=["scanned", "listed"])
def test_where_activations_set_the_peak_the_plain_step_runs(unroll):
    def loss(params, x):
        layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None))
        for w in params["layers"]:
            x = layer(x, w)[0] if unroll else lax.scan(layer, x, w)[0]
        return jax.nn.logsumexp(x @ params["head"], -1).mean()

    def step_of(loss):
        return lambda params, x: apply(SGD, params, SGD.init(params), jax.grad(loss)(params, x))[0]

    def traced(step, rows):
        return str(jax.make_jaxpr(step)(params, jax.ShapeDtypeStruct((rows, 512), jnp.float32)))

    layers = [jnp.ones((512, 512))] * 8 if unroll else [jnp.ones((8, 512, 512))]
    params, plain = {"layers": layers, "head": jnp.ones((512, 2048))}, step_of(loss)
    with pytest.warns(UserWarning, match=r"nothing.*\(65536, 2048\).*in_backward.py.*blockw"):
        assert traced(omp.step_in_backward(plain), 65536) == traced(plain, 65536)
    in_blocks = step_of(omp.blockwise(loss, max_bytes=2**25))
    with pytest.warns(UserWarning, match=r"nothing.*at most 0\.\d% of the step's temporaries"):
        assert traced(omp.step_in_backward(in_blocks), 65536) == traced(in_blocks, 65536)
    # At 8192 rows, the gradient that the blocks' loop stacks is larger than all weights.
    for step, rows in ((plain, 64), (in_blocks, 8192)):
        assert traced(omp.step_in_backward(step), rows) != traced(step, rows)
