"""`step_in_backward`, `blockwise` and `train_step` on eight devices."""

import functools
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_mp as omp
from tests.helpers import bf16, distance, each_pair, random_tree, rounding_jit, with_gradient
from tests.slicing import attentions
from tests.slicing.test_blockwise import largest
from tests.slicing.test_step_in_backward import OPTIMIZERS, STACK, stacks_made

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs JAX_NUM_CPU_DEVICES=8")


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=lambda x: x.name)
def mesh(request):
    with jax.set_mesh(mesh := jax.make_mesh((8,), ("x",), (request.param,))):
        yield mesh


def on(mesh, tree, *axes):
    return jax.device_put(tree, NamedSharding(mesh, P(*axes)))


@pytest.mark.parametrize(
    ("mesh", "name"), [(AxisType.Auto, "adamw"), (AxisType.Explicit, "factored")], indirect=["mesh"]
)
def test_the_step_in_the_backward_pass_keeps_the_shardings_and_the_weights(mesh, name):
    tx = OPTIMIZERS[name][0]
    weights = on(mesh, optax.tree.scale(0.1, random_tree(STACK)), None, "x")
    x = on(mesh, random_tree({"x": (32, 64)})["x"], "x")

    def layer(x, w):
        w = jax.reshard(w, P()) if mesh.explicit_axes else w
        return x + jax.nn.tanh((x * (1 + w["gain"])) @ w["up"]) @ w["down"], None

    def step(params, state):
        loss = omp.autocast(lambda p, x: (jax.lax.scan(layer, x, p)[0] ** 2).mean())
        updates, state = tx.update(jax.grad(loss)(params, x), state, params)
        return optax.apply_updates(params, updates), state

    start = omp.cast_and_init(tx, weights, bf16)
    both = rounding_jit(omp.step_in_backward(step)), rounding_jit(step)
    assert stacks_made(both[0], *start) == []
    ends = [fn(*start) for fn in both]
    before = omp.master_params(*start[::-1])
    assert distance(*(optax.tree.sub(omp.master_params(*x[::-1]), before) for x in ends)) < 0.01
    assert ends[0][0]["up"].sharding.is_equivalent_to(weights["up"].sharding, 3)


@pytest.mark.parametrize("axes", [("x",), (None, "x")], ids=["batch", "sequence"])
def test_blocks_gather_nothing(mesh, axes):
    head, x = random_tree({"head": (16, 512), "x": (8, 256, 16)}).values()
    head, x = on(mesh, head), on(mesh, x, *axes)

    def loss(head, x):
        return jax.nn.logsumexp(x @ head, axis=-1).mean()

    plain, split = map(with_gradient, (loss, omp.blockwise(loss, max_bytes=2**15)))
    assert largest(split, head, x) <= largest(plain, head, x) / 4
    assert distance(split(head, x), plain(head, x)) < 1e-5
    program = split.lower(head, x).compile().as_text()
    assert not re.findall("all-gather|all-to-all|collective-permute", program)


def test_lookups_and_dropout_under_shard_map():
    head, x = random_tree({"head": (16, 512), "x": (8 * 256, 16)}).values()
    mesh = jax.make_mesh((8,), ("x",), (AxisType.Auto,))

    def local(head, x):
        key = jax.random.fold_in(jax.random.key(0), jax.lax.axis_index("x"))
        logits = jax.nn.log_softmax(x @ head * jax.random.bernoulli(key, 0.9, (256, 512)))
        return jax.lax.pmean(logits[jnp.arange(256), jnp.arange(256) * 2].mean(), "x")

    def mapped(fn):
        return jax.shard_map(fn, mesh=mesh, in_specs=(P(), P("x")), out_specs=P())

    blocks = functools.partial(omp.blockwise, max_bytes=2**14)
    expected = jax.jit(jax.value_and_grad(mapped(local)))(head, x)
    for split in map(with_gradient, (blocks(mapped(local)), mapped(blocks(local)))):
        assert largest(split, head, x) < 256 * 512
        assert distance(split(head, x), expected) < 1e-5


def by_batch(mesh):
    """The attentions' inputs, with four times their batch."""
    params, data = jax.tree.map(jnp.asarray, (attentions.PARAMS, attentions.DATA))
    grown = jax.tree.map(lambda x: on(mesh, jnp.concatenate([x] * 4), "x"), (params, data))
    return grown[0] | {"table": on(mesh, params["table"])}, grown[1]


@pytest.mark.usefixtures("three_bands")
@pytest.mark.parametrize(
    ("mesh", "name", "kernel"),
    each_pair(
        [AxisType.Auto, AxisType.Explicit], ["jax, grouped", "documents"], [None, attentions.by_jax]
    ),
    indirect=["mesh"],
)
def test_an_attention_stays_on_its_devices(mesh, name, kernel):
    loss, arguments = attentions.loss_of(attentions.ATTENTIONS[name][0]), by_batch(mesh)
    split = jax.value_and_grad(omp.blockwise(loss, max_bytes=2**14, attention=kernel))
    compiled = jax.jit(split).lower(*arguments).compile()
    assert distance(compiled(*arguments), jax.jit(jax.value_and_grad(loss))(*arguments)) < 1e-5
    assert not re.findall("all-gather|all-to-all|collective-permute", compiled.as_text())


@pytest.mark.usefixtures("three_bands")
@pytest.mark.parametrize("kernel", [None, attentions.by_jax], ids=["xla", "kernel"])
def test_an_attention_under_shard_map(kernel):
    mesh = jax.make_mesh((8,), ("x",), (AxisType.Auto,))
    loss = attentions.loss_of(attentions.ATTENTIONS["linen"][0])
    specs = dict.fromkeys("qkv", P("x")) | {"table": P()}, P("x")
    mapped = jax.shard_map(
        lambda *given: jax.lax.psum(loss(*given), "x"), mesh=mesh, in_specs=specs, out_specs=P()
    )
    split = omp.blockwise(mapped, max_bytes=2**14, attention=kernel)
    assert distance(*(jax.jit(jax.grad(fn))(*by_batch(mesh)) for fn in (split, mapped))) < 1e-5


def test_train_step_has_a_budget_for_each_device_and_keeps_the_shardings(mesh):
    tx = omp.mixed_precision(omp.adamw(1e-2))
    weights = on(mesh, optax.tree.scale(0.1, random_tree({"head": (16, 2048)})), None, "x")
    x = on(mesh, random_tree({"x": (2048, 16)})["x"], "x")

    def loss(params, x):
        head = jax.reshard(params["head"], P()) if mesh.explicit_axes else params["head"]
        return jax.nn.logsumexp(x @ head, axis=-1).mean()

    start = omp.cast_and_init(tx, weights, bf16)
    step, wanted = omp.train_step(loss, tx, max_memory=2e6), jax.jit(loss)(weights, x)
    plan = step.plan(*start, x)
    assert plan.remedies == ("blockwise",)
    assert plan.resident_bytes < 1.01 * 14 * 16 * 2048 / 8
    params, state, value = step(*start, x)
    assert distance(value, wanted) < 1e-3
    large = [x for x in jax.tree.leaves((params, state)) if x.ndim == 2]
    assert [x.sharding for x in large] == [weights["head"].sharding] * 4
    assert step.plan(params, state, x) is plan
