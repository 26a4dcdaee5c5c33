"""Sixty steps with overflows among them, beside PyTorch's GradScaler, clipping and AdamW."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_mp as omp
from benchmarks import harness, workloads

RATE, SCALE, INTERVAL = 1e-3, 2.0**14, 4


def main() -> None:
    if not harness.HAS_TORCH:
        print("The comparison with GradScaler needs torch, and was not run.")
        return
    from benchmarks import torch_peer

    shapes = {"bias": (100,), "kernel": (100, 200)}
    params = workloads.normal(shapes, 0.1, jnp.float16, 0)
    peer = torch_peer.ScaledAdamW(params, RATE, SCALE, INTERVAL)
    inner = optax.chain(omp.clip_by_global_norm(1.0), omp.adamw(RATE))
    tx = omp.mixed_precision(
        inner, loss_scale=omp.dynamic_loss_scale(SCALE, growth_interval=INTERVAL)
    )
    state, step, scales, error = tx.init(params), jax.jit(harness.applying(tx)), [], 0.0
    for index in range(60):
        # Every seventh gradient is large, and overflows float16 once the scale has grown.
        size = {3: 1.0, 5: 0.01}.get(index % 7, 0.002) * peer.scaler.get_scale()
        grads = omp.cast(workloads.normal(shapes, size, jnp.float32, index + 1), jnp.float16)
        if index in (20, 21, 40):
            grads["bias"] = grads["bias"].at[0].set(jnp.nan)
        params, state = step(params, state, grads)
        peer.step(torch_peer.tensors(grads))
        scales.append((float(omp.stats(state)["loss_scale"]), peer.scaler.get_scale()))
        masters = jax.tree.leaves(omp.master_params(state, params))
        error = max(
            error, *(np.abs(a - b).max() for a, b in zip(masters, torch_peer.arrays(peer.masters)))
        )
    stats = omp.stats(state)
    print(f"\n60 steps: {stats['skipped_total']} skipped, {stats['clipped_total']} clipped")
    harness.require(all(a == b for a, b in scales), "GradScaler's scale after every step")
    harness.require(error < 1e-6, f"PyTorch's masters after every step, to {error:.0e}")


if __name__ == "__main__":
    main()
