"""States that release 0.3 saved, and that today's optimizers lay out otherwise, or refuse.

They were written by running this module on that release, and can't be written again.
"""

import pickle

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import serialization

import optax_mp as omp
from tests.helpers import arr, bf16, run
from tests.integration.checkpoint_kinds import FOLDER

MATRIX = {"kernel": (4, 6)}
STACKS = {"narrow": (16, 64, 8), "small": (16, 32, 32), "vectors": (64, 272)}
KINDS = {
    "factored-stacks": (
        omp.mixed_precision(omp.adamw(0.01, moments="factored"), master="stochastic"),
        STACKS,
    ),
    "compressed-centered": (
        omp.mixed_precision(omp.compress_state(optax.rmsprop(0.01, centered=True))),
        MATRIX,
    ),
    "muon-doubtful": (omp.mixed_precision(omp.muon(0.01)), {"table": (4, 6)}),
    "multi-steps": (optax.MultiSteps(omp.mixed_precision(omp.adamw(0.01)), 2), MATRIX),
    "no-master": (omp.adamw(0.01), MATRIX),
}


def tree(shapes, phase):
    """Made by a formula, as random streams may change between versions."""
    return {
        name: arr(np.sin(np.arange(np.prod(shape)) ** 1.5 * (phase + 1)).reshape(shape), bf16)
        for name, shape in shapes.items()
    }


def gradients(shapes, phases):
    return [tree(shapes, phase) for phase in phases]


def write(kind, tx, shapes):
    saved = run(tx, tree(shapes, 0), gradients(shapes, range(1, 5)))
    params, state = run(tx, saved[0], gradients(shapes, (5, 6)), saved[1])
    both = {"saved": saved, "later": omp.master_params(state, params)}
    (FOLDER / f"{kind}.msgpack").write_bytes(serialization.to_bytes(both))
    (FOLDER / f"{kind}.pickle").write_bytes(pickle.dumps(jax.device_get(saved)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(FOLDER / f"{kind}.orbax", saved)


if __name__ == "__main__":
    assert omp.__version__ == "0.3.0"
    for kind, (tx, shapes) in KINDS.items():
        write(kind, tx, shapes)
