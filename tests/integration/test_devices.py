"""Eight devices. `make test` runs this file in a process of its own, which has them."""

import functools
import re

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_mp as omp
from optax_mp._core.platforms import simulated_platform
from tests import toys
from tests.helpers import (
    INF,
    apply,
    assert_same_bits,
    bf16,
    distance,
    each_pair,
    each_value,
    filled,
    once,
    random_tree,
    run,
    stepper,
    stream,
    vector,
)

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs JAX_NUM_CPU_DEVICES=8")

SHAPES = {
    "a": (128, 512),
    "b": (512, 128),
    "c": (128, 512),
    "attn/query/kernel": (128, 8, 16),
    "bias": (64,),
}
SPECS = {
    "a": P("x"),
    "b": P("x"),
    "c": P(None, "x"),
    "attn/query/kernel": P(None, "x"),
    "bias": P("x"),
}
PARAMS = random_tree(SHAPES, bf16)
GRADIENTS = [*stream(PARAMS, 2), filled(PARAMS, INF), *stream(PARAMS, 1)]


def wrap(*links, **options):
    return omp.mixed_precision(optax.chain(*links), loss_scale=omp.dynamic_loss_scale(4), **options)


CLIP = omp.clip_by_global_norm(1.0)
OPTIMIZERS = {
    "adamw": wrap(CLIP, omp.adamw(0.1)),
    "muon": wrap(
        omp.clip_by_leaf_norm(1.0), omp.muon(0.5, normuon=True), master="remainder", accumulate=2
    ),
    "int8": wrap(
        omp.clip_adaptive(0.1, unitwise=True), omp.adamw(0.1, moments="int8"), master="stochastic"
    ),
    "factored": wrap(
        CLIP, omp.adamw(0.1, moments="factored"), accumulate=2, accumulator_dtype=bf16
    ),
    "muon-int8": wrap(omp.clip_spikes(), omp.clip_by_value(1.0), omp.muon(0.5, moments="int8")),
}


TOLERANCES = {"adamw": 1e-4, "muon": 1e-4, "int8": 5e-3, "factored": 5e-3, "muon-int8": 5e-3}
KINDS = "Auto", "Explicit"


def make_mesh(kind="Auto", count=8):
    return jax.make_mesh(
        (count,), ("x",), (getattr(AxisType, kind),), devices=jax.devices()[:count]
    )


def place(tree, mesh, specs=SPECS):
    return {
        key: jax.device_put(x, NamedSharding(mesh, specs.get(key, P()))) for key, x in tree.items()
    }


def few(tree):
    """A matrix that is sharded by columns, and a leaf that is packed."""
    return {key: tree[key] for key in ("c", "bias")}


def movement(params, state):
    return vector(omp.master_params(state, params)) - vector({key: PARAMS[key] for key in params})


@functools.cache
def on_one_device(tx, part=dict):
    return movement(*run(tx, part(PARAMS), map(part, GRADIENTS)))


def placed_state(tx, params):
    """As it comes back from a step, so that one compile serves all steps."""
    return jax.device_put(tx.init(params), omp.state_shardings(tx, params))


def run_on(mesh, tx, gradients, specs=SPECS):
    params, *gradients = (place(few(x), mesh, specs) for x in (PARAMS, *gradients))
    return run(tx, params, gradients, placed_state(tx, params))


def share_of_one_device(tree):
    leaves = jax.tree.leaves(tree)
    return sum(x.addressable_shards[0].data.nbytes for x in leaves) / sum(x.nbytes for x in leaves)


