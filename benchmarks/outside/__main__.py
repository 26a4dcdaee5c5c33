"""Runs other people's models forward and backward in bfloat16, beside float32."""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_mp as omp
from benchmarks import harness
from benchmarks.outside.models import MODELS, Model
from examples import training


def with_gradient(apply: Callable) -> Callable:
    """The outputs, and the gradient of their sum with fixed random weights."""

    def both(weights: Any, batch: Any) -> tuple[jax.Array, Any]:
        outputs, pull_back = jax.vjp(lambda weights: apply(weights, batch), weights)
        return outputs, pull_back(jax.random.normal(jax.random.key(1), outputs.shape))

    return both


def errors(actual: tuple, expected: tuple) -> str:
    """Of the outputs and of the gradient, each relative to its norm."""
    norm = optax.tree.norm
    return " / ".join(
        f"{norm(optax.tree.sub(a, b)) / norm(b):.2%}" for a, b in zip(actual, expected)
    )


def compare(description: str, model: Model) -> None:
    apply, weights, batch = model
    with jax.default_matmul_precision("highest"):
        in_float32 = training.jit(with_gradient(apply))
        expected = in_float32(weights, batch)
        # What half a step of bfloat16 in each weight does by itself: the model's own sensitivity.
        nudged = jax.tree.map(nudge, weights)
        floor = errors(in_float32(nudged, batch), expected)
    cast = with_gradient(omp.autocast(apply))
    harness.table_row(
        description,
        f"{optax.tree.size(weights) / 1e6:.3g}M",
        f"{omp.precision_report(cast, weights, batch).share(jnp.bfloat16):.1%}",
        errors(training.jit(cast)(weights, batch), expected),
        floor,
    )


def report(description: str, model: Model, gradients: bool) -> None:
    apply, weights, batch = model
    found = omp.rounding_report(omp.autocast(apply), weights, batch, gradients=gradients)
    print(f"\n{description}\n{found.to_text(max_rows=5)}", flush=True)


def nudge(weight: jax.Array) -> jax.Array:
    """Off by as much as rounding to bfloat16 would make it, even if it has been rounded before."""
    return weight * (1 + jax.random.uniform(jax.random.key(2), weight.shape, minval=-1) * 2**-8.5)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make models ARGS=", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--report", action="store_true", help="print rounding_report instead")
    parser.add_argument("--gradients", action="store_true", help="for --report")
    args = parser.parse_args()
    if not args.report:
        harness.table_head("model", "weights", "in bfloat16", "autocast", "noise in the weights")
    for name in args.models:
        description, build = MODELS[name]
        if args.report:
            report(description, build(), args.gradients)
        else:
            compare(description, build())
        jax.clear_caches()


if __name__ == "__main__":
    main()
