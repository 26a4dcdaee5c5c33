"""Flax Linen, Flax NNX and Equinox."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from optax.contrib import MuonDimensionNumbers

import optax_mp as omp
from examples import model
from tests.helpers import bf16, f16, f32, random_like

X = np.random.default_rng(0).normal(size=(32, 8)).astype(np.float32)
Y = np.tanh(X[:, :4] - X[:, 4:])
SETUPS = {
    "adamw-float16": (f16, omp.adamw(0.02, pack_below=20), "full"),
    "muon-bfloat16": (bf16, omp.muon(0.05, kernel_order="in_out"), "remainder"),
    "int8": (bf16, omp.adamw(0.02, moments="int8", pack_below=20), "stochastic"),
}


@pytest.fixture(params=SETUPS)
def setup(request):
    dtype, inner, master = SETUPS[request.param]
    inner = optax.chain(omp.clip_by_global_norm(1.0), inner)
    return dtype, omp.mixed_precision(
        inner, loss_scale=omp.dynamic_loss_scale(2**22), master=master
    )


def error(prediction):
    return jnp.mean((prediction.astype(f32) - Y) ** 2)


def assert_trained(losses, state, params, dtype):
    assert losses[-1] < 0.2 * losses[0] < 1  # the reported loss is unscaled
    assert {x.dtype for x in jax.tree.leaves(params)} == {np.dtype(dtype)}
    assert (
        (omp.stats(state)["skipped_total"] > 0)
        == bool(omp.last_overflow(state, params))
        == (dtype == f16)
    )
    chex.assert_trees_all_close(
        omp.master_params(state, params), omp.cast(params, f32), rtol=2**-8, atol=1e-7
    )


@pytest.mark.parametrize("setup", ["adamw-float16"], indirect=True)
def test_linen(setup):
    dtype, tx = setup
    net = nn.Sequential([nn.Dense(16), nn.tanh, nn.Dense(4)])
    state = TrainState.create(
        apply_fn=net.apply, params=omp.cast(net.init(jax.random.key(0), X), dtype), tx=tx
    )

    def step(state, _):
        loss = lambda p: omp.scale_gradient(error(net.apply(p, X.astype(dtype))), state)  # noqa: E731
        value, grads = jax.value_and_grad(loss)(state.params)
        return state.apply_gradients(grads=grads), value

    state, losses = jax.lax.scan(step, state, length=60)
    assert_trained(losses, state, state.params, dtype)
    masters = omp.cast(random_like(state.params, 1), f32)
    params, state = omp.with_master_params(state, state.params, masters)
    chex.assert_trees_all_equal(
        omp.master_params(state, state.params), omp.master_params(state, params), masters
    )


def test_nnx(setup):
    dtype, tx = setup
    options = dict(param_dtype=dtype, rngs=nnx.Rngs(0))
    net = nnx.Sequential(nnx.Linear(8, 16, **options), nnx.tanh, nnx.Linear(16, 4, **options))
    optimizer = nnx.Optimizer(net, tx, wrt=nnx.Param)

    @nnx.jit
    def step(net, optimizer):
        value, grads = nnx.value_and_grad(
            lambda m: omp.scale_gradient(error(m(X.astype(dtype))), optimizer)
        )(net)
        optimizer.update(net, grads)
        return value

    losses = [step(net, optimizer) for _ in range(60)]
    params = nnx.state(net, nnx.Param)
    assert_trained(losses, optimizer, params, dtype)
    carried = omp.carry_over(optimizer, params, nnx.Optimizer(net, tx, wrt=nnx.Param), params)
    chex.assert_trees_all_equal(
        omp.master_params(carried, params), omp.master_params(optimizer, params)
    )
    assert step(net, carried) < 0.2 * losses[0]
    params, loaded = omp.with_master_params(
        optimizer, params, omp.cast(random_like(params, 1), f32)
    )
    nnx.update(net, params)
    assert step(net, loaded) > losses[0]


@pytest.mark.parametrize("setup", ["muon-bfloat16"], indirect=True)
def test_equinox(setup):
    dtype, tx = setup
    params, static = eqx.partition(
        omp.cast(eqx.nn.MLP(8, 4, 16, 1, key=jax.random.key(0)), dtype), eqx.is_array
    )

    def step(carry, _):
        params, state = carry
        value, grads = jax.value_and_grad(
            lambda p: omp.scale_gradient(
                error(jax.vmap(eqx.combine(p, static))(X.astype(dtype))), state
            )
        )(params)
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), value

    (params, state), losses = jax.lax.scan(step, (params, tx.init(params)), length=60)
    assert_trained(losses, state, params, dtype)


def test_equinox_routes_and_integer_leaves_without_gradients():
    params = {"linear": eqx.nn.Linear(2, 8, key=jax.random.key(0)), "steps": jnp.array(3)}
    route = {"weight": MuonDimensionNumbers(1, 0)}
    assert str(omp.muon_routes(params, route)["linear/weight"]) == "muon 2×8"
    for tx in (omp.muon(route=route), omp.adamw(0.1), omp.fp32_master(optax.adam(0.1))):
        updates, _ = jax.jit(tx.update)(
            eqx.filter(params, eqx.is_inexact_array), tx.init(params), params
        )
        assert optax.apply_updates(params, updates)["steps"] == 3


def muon_leaves(params):
    return {path: str(r) for path, r in omp.muon_routes(params).items() if str(r) != "adamw"}


def test_routes_of_a_linen_model():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Conv(8, (3,))(nn.Embed(50, 6)(tokens))
            return nn.Dense(50, name="head")(
                nn.MultiHeadAttention(2, qkv_features=4, name="mix")(nn.LayerNorm()(x))
            )

    params = jax.eval_shape(Net().init, jax.random.key(0), jnp.zeros((1, 5), int))["params"]
    expected = {f"mix/{name}/kernel": "muon 8×4" for name in ("query", "key", "value")}
    assert muon_leaves(params) == expected | {
        "mix/out/kernel": "muon 4×8",
        "Conv_0/kernel": "muon 18×8",
    }


def test_routes_of_an_nnx_transformer():
    params = jax.eval_shape(lambda: model.initial_params(model.Size(layers=1)))
    expected = {
        f"blocks/0/attn/{name}/kernel": "muon 64×64" for name in ("query", "key", "value", "out")
    }
    assert muon_leaves(params) == expected | {
        "blocks/0/up/kernel": "muon 64×256",
        "blocks/0/down/kernel": "muon 256×64",
    }