def largest_result(program, operations):
    lines = re.findall(rf"= (.*?) (?:{operations})(?:-start)?\(", program)
    shapes = [shape for line in lines for shape in re.findall(r"\[([\d,]+)\]", line)]
    return max((np.prod([int(n) for n in shape.split(",")]) for shape in shapes), default=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fully_sharded(name, kind):
    tx, mesh = OPTIMIZERS[name], make_mesh(kind)
    params, gradients = place(PARAMS, mesh), [place(grads, mesh) for grads in GRADIENTS]
    assert share_of_one_device(tx.init(params)) < 0.14
    shardings = omp.state_shardings(tx, params)
    with jax.set_mesh(mesh):
        state = jax.jit(tx.init, out_shardings=shardings)(params)
        outputs = (
            (jax.tree.map(lambda x: x.sharding, params), shardings) if kind == "Auto" else None
        )
        step = (
            jax.jit(functools.partial(apply, tx), out_shardings=outputs)
            .lower(params, state, params)
            .compile()
        )
        for grads in gradients:
            params, state = step(params, state, grads)
    assert share_of_one_device(state) < 0.14
    assert distance(movement(params, state), on_one_device(tx)) < TOLERANCES[name]
    assert (
        0 < largest_result(step.as_text(), "all-gather|all-reduce") < 8192
    )  # half the least large leaf
    assert largest_result(step.as_text(), "all-to-all") or "muon" not in name


@pytest.mark.parametrize(
    ("name", "specs", "kind"),
    [("int8", {}, "Auto"), ("muon", {}, "Explicit"), ("muon", SPECS, "Explicit")],
)
def test_data_parallel_and_without_a_mesh_in_context(name, specs, kind):
    tx = OPTIMIZERS[name]
    params, state = run_on(make_mesh(kind), tx, GRADIENTS, specs=specs)
    assert distance(movement(params, state), on_one_device(tx, few)) < TOLERANCES[name]
    assert specs or len({x.data.__array__().tobytes() for x in params["c"].addressable_shards}) == 1


@pytest.mark.parametrize(
    "kinds", [("Auto", "Auto"), ("Explicit", "Explicit"), ("Explicit", "Auto")]
)
def test_one_odd_matrix_on_two_axes(kinds):
    mesh = jax.make_mesh((2, 4), ("x", "y"), tuple(getattr(AxisType, kind) for kind in kinds))
    x = random_tree({"x": (6, 20)})["x"]
    sharded = jax.device_put(x, NamedSharding(mesh, P("x", "y")))
    assert distance(omp.newton_schulz(sharded), omp.newton_schulz(x)) < 1e-5


@pytest.mark.parametrize(
    ("how", "master"), [("pmap", "full"), ("shard_map", "full"), ("shard_map", "stochastic")]
)
def test_devices_on_an_axis_skip_together(how, master):
    tx, params = (
        wrap(CLIP, omp.adamw(0.1), axis_name="x", master=master),
        random_tree({"a": (3,), "b": (3,)}, bf16),
    )
    params["c"] = jnp.ones(2)

    def step(grads):
        new, state = apply(tx, params, tx.init(params), grads)
        return new, omp.stats(state), state.skipped_leaves

    def one_row(grads):
        return jax.tree.map(lambda x: x[None], step(jax.tree.map(lambda x: x[0], grads)))

    mapped = (
        jax.pmap(step, "x")
        if how == "pmap"
        else jax.jit(jax.shard_map(one_row, mesh=make_mesh(), in_specs=P("x"), out_specs=P("x")))
    )
    copies = jax.tree.map(lambda x: jnp.stack([x] * 8), params)
    assert distance(mapped(copies)[0], copies) > 0.01
    after, stats, culprits = jax.device_get(mapped(copies | {"b": copies["b"].at[5, 0].set(INF)}))
    assert_same_bits(after, copies)
    np.testing.assert_array_equal(stats["loss_scale"], [2] * 8)
    np.testing.assert_array_equal(culprits != 0, [[False, True, False]] * 8)


def test_shard_map_with_averaged_gradients_keeps_the_state_replicated():
    tx, params = wrap(CLIP, omp.muon(), axis_name="x"), random_tree({"w": (4, 8), "b": (3,)}, bf16)

    def step(params, state, grads):
        return apply(tx, params, state, jax.tree.map(lambda g: jax.lax.pmax(g[0], "x"), grads))

    mapped = jax.shard_map(step, mesh=make_mesh(), in_specs=(P(), P(), P("x")), out_specs=P())
    actual = jax.jit(mapped)(
        params, tx.init(params), jax.tree.map(lambda x: jnp.stack([x] * 8), params)
    )
    chex.assert_trees_all_close(
        jax.device_get(actual), run(wrap(CLIP, omp.muon()), params, [params]), rtol=1e-5
    )


@pytest.mark.parametrize("name", ["adamw", "int8"])
def test_a_state_moves_to_fewer_devices(name, tmp_path):
    tx, eight, two = OPTIMIZERS[name], make_mesh(), make_mesh(count=2)
    params, state = run_on(eight, tx, GRADIENTS[:1])
    params = place(params, two)
    shardings = omp.state_shardings(tx, params)
    moved = jax.device_put(state, shardings)
    abstract = jax.tree.map(
        lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), state, shardings
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", abstract)
    assert_same_bits((restored, moved), (state, state))
    assert share_of_one_device(restored) == pytest.approx(0.5, abs=0.01)
    result = run(tx, params, [place(few(g), two) for g in GRADIENTS[1:]], restored)
    assert distance(movement(*result), on_one_device(tx, few)) < TOLERANCES[name]


@pytest.mark.parametrize("kind", KINDS)
def test_carry_over_and_loading_keep_the_shardings(kind):
    mesh, old, new = (
        make_mesh(kind),
        OPTIMIZERS["adamw"],
        wrap(CLIP, omp.adamw(0.1, moments="int8")),
    )
    params, state = run_on(mesh, old, GRADIENTS[:1])
    carried = omp.carry_over(state, params, new.init(params), params)
    params, loaded = omp.with_master_params(
        carried, params, jax.device_get(omp.master_params(state, params))
    )
    assert share_of_one_device(loaded) < 0.14
    grads = [place(few(GRADIENTS[1]), mesh)]
    assert (
        distance(
            movement(*run(new, params, grads, loaded)), movement(*run(old, params, grads, state))
        )
        < 0.05
    )


@pytest.mark.parametrize("name", ["muon", "int8"])  # Muon has a float32 AdamW for the biases
def test_linen_annotations(name):
    tx, mesh = OPTIMIZERS[name], make_mesh()
    boxed = functools.partial(nn.with_partitioning, names=("x", None))
    net = nn.Sequential(
        [
            nn.Dense(n, kernel_init=boxed(nn.initializers.lecun_normal()), param_dtype=bf16)
            for n in (512, 8)
        ]
    )

    def create():
        params = net.init(jax.random.key(0), jnp.ones((1, 512)))
        return params, tx.init(params)

    specs = nn.get_partition_spec(jax.eval_shape(create))
    with jax.set_mesh(mesh):
        params, state = jax.jit(create, out_shardings=specs)()
        assert share_of_one_device(state) < 0.2
        after, state = run(tx, params, [params] * 2, state)
    assert distance(after, params) > 0
    assert share_of_one_device(jax.device_put(state, omp.state_shardings(tx, params))) < 0.15


@pytest.mark.parametrize(("name", "kind"), each_value(["int8", "muon"], KINDS))
def test_nnx_annotations(name, kind):
    with jax.set_mesh(make_mesh(kind)):
        init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "x"))
        net = nnx.List(
            [
                nnx.Linear(n, 512, kernel_init=init, param_dtype=bf16, rngs=nnx.Rngs(0))
                for n in (512, 2)
            ]
        )
        optimizer = nnx.Optimizer(net, OPTIMIZERS[name], wrt=nnx.Param)
        assert share_of_one_device(optimizer.opt_state) < 0.15
        before = vector(nnx.state(net))
        step = nnx.jit(lambda net, optimizer: optimizer.update(net, nnx.state(net)))
        for _ in range(2):
            step(net, optimizer)
    assert distance(nnx.state(net), before) > 0
    assert share_of_one_device(optimizer.opt_state) < 0.15


