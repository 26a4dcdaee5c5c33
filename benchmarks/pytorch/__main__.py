"""Pretrained PyTorch models' gradients in bfloat16, under our autocast and under PyTorch's."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import optax_mp as omp
from benchmarks import harness, tf32
from benchmarks.pytorch.models import TASKS, Task
from examples import training


def error(actual: Any, expected: Any) -> float:
    return float(optax.tree.norm(optax.tree.sub(actual, expected)) / optax.tree.norm(expected))


def nudged(weights: dict[str, np.ndarray], seed: int) -> dict[str, np.ndarray]:
    """Float32's gradient barely moves, but roundings to 16 bits fall otherwise from here on."""
    rng = np.random.default_rng(seed)
    return {
        k: x * (1 + 1e-6 * rng.standard_normal(x.shape, np.float32)) for k, x in weights.items()
    }


def spread(errors: list[float]) -> str:
    return f"{np.median(errors):.1%} ({min(errors):.1%} to {max(errors):.1%})"


def compare(name: str, task: Task, draws: int) -> None:
    weights, *others = task.arguments()
    weights, cast = jax.tree.map(np.copy, weights), jax.grad(omp.autocast(task.jax_loss))
    with jax.default_matmul_precision("highest"):
        in_float32 = training.jit(jax.grad(task.jax_loss))
        expected = in_float32(weights, *others)
        rounded = omp.cast(omp.cast(weights, jnp.bfloat16), jnp.float32)
        floor = error(in_float32(rounded, *others), expected)
    in_pytorch = task.torch_gradient(autocast=False)
    if (gap := error(expected, in_pytorch)) > 0.02:
        raise SystemExit(f"In float32, torchax's gradient of {name} is {gap:.1%} off PyTorch's.")
    ours, theirs, gradient = [], [], training.jit(cast)
    for seed in range(draws):
        ours.append(error(gradient(drawn := nudged(weights, seed), *others), expected))
        task.model.load_state_dict(jax.tree.map(torch.from_numpy, drawn), strict=False)
        theirs.append(error(task.torch_gradient(autocast=True), in_pytorch))
    share = omp.precision_report(cast, weights, *others).share(jnp.bfloat16)
    harness.table_row(name, f"{share:.1%}", spread(ours), spread(theirs), f"{floor:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--report", action="store_true", help="print rounding_report instead")
    parser.add_argument("--draws", type=int, default=5, help="of the weights' last bits")
    args = parser.parse_args()
    if not args.report:
        harness.table_head("model", "in bfloat16", "autocast", "torch.autocast", "weights rounded")
    for name in args.models:
        task = TASKS[name]()
        if args.report:
            report = omp.rounding_report(
                omp.autocast(task.jax_loss), *task.arguments(), gradients=True
            )
            print(f"\n{name}\n{report.to_text(max_rows=8)}", flush=True)
        else:
            with tf32.as_on_a_gpu():
                compare(name, task, args.draws)
        jax.clear_caches()


if __name__ == "__main__":
    main()
