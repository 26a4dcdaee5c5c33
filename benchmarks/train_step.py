"""A whole train step of a 35M-parameter transformer, forward and backward included."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import optax_mp as omp
from benchmarks import harness, optax_peer, step
from examples import model, training


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--sequences", type=int, default=1, help="of 256 tokens, in a batch")
    args = parser.parse_args()
    harness.describe_machine()
    size = model.Size(vocabulary=32000, length=256, width=512, heads=8, layers=6)
    params, loss = omp.cast(model.initial_params(size), jnp.bfloat16), model.loss_function(size)
    batch = jnp.asarray(np.random.default_rng(0).integers(32000, size=(args.sequences, 257)))
    runners = []
    for skip in optax_peer.SKIPS:
        peer = step.assembly(skip)

        def by_hand(params: Any, state: Any, batch: Any, peer: Any = peer) -> tuple[Any, Any]:
            return peer.step(
                params, state, jax.grad(lambda p: loss(p, batch) * state.scale)(params)
            )

        state = peer.init(params, step.SCALE)
        runners.append(
            harness.compiled(f"optax, skipping by {skip}", by_hand, params, state, batch)
        )
    tx = step.wrapped()
    ours = training.make_step(tx, loss)
    runners.append(
        harness.compiled("mixed_precision", lambda *a: ours(*a)[:2], params, tx.init(params), batch)
    )
    harness.race(runners, args.rounds)
    baseline = min(runners[:-1], key=lambda runner: runner.seconds)
    harness.report(f"train step, bfloat16, {256 * args.sequences} tokens", runners, baseline)


if __name__ == "__main__":
    main()
