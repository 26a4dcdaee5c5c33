"""Float32 models, unchanged, train under `autocast` on 16-bit weights."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_mp as omp
from tests.autocast.test_autocast import layer, with_vjp
from tests.helpers import (
    apply,
    bf16,
    distance,
    each_value,
    f16,
    f32,
    random_like,
    random_tree,
    rounding_jit,
)

X = np.random.default_rng(0).normal(size=(4, 16, 32)).astype(np.float32)
FROZEN = X.astype(bf16)  # closed over in float32, it would be a constant
KEY = jax.random.key(0)
TX = omp.mixed_precision(optax.adam(0.03), loss_scale=omp.dynamic_loss_scale(256))


def error(y):
    return jnp.mean((y - np.tanh(X[..., ::-1])) ** 2)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=np.tri(16, dtype=bool))
        return x + nn.Dense(32)(nn.gelu(nn.Dense(64)(x))), None


def linen():
    net = nn.scan(
        nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
    )()
    return jax.jit(net.init)(KEY, X, None), lambda params: error(net.apply(params, X, None)[0])


def equinox():
    params, static = eqx.partition(eqx.nn.MLP(32, 32, 64, 1, key=KEY), eqx.is_array)
    return params, lambda params: error(jax.vmap(jax.vmap(eqx.combine(params, static)))(FROZEN))


def attention():
    def loss(params):
        heads = with_vjp(layer)(FROZEN, params["in"] / 6).reshape(4, 16, 2, 16)
        mixed = jax.nn.dot_product_attention(heads, heads, heads, is_causal=True).reshape(X.shape)
        return error((X + mixed) @ params["out"] / 6)

    return random_tree({"in": (32, 32), "out": (32, 32)}), loss


@pytest.mark.parametrize(("model", "dtype"), each_value([linen, equinox, attention], [f16, bf16]))
def test_it_trains_with_no_float32_product(model, dtype):
    wide, plain = model()
    params, loss = omp.cast(wide, dtype), omp.autocast(plain, dtype)
    assert omp.precision_report(jax.grad(loss), params).share(f32) == 0

    def step(carry, _):
        value, grads = jax.value_and_grad(lambda p: omp.scale_gradient(loss(p), carry[1]))(carry[0])
        return apply(TX, *carry, grads), value

    _, losses = rounding_jit(lambda carry: jax.lax.scan(step, carry, length=60))(
        (params, TX.init(params))
    )
    assert abs(losses[0] / jax.jit(plain)(wide) - 1) < 0.02
    assert losses[-1] < 0.3 * losses[0]


def test_an_equinox_module_as_an_argument_or_as_the_function():
    mlp = eqx.nn.MLP(32, 32, 64, 1, key=KEY)
    narrow = omp.cast(mlp, f16)
    grads = eqx.filter_grad(omp.autocast(lambda net, x: net(x).sum(), f16))(narrow, X[0, 0])
    assert grads.layers[0].weight.dtype == f16
    assert distance(omp.autocast(narrow, f16)(X[0, 0]), mlp(X[0, 0])) < 3e-3


class Net(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.norm = nnx.Conv(32, 64, (3,), rngs=rngs), nnx.BatchNorm(64, rngs=rngs)
        self.drop, self.out = nnx.Dropout(0.1, rngs=rngs), nnx.Linear(64, 32, rngs=rngs)

    def __call__(self, x):
        return self.out(self.drop(nnx.relu(self.norm(self.conv(x)))))


def test_nnx_keeps_its_batch_statistics_and_random_streams():
    def plain(net, x):
        return error(net(x))

    wide, net, loss = Net(nnx.Rngs(0)), Net(nnx.Rngs(0)), omp.autocast(plain, f16)
    nnx.update(net, omp.cast(nnx.state(net, nnx.Param), f16))
    assert omp.precision_report(nnx.grad(loss), net, X).share(f32) == 0
    for _ in range(2):
        assert abs(loss(net, x=X) / plain(wide, X) - 1) < 0.02
    assert net.drop.rngs.count[...] == 2
    chex.assert_trees_all_close(*(nnx.state(x, nnx.BatchStat) for x in (net, wide)), atol=1e-3)

    @nnx.jit
    def step(net, optimizer):
        value, grads = nnx.value_and_grad(lambda net: omp.scale_gradient(loss(net, X), optimizer))(
            net
        )
        optimizer.update(net, grads)
        return value

    optimizer = nnx.Optimizer(net, TX, wrt=nnx.Param)
    losses = [step(net, optimizer) for _ in range(40)]
    assert losses[-1] < 0.3 * losses[0]
    assert (net.drop.rngs.count[...], net.conv.kernel.dtype) == (42, f16)


def equinox_classifier():
    return eqx.nn.MLP(32, 16, 64, 1, key=KEY), lambda net, x: jax.vmap(net)(x.reshape(-1, 32))


def equinox_attention():
    net = eqx.nn.MultiheadAttention(2, 32, key=KEY)
    return net, lambda net, x: jax.vmap(net)(x, x, x)


def linen_attention():
    net = nn.Sequential([nn.MultiHeadAttention(2), nn.Dense(16)])
    return random_like(jax.eval_shape(net.init, KEY, X), 0, 0.15), net.apply


def nnx_attention():
    return nnx.MultiHeadAttention(2, 32, decode=False, rngs=nnx.Rngs(0)), lambda net, x: net(x)


@pytest.mark.usual_codegen
@pytest.mark.parametrize(
    "model", [equinox_classifier, equinox_attention, linen_attention, nnx_attention]
)
def test_each_frameworks_layouts_run_with_the_compilers_defaults(model):
    net, apply_fn = model()

    def loss(net, x):
        return jax.nn.log_softmax(apply_fn(net, x))[..., 0].mean()

    forms = loss, omp.autocast(loss), omp.autocast(loss, reduce_dtype=f32)
    expected, *gradients = (eqx.filter_jit(eqx.filter_grad(fn))(net, X) for fn in forms)
    assert max(distance(x, expected) for x in gradients) < 0.03