@pytest.mark.parametrize("name", ["muon", "int8"])
def test_a_sharded_state_beside_replicated_weights(name):
    tx, mesh = OPTIMIZERS[name], make_mesh("Explicit")
    params, *gradients = (place(few(x), mesh, {}) for x in (PARAMS, *GRADIENTS))
    fresh = tx.init(place(params, mesh))  # its counts lie on no mesh yet
    params, state = run(tx, params, gradients, fresh)
    params, state = omp.with_master_params(state, params, omp.master_params(state, params))
    state = omp.carry_over(state, params, fresh, params)
    assert share_of_one_device(params) == 1
    assert share_of_one_device(state) < 0.14
    assert distance(movement(params, state), on_one_device(tx, few)) < TOLERANCES[name]


def test_nnx_optimizer_sharding():
    with jax.set_mesh(make_mesh("Explicit")):
        metadata = dict(out_sharding=(None, None), optimizer_sharding=("x", None))
        net = nnx.Linear(512, 512, kernel_metadata=metadata, param_dtype=bf16, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(net, OPTIMIZERS["adamw"], wrt=nnx.Param)
        before = jax.device_get(nnx.as_pure(nnx.state(net)))
        nnx.jit(lambda net, optimizer: optimizer.update(net, nnx.state(net)))(net, optimizer)
    assert distance(nnx.state(net), run(OPTIMIZERS["adamw"], before, [before])[0]) < 1e-3
    assert share_of_one_device(nnx.state(net)) == 1
    assert share_of_one_device(optimizer.opt_state) < 0.15


def test_packed_moments_of_a_bare_array_stay_replicated():
    params = jnp.ones(128, device=NamedSharding(make_mesh("Explicit"), P("x")))
    shardings = omp.state_shardings(omp.adamw(0.1, moments="int8"), params)
    assert all(sharding.is_fully_replicated for sharding in jax.tree.leaves(shardings))


@pytest.mark.parametrize("made", ["outside", "inside"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_weights_sharded_by_hand(made, wrapped):
    """The state is made outside `shard_map` with nothing packed, or inside, for a `scan`."""
    tx = omp.adamw(0.1, pack_below=0 if made == "outside" else None)
    tx = omp.mixed_precision(tx, axis_name="x" if made == "outside" else None) if wrapped else tx
    params = random_tree({"w": (16, 4)})
    state = tx.init(params)
    specs = jax.tree.map(lambda x: P("x") if x.ndim == 2 else P(), state)

    @jax.shard_map(mesh=make_mesh(), in_specs=(P("x"), specs), out_specs=P("x"))
    def steps(start, state):
        carry = start, state if made == "outside" else tx.init(start)
        return jax.lax.fori_loop(0, 3, lambda _, carry: apply(tx, *carry, start), carry)[0]

    expected, _ = run(optax.adamw(0.1), params, [params] * 3)
    chex.assert_trees_all_close(jax.device_get(jax.jit(steps)(params, state)), expected, atol=1e-6)


def test_the_accelerators_form_with_weights_an_average_and_pieces():
    muon = omp.muon(0.5, normuon=True, split={"c": 2}, dtype=jnp.float32)
    tx = wrap(CLIP, muon, omp.track_ema(0.5), master="remainder", accumulate=2, weighted=True)

    def average(params, state, gradients):
        for weight, grads in enumerate(gradients, 1):
            params, state = stepper(tx)(params, state, grads, weight=weight)
        return vector(omp.ema_params(state, params)) - vector(few(PARAMS)), state

    expected, _ = average(few(PARAMS), tx.init(few(PARAMS)), map(few, GRADIENTS))
    for mesh in map(make_mesh, KINDS):
        params, *gradients = (place(few(x), mesh) for x in (PARAMS, *GRADIENTS))
        with simulated_platform("tpu"):
            actual, state = average(params, placed_state(tx, params), gradients)
        assert share_of_one_device(state) < 0.14
        assert distance(actual, expected) < 1e-4


GROUPS = {
    "a": omp.adamw(0.1, moments="int8_columns"),
    "b": omp.lion(0.1, moments="int8_columns"),
    "c": omp.compress_state(optax.adam(0.1)),
    "rest": omp.adamw(0.1, moments="bfloat16"),
}
COMPACT = wrap(optax.partition(GROUPS, {key: key if key in GROUPS else "rest" for key in PARAMS}))


@pytest.mark.parametrize("kind", KINDS)
def test_compact_formats_shard(kind):
    tx, mesh = COMPACT, make_mesh(kind)
    params = place(PARAMS, mesh)
    state = jax.jit(tx.init, out_shardings=omp.state_shardings(tx, params))(params)
    assert share_of_one_device(state) < 0.14
    result = run(tx, params, [place(g, mesh) for g in GRADIENTS], state)
    assert distance(movement(*result), on_one_device(tx)) < 5e-3


def test_only_the_large_arrays_go_to_the_host():
    tx, params = OPTIMIZERS["adamw"], place(PARAMS, make_mesh())
    state = jax.device_put(
        tx.init(params), omp.state_shardings(tx, params, memory_kind="pinned_host")
    )
    kinds = {(x.size >= 8192, x.sharding.memory_kind) for x in jax.tree.leaves(state)}
    assert kinds == {(True, "pinned_host"), (False, "device")}
    assert share_of_one_device(state) < 0.14
    assert_same_bits(omp.master_params(state, params), omp.cast(PARAMS, jnp.float32))


@pytest.mark.parametrize("products", [None, "float8"])
@pytest.mark.parametrize("kind", KINDS)
def test_autocast_on_a_mesh(kind, products):
    mesh = make_mesh(kind)
    constrain = jax.reshard if kind == "Explicit" else jax.lax.with_sharding_constraint

    def loss(params, x, sharded=True):
        def layer(x, w):
            return jnp.tanh(x @ w / 8), None

        if sharded:
            x = constrain(x, P("x"))
            layer = jax.shard_map(layer, in_specs=(P("x"), P()), out_specs=(P("x"), None))
        return jnp.mean(jax.lax.scan(layer, x @ params[0] / 8, params)[0] ** 2)

    params, x = random_tree({"w": (2, 64, 64), "x": (512, 64)}, bf16).values()
    expected = jax.jit(jax.grad(loss), static_argnums=2)(*omp.cast((params, x), jnp.float32), False)
    with jax.set_mesh(mesh):
        step = jax.jit(jax.grad(omp.autocast(loss, products=products)))
        assert omp.precision_report(step, params, x).share(jnp.float32) == 0
        assert distance(step(params, jax.device_put(x, P("x"))), expected) < (
            0.2 if products else 0.02
        )


FROM_OUTSIDE = wrap(toys.heavy_ball(), omp.adamw(0.1, moments="by_row"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_format_and_an_optimizer_from_outside_shard(kind):
    tx, mesh = FROM_OUTSIDE, make_mesh(kind)
    params, *gradients = (place(few(x), mesh) for x in (PARAMS, *GRADIENTS))
    shardings = omp.state_shardings(tx, params)
    assert toys.velocity(shardings, "c").spec == SPECS["c"]
    state = jax.jit(tx.init, out_shardings=shardings)(params)
    assert share_of_one_device(state) < 0.14
    expected = on_one_device(tx, few)
    assert distance(movement(*run(tx, params, gradients, state)), expected) < 1e-4


def test_factored_moments_under_shard_map_see_the_whole_matrix():
    tx, mesh = omp.scale_by_adam(moments="factored"), make_mesh()
    sizes = np.geomspace(0.01, 1, 512)
    grads = random_tree({"a": (512, 1024)})["a"] * sizes[:, None]
    for spec in (P("x"), P(None, "x")):
        placed = jax.device_put(grads, NamedSharding(mesh, spec))
        specs = jax.tree.map(lambda x: x.spec, omp.state_shardings(tx, placed))
        step = jax.shard_map(tx.update, mesh=mesh, in_specs=(spec, specs), out_specs=(spec, specs))
        actual, _ = jax.jit(step)(placed, tx.init(placed))
        assert distance(actual, once(tx, grads)[0]) < 1e-5


@pytest.mark.parametrize(
    ("each_platform", "kind", "rows"),
    each_pair(["cpu", "gpu", "tpu"], KINDS, [256, 72]),  # summed in blocks, and whole
    indirect=["each_platform"],
)
def test_factored_columns_are_the_same_on_a_mesh(each_platform, kind, rows):
    tx, mesh = omp.scale_by_adam(moments="factored"), make_mesh(kind)
    grads = random_tree({"a": (rows, 512)})["a"] * np.geomspace(0.01, 1, 512)
    placed = jax.device_put(grads, NamedSharding(mesh, P("x")))
    assert distance(once(tx, placed)[0], once(tx, grads)[0]) < 1e-5


def test_a_device_with_no_weight_adds_nothing():
    tx = omp.mixed_precision(optax.sgd(1.0), accumulate=2, weighted=True, axis_name="d")

    def two_calls(grad, weight):
        params, state = jnp.zeros(1), tx.init(jnp.zeros(1))
        for _ in range(2):
            params, state = apply(tx, params, state, grad, weight=weight)
        return params

    # A mean over no tokens is NaN.
    found = jax.pmap(two_calls, "d")(jnp.array([[2.0], [np.nan]]), jnp.array([3.0, 0.0]))
    np.testing.assert_array_equal(found, [[-2], [0]])
