"""One optimizer for each kind of state. Run this module to write the fixtures that are missing.

A committed fixture is never written again: a later version must open it, or migrate it.
"""

import functools
import pickle
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import serialization

import optax_mp as omp
from tests.helpers import INF, arr, bf16, f16, f32, filled, run

FOLDER = Path(__file__).parent / "checkpoints"
RATE = optax.linear_schedule(0.1, 0.01, 20)
SCALER = omp.dynamic_loss_scale(8, growth_interval=3)


def weighing(tx):
    return optax.GradientTransformationExtraArgs(tx.init, functools.partial(tx.update, weight=3))


def transposed(tx):
    """`tx`, shown the kernel as 70 rows, so that it has long columns."""
    flip = functools.partial(jax.tree.map, jax.numpy.transpose)

    def update(grads, state, params):
        updates, state = tx.update(flip(grads), state, flip(params))
        return flip(updates), state

    return optax.GradientTransformation(lambda params: tx.init(flip(params)), update)


def tiled(tx):
    """`tx`, shown the kernel 40 times over, so that it is a large matrix."""
    tile = functools.partial(
        jax.tree.map, lambda x: jax.numpy.tile(x, (40, 1)) if x.ndim == 2 else x
    )

    def update(grads, state, params):
        updates, state = tx.update(tile(grads), state, tile(params))
        return jax.tree.map(lambda x, like: x[: len(like)], updates, grads), state

    return optax.GradientTransformation(lambda params: tx.init(tile(params)), update)


KINDS = {
    "zeroing": omp.mixed_precision(omp.adamw(RATE), skip_nonfinite=False),
    "full": omp.mixed_precision(
        optax.chain(omp.clip_by_global_norm(1.0), omp.adamw(RATE, pack_below=20)),
        loss_scale=SCALER,
        accumulate=3,
    ),
    "remainder": omp.mixed_precision(
        optax.chain(omp.clip_spikes(warmup=2), omp.muon(RATE, normuon=True)),
        loss_scale=omp.static_loss_scale(8),
        master="remainder",
    ),
    "stochastic-int8": omp.mixed_precision(
        omp.adamw(RATE, moments="int8", pack_below=20), master="stochastic", seed=5
    ),
    "muon-int8": omp.mixed_precision(omp.muon(RATE, moments="int8")),
    "flat": optax.chain(SCALER, omp.clip_by_leaf_norm(1.0), omp.fp32_master(omp.adamw(RATE))),
    "bfloat16-ema": omp.mixed_precision(
        optax.chain(omp.muon(RATE, moments="bfloat16"), omp.track_ema(0.9))
    ),
    "weighted": weighing(
        omp.mixed_precision(omp.adamw(RATE, mu_dtype=bf16), accumulate=3, weighted=True)
    ),
    "int8-columns": omp.mixed_precision(
        transposed(omp.adamw(RATE, moments="int8_columns", pack_below=20))
    ),
    "lion": omp.mixed_precision(omp.lion(RATE, moments="int8")),
    "bfloat16-adamw": omp.mixed_precision(
        omp.adamw(RATE, moments="bfloat16", pack_below=20), master="stochastic"
    ),
    "lion-float32": omp.mixed_precision(omp.lion(RATE)),
    "lion-bfloat16": omp.mixed_precision(omp.lion(RATE, moments="bfloat16")),
    "lion-int8-columns": omp.mixed_precision(transposed(omp.lion(RATE, moments="int8_columns"))),
    "muon-int8-columns": omp.mixed_precision(transposed(omp.muon(RATE, moments="int8_columns"))),
    "compressed": omp.mixed_precision(omp.compress_state(optax.adamw(RATE))),
    "factored-int8": omp.mixed_precision(tiled(omp.adamw(RATE, moments="factored"))),
    "bfloat16-accumulator": omp.mixed_precision(
        omp.adamw(RATE), accumulate=3, accumulator_dtype=bf16
    ),
    "bfloat16-accumulator-weighted": weighing(
        omp.mixed_precision(omp.adamw(RATE), accumulate=3, weighted=True, accumulator_dtype=bf16)
    ),
    # These hold every argument with a numeric default, so a new one would change their state.
    "injected-adamw": omp.mixed_precision(
        optax.inject_hyperparams(omp.adamw)(RATE),
        loss_scale=optax.inject_hyperparams(omp.dynamic_loss_scale)(8.0),
    ),
    "injected-muon": omp.mixed_precision(optax.inject_hyperparams(omp.muon)(RATE)),
    "injected-lion-ema": omp.mixed_precision(
        optax.chain(
            optax.inject_hyperparams(omp.lion)(RATE), optax.inject_hyperparams(omp.track_ema)(0.9)
        )
    ),
}


def tree(phase):
    """Made by a formula, as random streams may change between versions."""
    leaves = {"kernel": ((3, 70), bf16), "bias": ((5,), f16), "scale": ((2,), f32)}
    return {
        "layer": {
            name: arr(np.sin(np.arange(np.prod(shape)) ** 1.5 + phase).reshape(shape), dtype)
            for name, (shape, dtype) in leaves.items()
        }
    }


def first_part(tx):
    """It ends in the middle of an accumulation window."""
    return run(tx, tree(0), [tree(1), filled(tree(0), INF), tree(2), tree(3)])


def second_part(tx, params, state):
    return run(tx, params, [tree(4), tree(5), tree(6)], state)


def target(tx, params=None):
    params = tree(9) if params is None else params
    return params, tx.init(params)


def write_missing(kind, tx):
    saved = first_part(tx)
    if not (path := FOLDER / f"{kind}.msgpack").exists():
        later = omp.master_params(*second_part(tx, *saved)[::-1])
        path.write_bytes(serialization.to_bytes({"saved": saved, "later": later}))
    if not (path := FOLDER / f"{kind}.pickle").exists():
        path.write_bytes(pickle.dumps(jax.device_get(saved)))
    if not (path := FOLDER / f"{kind}.orbax").exists():
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, saved)


if __name__ == "__main__":
    for kind, tx in KINDS.items():
        write_missing(kind, tx)
