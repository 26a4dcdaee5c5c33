"""`cast_and_init` and `value_and_grad`."""

import functools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import optax_mp as omp
from tests.helpers import assert_same_bits, bf16, f16, f32, random_tree

WEIGHTS = random_tree({"kernel": (4, 6), "norm": (6,)})
SCALED = omp.mixed_precision(optax.sgd(0.1), loss_scale=omp.static_loss_scale(8))
STATE = SCALED.init(WEIGHTS)
X = jnp.ones((3, 4))


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit])
@pytest.mark.parametrize("master", ["full", "remainder"])
def test_masters_and_averages_start_with_every_bit(master, transform):
    tx = omp.mixed_precision(optax.chain(omp.adamw(1), omp.track_ema(0.5)), master=master)
    start = transform(functools.partial(omp.cast_and_init, tx, dtype=bf16, keep="norm"))
    params, state = start(WEIGHTS)
    assert_same_bits(params, omp.cast(WEIGHTS, bf16, keep="norm"))
    assert_same_bits(omp.master_params(state, params), WEIGHTS)
    assert_same_bits(omp.ema_params(state, params), WEIGHTS)
    buffers = [x.unsafe_buffer_pointer() for x in jax.tree.leaves((params, state, WEIGHTS))]
    assert len(set(buffers)) == len(buffers)  # a step may donate them


def test_an_optimizers_own_copy_of_the_weights_has_every_bit():
    tx = omp.mixed_precision(optax.contrib.schedule_free_sgd(0.1))
    assert_same_bits(omp.inner_state(omp.cast_and_init(tx, WEIGHTS, bf16)[1]).z, WEIGHTS)


def test_16_bit_weights_without_masters_are_refused():
    with pytest.raises(ValueError, match="no master"):
        omp.cast_and_init(optax.adam(1e-4), WEIGHTS, bf16)
    params = omp.cast(WEIGHTS, bf16)
    with pytest.raises(ValueError, match="no master"):
        omp.check(optax.adam(1e-4).init(params), params)


def test_the_value_is_true_and_each_gradient_is_scaled():
    def loss(name, a, b, *, power):
        return a**power * b, name

    gradient = omp.value_and_grad(loss, STATE, argnums=(1, -1), has_aux=True)
    assert gradient("text", 3.0, 5.0, power=2) == ((45, "text"), (8 * 30, 8 * 9))


def test_float16_weights_need_a_scaler():
    params, state = omp.cast_and_init(omp.mixed_precision(optax.sgd(0.1)), WEIGHTS, f16)
    with pytest.raises(ValueError, match=r"'kernel' is float16.*dynamic_loss_scale"):
        omp.value_and_grad(optax.tree.sum, state)(params)


@pytest.mark.parametrize("scale", [omp.scale_loss, omp.scale_gradient])
def test_a_loss_that_scales_itself_is_refused_even_if_it_was_traced_before(scale):
    loss = jax.jit(lambda x: scale(x * x, STATE))
    loss(3.0)
    with pytest.raises(ValueError, match="scales itself"):
        omp.value_and_grad(loss, STATE)(3.0)


def test_a_gradient_penalty_nests():
    def penalty(x):
        return omp.unscale(omp.value_and_grad(lambda x: x**3, STATE)(x)[1], STATE)

    assert omp.value_and_grad(penalty, STATE)(2.0) == (12, 8 * 12)


def test_an_equinox_model_gets_the_gradients_of_its_arrays():
    model = eqx.nn.Sequential([eqx.nn.MLP(4, 2, 8, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.0)])

    def loss(model):
        return jax.vmap(model)(X).sum()

    expected = optax.tree.scale(8, eqx.filter_grad(loss)(model))
    chex.assert_trees_all_close(omp.value_and_grad(loss, STATE)(model)[1], expected)


class Net(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))

    def __call__(self, x):
        y = self.linear(x)
        return (self.norm(y) + y).sum()


def test_an_nnx_model_starts_exactly_and_keeps_its_changes():
    given = Net()
    model, optimizer = omp.cast_and_init(SCALED, given, bf16)
    masters = omp.master_params(optimizer, nnx.state(model, nnx.Param))
    assert_same_bits(masters, nnx.state(given, nnx.Param))
    assert (model.linear.kernel.dtype, model.norm.mean.dtype) == (bf16, f32)

    @nnx.jit
    def step(model, optimizer):
        _, grads = omp.value_and_grad(omp.autocast(Net.__call__), optimizer)(model, X)
        optimizer.update(model, grads)

    step(model, optimizer)
    assert model.norm.mean[...].any()
    assert not given.norm.mean[...].any()
    moved = omp.master_params(optimizer, nnx.state(model, nnx.Param))["linear"]["bias"]
    chex.assert_trees_all_close(moved[...], jnp.full(2, -0.3), atol=0.01)


def test_an_nnx_optimizer_says_which_variables_train():
    model, only_linear = Net(), nnx.All(nnx.Param, nnx.PathContains("linear"))
    optimizer = nnx.Optimizer(model, SCALED, wrt=only_linear)
    assert list(omp.value_and_grad(Net.__call__, optimizer)(model, X)[1]) == ["linear"]
