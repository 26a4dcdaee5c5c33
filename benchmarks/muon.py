"""Muon's step on one GPT-2 block, beside optax.contrib.muon and, on a GPU, torch.optim.Muon."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_mp as omp
from benchmarks import harness, workloads

RATE = 0.02
# Each row is the odd quintic closest to 1 on what the row before left of [0.003, 1].
FOUR_STEPS = (
    (8.37543, -24.69227, 18.26597),
    (4.03983, -3.00278, 0.56674),
    (3.50399, -2.62046, 0.52338),
    (2.49085, -1.83211, 0.4353),
)


def distance_from_one(tx: optax.GradientTransformation, params: Any, grads: Any) -> float:
    """The RMS distance from 1 of the singular values of the first update, less its factors."""
    updates, _ = tx.update(grads, tx.init(params), params)
    values = [
        np.linalg.svd(u, compute_uv=False) / (RATE * max(1, u.shape[1] / u.shape[0]) ** 0.5)
        for u in map(np.asarray, updates.values())
    ]
    return float(np.sqrt(np.mean((np.concatenate(values) - 1) ** 2)))


def torch_runners(params: Any, grads: Any) -> list[harness.Runner]:
    """None on a CPU, most of which emulate the bfloat16 products that PyTorch's Muon takes."""
    from benchmarks import torch_peer

    if torch_peer.DEVICE == "cpu":
        return []
    peer = torch_peer.Muon(params, grads, RATE)
    name = f"torch.optim.Muon (bfloat16, {torch_peer.DEVICE})"
    return [harness.Runner(name, peer.step, lambda: torch_peer.arrays(peer.weights))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    harness.describe_machine()
    # Or a GPU or a TPU would round the inputs of optax's float32 products, and not ours.
    jax.config.update("jax_default_matmul_precision", "highest")
    params = workloads.normal(workloads.gpt2_block(), 0.02, jnp.float32, 0)
    grads = workloads.normal(workloads.gpt2_block(), 1.0, jnp.float32, 1)
    # Without Nesterov's blend, which optax bias-corrects, all follow the same formula.
    common: dict[str, Any] = {"nesterov": False, "dtype": jnp.float32}
    optimizers = {
        "optax.contrib.muon (float32)": optax.contrib.muon(RATE, nesterov=False),
        "muon (float32)": omp.muon(RATE, **common),
        "muon, 4 tuned steps (float32)": omp.muon(RATE, coefficients=FOUR_STEPS, **common),
    }
    runners = [
        harness.compiled(name, harness.applying(tx), params, tx.init(params), grads)
        for name, tx in optimizers.items()
    ]
    if harness.HAS_TORCH:
        runners += torch_runners(params, grads)
    harness.race(runners, args.rounds)
    harness.report("muon", runners, runners[0])
    harness.check_agreement(runners[:2], params, 1e-2)
    theirs, _, fast = (distance_from_one(tx, params, grads) for tx in optimizers.values())
    claim = f"4 steps leave singular values {fast:.3f} from 1 (RMS), and optax's 5 {theirs:.3f}"
    harness.require(fast <= theirs, claim)


if __name__ == "__main__":
    main()
