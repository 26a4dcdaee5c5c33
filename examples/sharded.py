"""Fully sharded float16 training that resumes from checkpoints, on one device or a cluster."""

import argparse
import functools
import hashlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optax_mp as omp
from examples import data, model, optimizers, options, training


def arguments() -> argparse.Namespace:
    parser = options.parser(__doc__, steps=200)
    parser.add_argument("--checkpoint-dir", type=Path, help="save here, and resume from here")
    parser.add_argument("--save-every", type=options.positive, default=25, help="in steps")
    parser.add_argument("--coordinator", help="HOST:PORT of process 0, or 'auto' on Slurm or TPUs")
    parser.add_argument("--processes", type=options.positive, default=1)
    parser.add_argument("--process-id", type=int, default=0)
    return parser.parse_args()


def join_cluster(args: argparse.Namespace) -> None:
    if args.coordinator == "auto":
        jax.distributed.initialize()
    elif args.coordinator:
        place = args.coordinator, args.processes, args.process_id
        jax.distributed.initialize(*place, cluster_detection_method="deactivate")


def digest(tree: Any) -> str:
    leaves = multihost_utils.process_allgather(jax.tree.leaves(tree), tiled=True)
    return hashlib.sha256(b"".join(x.tobytes() for x in leaves)).hexdigest()[:16]


def main() -> None:
    args = arguments()
    join_cluster(args)
    mesh = jax.make_mesh((jax.device_count(),), ("devices",), (AxisType.Auto,))
    corpus, size = data.Corpus.of_bytes(args.text), model.Size()

    def by_row(x: Any) -> NamedSharding:
        return NamedSharding(mesh, PartitionSpec(None if len(x) % mesh.size else "devices"))

    def place(x: Any) -> jax.Array:
        return jax.make_array_from_callback(x.shape, by_row(x), lambda index: x[index])

    inner = optax.chain(
        omp.clip_by_global_norm(1.0), omp.adamw(optimizers.schedule(3e-3, args.steps))
    )
    tx = omp.mixed_precision(inner, loss_scale=omp.dynamic_loss_scale(), accumulate=2)
    weights = jax.tree.map(place, model.initial_params(size))
    shardings = (
        jax.tree.map(by_row, weights),
        omp.state_shardings(tx, omp.cast(weights, jnp.float16)),
    )
    start = functools.partial(omp.cast_and_init, tx, dtype=jnp.float16)
    params, state = jax.jit(start, out_shardings=shardings)(weights)
    step = training.make_step(tx, model.loss_function(size))
    step = jax.jit(step, donate_argnums=(0, 1), out_shardings=(*shardings, None))

    manager = args.checkpoint_dir and ocp.CheckpointManager(
        args.checkpoint_dir.resolve(),
        options=ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(2)
        ),
    )
    done = (manager and manager.latest_step()) or 0
    if done:
        params, state = manager.restore(done, args=ocp.args.StandardRestore([params, state]))
        print(f"resumed after step {done}", flush=True)
    for index in range(done + 1, args.steps + 1):
        params, state, log = step(params, state, place(corpus.batch(index)))
        if index % args.save_every == 0 or index == args.steps:
            omp.check(state, params)
            if manager:
                manager.save(index, args=ocp.args.StandardSave([params, state]))
                manager.wait_until_finished()
            print(
                f"step {index}: loss {log['loss']:.4f}, skipped {log['skipped_total']}", flush=True
            )
    print(f"devices: {mesh.size}; weights and state: {digest([params, state])}")


if __name__ == "__main__":
    main()
