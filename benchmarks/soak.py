"""A long run with random overflows, scale changes and resumes, against a model of the rules."""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization

import optax_mp as omp
from benchmarks import harness, workloads
from tests import reference

RATE, DECAY, WINDOW = 1e-3, 0.1, 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    steps, rng = parser.parse_args().steps, np.random.default_rng(0)
    dtypes = {"a": jnp.bfloat16, "b": jnp.float16, "c": jnp.float32}
    params = {k: workloads.normal({k: (4, 8)}, 0.1, dtype, 0)[k] for k, dtype in dtypes.items()}
    inner = optax.chain(omp.clip_by_global_norm(0.5), omp.adamw(RATE, weight_decay=DECAY))
    scaler = omp.dynamic_loss_scale(growth_interval=20, hysteresis=2)
    tx = omp.mixed_precision(inner, loss_scale=scaler, accumulate=WINDOW)
    clip = functools.partial(reference.clip_globally, limit=0.5)
    rules = reference.Rules(
        reference.AdamW(params, RATE, DECAY), reference.Scaler(2.0**16, 20, 2), clip, WINDOW
    )
    state, step = tx.init(params), jax.jit(harness.applying(tx))
    fresh, errors, wrong, resumes, changes = (params, state), [], 0, 0, 0
    for index in range(1, steps + 1):
        scale = rules.scaler.scale
        with np.errstate(over="ignore"):  # a scale that has grown too far overflows float16
            grads = {k: rng.normal(0, 0.1 * scale, (4, 8)).astype(d) for k, d in dtypes.items()}
        if rng.random() < 0.01 or index % 10_000 < 30:
            grads[rng.choice(list(grads))][0, 0] = rng.choice([np.inf, np.nan])
        params, state = step(params, state, grads)
        rules.step(grads)
        changes += rules.scaler.scale != scale
        ours = float(state.scale_state.loss_scale), int(state.skipped_total)
        wrong += ours != (rules.scaler.scale, rules.skipped)
        if rng.random() < 0.002:
            params, state = serialization.from_bytes(fresh, serialization.to_bytes((params, state)))
            resumes += 1
        if index % max(steps // 10, 1) == 0:
            masters = reference.wide(omp.master_params(state, params))
            errors.append(max(np.abs(masters[k] - rules.adam.weights[k]).max() for k in masters))
    print(f"\n{steps:,} steps: {rules.skipped:,} overflows, {changes:,} changes of scale")
    print(f"{resumes} resumes from a checkpoint")
    print("largest difference from float64, at each tenth:", *(f"{e:.0e}" for e in errors))
    harness.require(wrong == 0, "the model's scale and skip count after every step")
    harness.require(max(errors) < RATE / 10, "masters within a tenth of one step of the model's")


if __name__ == "__main__":
    main()
