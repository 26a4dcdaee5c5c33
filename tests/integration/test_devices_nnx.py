"""NNX's own tools shape, shard and restore our states."""

import pickle
import subprocess
import sys

import jax
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import optax_mp as omp
from tests.helpers import assert_same_bits, bf16, distance
from tests.integration.checkpoint_kinds import FOLDER
from tests.integration.nnx_run import MODES, make, mesh_of, train

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs JAX_NUM_CPU_DEVICES=8")

OTHERS = {
    "int8": omp.mixed_precision(omp.adamw(1e-2, moments="int8"), accumulate=2),
    "lion": omp.mixed_precision(optax.chain(omp.lion(1e-2, moments="int8"), omp.track_ema(0.9))),
    "normuon": omp.mixed_precision(omp.muon(normuon=True), loss_scale=omp.dynamic_loss_scale()),
    "compressed": omp.fp32_master(omp.compress_state(optax.adam(1e-2))),
}
KILLED_AFTER_SAVING = """
import os, signal, sys
from tests.integration.nnx_run import *
for mode, tx in MODES.items():
    with jax.set_mesh(mesh_of(4)), ocp.StandardCheckpointer() as checkpointer:
        both = make(tx)
        train(*both, (1, 2))
        checkpointer.save(f"{sys.argv[1]}/{mode}", nnx.state(both))
os.kill(os.getpid(), signal.SIGKILL)
"""


def restored(tx, path, devices):
    graph, target = nnx.get_abstract_model(lambda: make(tx), mesh_of(devices))
    with ocp.StandardCheckpointer() as checkpointer:
        return nnx.merge(graph, checkpointer.restore(path, target))


def masters(model, optimizer):
    return nnx.to_pure_dict(omp.master_params(optimizer, nnx.state(model)))


@pytest.mark.parametrize("tx", (MODES | OTHERS).values(), ids=MODES | OTHERS)
def test_nnx_shapes_and_shards_the_state(tx):
    mesh = mesh_of(4)
    with jax.set_mesh(mesh):
        state = nnx.state(make(tx))
        shapes = nnx.state(nnx.eval_shape(lambda: make(tx)))
        placed = jax.device_put(state, nnx.get_named_sharding(state, mesh))
    _, target = nnx.get_abstract_model(lambda: make(tx), mesh)
    for x, shape, wanted in zip(*map(jax.tree.leaves, (placed, shapes, target)), strict=True):
        assert (x.shape, x.dtype, x.sharding) == (shape.shape, shape.dtype, wanted.sharding)
        assert x.shape != (128, 64) or x.sharding.spec == jax.P("x", None)


@pytest.fixture(scope="module")
def killed_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    assert subprocess.run([sys.executable, "-c", KILLED_AFTER_SAVING, folder]).returncode == -9
    return folder


def test_a_killed_run_on_four_devices_resumes_on_two_bit_for_bit(killed_run):
    for mode, tx in MODES.items():
        with jax.set_mesh(mesh_of(4)):
            unbroken = make(tx)
            train(*unbroken, (1, 2))
        with jax.set_mesh(mesh_of(2)):
            resumed = restored(tx, killed_run / mode, 2)
            assert_same_bits(*(jax.tree.leaves(nnx.state(x)) for x in (resumed, unbroken)))
            # Two devices may add in another order than four, so the other run moves there too.
            graph, state = nnx.split(unbroken)
            moved = jax.device_put(state, nnx.get_named_sharding(state, mesh_of(2)))
            unbroken = nnx.merge(graph, moved)
            for both in (resumed, unbroken):
                train(*both, (3, 4))
            assert_same_bits(*(jax.tree.leaves(nnx.state(x)) for x in (resumed, unbroken)))


@pytest.mark.parametrize("library", ["orbax", "pickle", "msgpack"])
@pytest.mark.parametrize("mode", MODES)
def test_an_optimizer_that_0_3_saved_opens_and_continues(mode, library, request):
    if mode == "factored":
        request.getfixturevalue("noise_of_0_5")
    path = FOLDER / f"nnx-{mode}.{library}"
    written = serialization.msgpack_restore(path.with_suffix(".msgpack").read_bytes())
    with jax.set_mesh(mesh_of(2)):
        both = make(MODES[mode])
        state = nnx.state(both)
        if library == "orbax":
            how = ocp.checkpoint_utils.construct_restore_args(state)
            args = ocp.args.PyTreeRestore(state, how, partial_restore=True)
            state = ocp.PyTreeCheckpointer().restore(path, args)
        elif library == "pickle":
            state = pickle.loads(path.read_bytes()).filter(lambda _, x: jax.tree.leaves(x))
        else:
            nnx.replace_by_pure_dict(state, nnx.restore_int_paths(written["saved"]))
        nnx.update(both, state)
        train(*both, (3, 4))
        assert distance(masters(*both), written["later"]) < 5e-4


def test_a_packed_leaf_of_an_nnx_optimizer_is_carried_over():
    with jax.set_mesh(mesh_of(2)):
        model, optimizer = make(MODES["full"])
        train(model, optimizer, (1,))
        params = nnx.state(model)
        fresh = optax.scale_by_adam().init(params)
        adam = omp.carry_over(optimizer, params, fresh, params, same_moments=True)
    assert adam.mu["bias"][...].any()


def test_cast_and_init_keeps_the_shardings():
    by_row = jax.NamedSharding(mesh_of(4), jax.P("x"))
    weights = jax.device_put(jax.numpy.full((128, 64), 1.001), by_row)
    params, state = omp.cast_and_init(MODES["full"], weights, bf16)
    large = [x for x in jax.tree.leaves((params, state)) if x.ndim == 2]
    assert [x.sharding for x in large] == [by_row] * 4
    assert_same_bits(state.master_state.masters, weights)


def test_replicas_weigh_their_gradients_alike():
    tx = omp.mixed_precision(optax.sgd(1.0), accumulate=2, weighted=True, axis_name="d")

    def two_calls(weights):
        _, state = tx.update(1.0, tx.init(0.0), 0.0, weight=weights[0])
        return tx.update(3.0, state, 0.0, weight=weights[1])[0]

    for weights, expected in (([[1, 9], [9, 1]], -2), ([[0, 1], [2, 5]], -2.5)):
        updates = jax.pmap(two_calls, "d", devices=jax.devices()[:2])(jax.numpy.float32(weights))
        assert updates.tolist() == [expected] * 2
