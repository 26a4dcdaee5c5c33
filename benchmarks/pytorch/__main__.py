"""Pretrained PyTorch models' gradients in bfloat16, under our autocast and under PyTorch's."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_mp as omp
from benchmarks import harness
from benchmarks.pytorch.models import TASKS, Task
from examples import training


def error(actual: Any, expected: Any) -> float:
    return float(optax.tree.norm(optax.tree.sub(actual, expected)) / optax.tree.norm(expected))


def compare(name: str, task: Task) -> None:
    weights, *others = task.arguments()
    cast = jax.grad(omp.autocast(task.jax_loss))
    with jax.default_matmul_precision("highest"):
        in_float32 = training.jit(jax.grad(task.jax_loss))
        expected = in_float32(weights, *others)
        rounded = omp.cast(omp.cast(weights, jnp.bfloat16), jnp.float32)
        floor = error(in_float32(rounded, *others), expected)
    in_pytorch = task.torch_gradient(autocast=False)
    if (gap := error(expected, in_pytorch)) > 0.02:
        raise SystemExit(f"In float32, torchax's gradient of {name} is {gap:.1%} off PyTorch's.")
    harness.table_row(
        name,
        f"{omp.precision_report(cast, weights, *others).share(jnp.bfloat16):.1%}",
        f"{error(training.jit(cast)(weights, *others), expected):.1%}",
        f"{error(task.torch_gradient(autocast=True), in_pytorch):.1%}",
        f"{floor:.1%}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--report", action="store_true", help="print rounding_report instead")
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
            compare(name, task)
        jax.clear_caches()


if __name__ == "__main__":
    main()
