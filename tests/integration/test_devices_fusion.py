"""cuDNN on eight devices, through its reference. `make test` runs this where there are eight."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_mp as omp
from examples.llama import model as llama
from tests.fusion.test_auto import PACKED, PADDED, calls_of, loss_with, operands
from tests.helpers import bf16, distance, random_tree, rounding_jit

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs JAX_NUM_CPU_DEVICES=8")

MASKS = {
    "lengths": (PADDED["causal"][0], np.arange(8, dtype=np.int32) * 4),
    "documents": (PACKED["causal"], np.arange(32) // np.arange(3, 11)[:, None]),
    "a learned bias": (lambda x, _: dict(bias=x["gain"] * jnp.sin(jnp.arange(32))), np.zeros(8)),
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize(
    ("kind", "shape"),
    [(AxisType.Auto, (8, 1)), (AxisType.Auto, (4, 2)), (AxisType.Explicit, (4, 2))],
)
def test_each_device_attends_to_its_own_rows_and_heads(name, kind, shape, cudnn):
    mesh, (options_of, data) = jax.make_mesh(shape, ("x", "y"), (kind,) * 2), MASKS[name]
    params, loss = operands(32, rows=8), loss_with(options_of)
    expected = jax.jit(jax.grad(loss))(params, data)
    heads = "y" if kind is AxisType.Auto else None  # JAX's own attention can't group Explicit heads
    specs = dict.fromkeys("qkv", NamedSharding(mesh, P("x", None, heads)))
    params = jax.device_put(params, specs | {"gain": NamedSharding(mesh, P())})
    data = jax.device_put(data, NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh) if kind is AxisType.Explicit else contextlib.nullcontext():
        gradient = jax.grad(omp.autocast(loss, attention="auto"))
        assert calls_of(gradient, params, data)
        lowered = rounding_jit(gradient).lower(params, data)
        assert "CustomSPMDPartitioning" not in lowered.as_text()  # whose pointer defeats the cache
        assert "all-to-all" not in (compiled := lowered.compile()).as_text()
        assert distance(compiled(params, data), expected) < 0.015


def test_a_mesh_that_divides_neither_rows_nor_heads_leaves_it_in_xla(cudnn):
    mesh = jax.make_mesh((8,), ("x",), (AxisType.Auto,))
    params = jax.device_put(operands(32, rows=2), NamedSharding(mesh, P(None)))
    loss = loss_with(lambda _: {})
    assert calls_of(omp.autocast(loss, attention="auto"), params) == []
    with pytest.warns(omp.MixedPrecisionWarning, match="divides neither"):
        assert calls_of(omp.autocast(loss, attention="cudnn"), params) == []


def test_under_the_users_shard_map(cudnn):
    mesh, (options_of, data) = jax.make_mesh((8,), ("x",), (AxisType.Auto,)), MASKS["lengths"]
    params, specs = operands(32, rows=8), dict.fromkeys("qkv", P("x")) | {"gain": P()}

    def total(loss):
        @jax.shard_map(mesh=mesh, in_specs=(specs, P("x")), out_specs=P())
        def on_each_device(params, lengths):
            return jax.lax.psum(loss(params, lengths), "x")

        return jax.grad(on_each_device)

    loss = loss_with(options_of)
    pair = total(omp.autocast(loss, attention="auto")), total(loss)
    assert calls_of(pair[0], params, data) == [["lengths"]]
    assert distance(*(rounding_jit(fn)(params, data) for fn in pair)) < 0.015


@pytest.mark.parametrize("remedies", [(), ("blockwise", "step_in_backward")])
def test_the_examples_model_on_packed_rows_through_train_step(remedies, cudnn, monkeypatch):
    """With fewer heads of keys than devices, and weights and batch that are sharded by rows."""
    monkeypatch.setattr(
        "optax_mp._train_step.strategies.StepBuilder.candidates", lambda *_: [remedies]
    )
    config = llama.Config(256, 64, 512, 2, 4, 2, 16, 1e-5, False, 32, (1.0, 0.1) * 4)
    mesh, tx = jax.make_mesh((8,), ("x",), (AxisType.Auto,)), omp.mixed_precision(optax.sgd(1.0))
    weights = optax.tree.scale(0.2, random_tree(llama.shapes(config)))
    batch = np.random.default_rng(0).integers(0, 256, (8, 32)), MASKS["documents"][1]

    def loss(weights, tokens, documents):
        return jax.nn.logsumexp(llama.logits(config, weights, tokens, documents), -1).mean()

    def by_rows(x):
        is_cut = x.ndim > 1 and x.shape[-2] % 8 == 0
        return jax.device_put(x, NamedSharding(mesh, P(*[None] * (x.ndim - 2), *["x"] * is_cut)))

    params, state = omp.cast_and_init(tx, jax.tree.map(by_rows, weights), bf16)
    step, placed = omp.train_step(loss, tx, max_memory=1e9), list(map(by_rows, batch))
    assert "attention='auto'" in step.plan(params, state, *placed).code
    params, state, _ = step(params, state, *placed)
    moved = optax.tree.sub(weights, jax.device_get(omp.master_params(state, params)))
    assert distance(moved, jax.jit(jax.grad(loss))(weights, *batch)) < 0.02
