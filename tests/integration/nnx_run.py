"""An `nnx.Optimizer` on a mesh. Run this module on four devices to write the missing fixtures."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx, serialization

import optax_mp as omp
from tests.helpers import bf16
from tests.integration.checkpoint_kinds import FOLDER

MODES = {
    "full": omp.mixed_precision(omp.adamw(1e-2)),
    "remainder": omp.mixed_precision(omp.adamw(1e-2, moments="bfloat16"), master="remainder"),
    "factored": omp.mixed_precision(omp.adamw(1e-2, moments="factored"), master="stochastic"),
    "muon": omp.mixed_precision(omp.muon(1e-2)),
}


def mesh_of(devices):
    auto = (jax.sharding.AxisType.Auto,)
    return jax.make_mesh((devices,), ("x",), auto, devices=jax.devices()[:devices])


def wave(shape, phase=0):
    return jnp.asarray(np.sin(np.arange(np.prod(shape)) ** 1.5 + phase).reshape(shape).astype(bf16))


def make(tx):
    def start(*axes):
        return nnx.with_partitioning(lambda key, shape, dtype: wave(shape), axes)

    inits = dict(kernel_init=start("x", None), bias_init=start("x"))
    model = nnx.Linear(128, 64, param_dtype=bf16, rngs=nnx.Rngs(0), **inits)
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


@nnx.jit
def _step(model, optimizer, grads):
    optimizer.update(model, grads)


def train(model, optimizer, steps):
    for step in steps:
        grads = jax.tree.map(lambda x, step=step: wave(x.shape, step), nnx.state(model))
        _step(model, optimizer, grads)


def write_missing(mode, tx):
    if (path := FOLDER / f"nnx-{mode}.orbax").exists():
        return
    with jax.set_mesh(mesh_of(4)):
        both = make(tx)
        train(*both, (1, 2))
        saved = nnx.state(both)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, saved)
        path.with_suffix(".pickle").write_bytes(pickle.dumps(jax.device_get(saved)))
        pure = serialization.to_state_dict(nnx.to_pure_dict(jax.device_get(saved)))
        train(*both, (3, 4))
        later = nnx.to_pure_dict(omp.master_params(both[1], nnx.state(both[0])))
        path.with_suffix(".msgpack").write_bytes(
            serialization.to_bytes({"saved": pure, "later": later})
        )


if __name__ == "__main__":
    for mode, tx in MODES.items():
        write_missing(mode, tx)
