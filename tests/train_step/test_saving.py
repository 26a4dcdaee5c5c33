"""Spare memory buys time: `save_matmuls`, and how `train_step` spends a budget on it."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import optax_mp as omp
from benchmarks import llamas
from examples.llama import model as llama
from optax_mp._programs.graph import Call
from tests.fusion.test_auto import calls_of
from tests.helpers import bf16, distance, random_tree, rounding_jit

LAYERS, ROWS, WIDTH = 16, 512, 32
SHAPES = {"a": (WIDTH, 4 * WIDTH), "b": (4 * WIDTH, WIDTH), "c": (WIDTH, WIDTH)}
WEIGHTS = optax.tree.scale(0.1, random_tree({k: (LAYERS, *x) for k, x in SHAPES.items()}))
X = random_tree({"x": (ROWS, WIDTH)})["x"]
SGD, GB = omp.mixed_precision(optax.sgd(1.0)), 10**9
NARROW = 4 * LAYERS * ROWS * WIDTH  # the bytes of a float32 result of "b" in all layers


def model(policy=None, is_scanned=True):
    """The backward pass reads the results of "a" and "b". That of "c" is only added."""

    @functools.partial(jax.checkpoint, policy=policy)
    def layer(x, w):
        hidden = checkpoint_name(jnp.tanh(x @ w["a"]), "hidden")
        return x + jnp.sin(hidden @ w["b"]) @ w["c"], None

    def loss(weights, x):
        if is_scanned:
            return jnp.mean(lax.scan(layer, x, weights)[0] ** 2)
        for index in range(2):
            x, _ = layer(x, {name: w[index] for name, w in weights.items()})
        return jnp.mean(x**2)

    return loss


def matmuls_of(loss, weights=WEIGHTS, x=X):
    program = jax.make_jaxpr(jax.value_and_grad(loss, (0, 1)))(weights, x)
    return [x for x in Call(program).walk() if x.name == "dot_general"]


def repeated(loss, layers=1):
    """The terms of each matmul that runs twice."""
    matmuls = matmuls_of(loss)
    again = [x for x in matmuls if x.equation.params["dimension_numbers"][0] == ((1,), (0,))]
    terms = sorted(x.operands[0].shape[1] for x in again)
    for once in (WIDTH, WIDTH, 4 * WIDTH) * layers:
        terms.remove(once)
    assert len(matmuls) == 9 * layers + len(terms)
    return terms


@pytest.mark.parametrize(
    ("max_bytes", "terms"),
    [
        (NARROW - 1, [WIDTH, 4 * WIDTH]),
        (NARROW, [WIDTH]),
        (5 * NARROW - 1, [WIDTH]),  # "a" alone would fit too, but it is cheaper for its bytes
        (5 * NARROW, []),
    ],
)
def test_it_saves_the_dearest_first_and_changes_no_number(max_bytes, terms, also_as_on_a_gpu):
    loss = omp.save_matmuls(model(), max_bytes)
    assert repeated(loss) == terms
    assert distance(*(jax.jit(jax.grad(fn))(WEIGHTS, X) for fn in (loss, model()))) < 1e-6


def test_unrolled_layers():
    assert len(repeated(model(is_scanned=False), layers=2)) == 4
    assert repeated(omp.save_matmuls(model(is_scanned=False)), layers=2) == []


def test_it_takes_nothing_from_the_users_policy():
    policies = jax.checkpoint_policies
    assert repeated(omp.save_matmuls(model(policies.dots_saveable), 0)) == []
    offloads = policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["hidden"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    program = jax.make_jaxpr(jax.grad(omp.save_matmuls(model(offloads))))(WEIGHTS, X)
    assert "device_put" in str(program)


@pytest.mark.parametrize("max_bytes", [-1, float("nan"), "1GB"])
def test_max_bytes_is_a_number_of_bytes(max_bytes):
    with pytest.raises((TypeError, ValueError), match="max_bytes must be"):
        omp.save_matmuls(model(), max_bytes)


def start():
    return *omp.cast_and_init(SGD, jax.tree.map(jnp.copy, WEIGHTS), bf16), X


def planned(**options):
    return omp.train_step(model(), SGD, **options).plan(*start())


def test_a_cpu_with_no_budget_leaves_the_checkpoints_alone(on_a_cpu):
    plan = planned()
    assert "save_matmuls" not in plan.code
    assert "as their policies say" in str(plan)


def test_a_budget_is_spent_as_far_as_it_goes(on_a_cpu):
    least, most = planned(), planned(max_memory=GB)
    some = planned(max_memory=(least.peak_bytes + most.peak_bytes) / 2)
    plans = least, some, most
    assert [x.remedies for x in plans] == [()] * 3
    assert least.peak_bytes < some.peak_bytes <= some.max_bytes < most.peak_bytes
    assert [x.compiled.as_text().count(" dot(") for x in plans] == [11, 10, 9]
    assert "the matmuls at test_saving.py:" in str(some)
    assert "save their matmuls" in str(most)

    names = dict(jax=jax, jnp=jnp, math=math, omp=omp, optax=optax, loss=model(), tx=SGD)
    exec(some.code, names)
    assert names["step"].lower(*start()).compile().as_text().count(" dot(") == 10
    step = omp.train_step(model(), SGD, max_memory=some.max_bytes)
    assert distance(names["step"](*start()), step(*start())) == 0


@pytest.mark.parametrize(("spare", "saves_all"), [(1.05, False), (1.15, True)])
def test_a_tenth_of_the_pool_is_not_spent(spare, saves_all, on_a_cpu, monkeypatch):
    limit = int(spare * planned(max_memory=GB).peak_bytes)
    sizes = dict(bytes_limit=limit, pool_bytes=limit, largest_free_block_bytes=limit)
    monkeypatch.setattr(jax.Device, "memory_stats", lambda _: sizes | {"bytes_in_use": 0})
    plan = planned()
    assert plan.peak_bytes <= 0.9 * limit
    assert ("save their matmuls" in str(plan)) == saves_all


@pytest.mark.parametrize("products", [None, "float8"])
def test_a_llama_runs_no_matmul_and_no_attention_twice(products, cudnn):
    config, tokens = llamas.TINY._replace(num_key_value_heads=4), np.arange(130).reshape(2, 65)
    weights = optax.tree.scale(0.1, random_tree(llama.shapes(config)))
    loss = omp.autocast(llamas.loss_function(config), attention="auto", products=products)
    gradients = jax.grad(loss), jax.grad(omp.save_matmuls(loss))
    assert [len(calls_of(fn, weights, tokens)) for fn in gradients] == [2, 1]
    # Seven in the layer and the logits', each once forward and twice backward.
    nodes = Call(jax.make_jaxpr(gradients[1])(weights, tokens)).walk()
    assert sum(x.name == "dot_general" and x.operands[0].dtype.itemsize < 4 for x in nodes) == 24
    assert distance(*(rounding_jit(fn)(weights, tokens) for fn in gradients)) < 0.01
