"""The optimizer step (unscale, check, clip, AdamW, master, apply) beside optax and PyTorch."""

import argparse
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_mp as omp
from benchmarks import harness, optax_peer, workloads
from benchmarks.harness import Runner

RATE, SCALE = 3e-4, 2.0**16


def wrapped(master: str = "full", moments: str = "float32") -> optax.GradientTransformation:
    inner = optax.chain(omp.clip_by_global_norm(1.0), omp.adamw(RATE, moments=moments))
    return omp.mixed_precision(inner, loss_scale=omp.dynamic_loss_scale(SCALE), master=master)


def flat() -> optax.GradientTransformation:
    return optax.chain(
        omp.dynamic_loss_scale(SCALE),
        omp.clip_by_global_norm(1.0),
        omp.fp32_master(omp.adamw(RATE)),
    )


def assembly(skip: str) -> optax_peer.Assembly:
    return optax_peer.Assembly(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(RATE)), skip)


def problem(shapes: workloads.Shapes, dtype: Any) -> tuple[Any, Any]:
    """Weights, and scaled gradients that are large enough to be clipped."""
    return workloads.normal(shapes, 0.02, dtype, 0), workloads.normal(shapes, SCALE / 100, dtype, 1)


def ours(name: str, tx: optax.GradientTransformation, params: Any, grads: Any) -> Runner:
    step = harness.applying(tx)
    return harness.compiled(name, step, params, tx.init(params), grads, omp.master_params)


def optax_runners(params: Any, grads: Any, skips: Sequence[str] = optax_peer.SKIPS) -> list[Runner]:
    runners = []
    for skip in skips:
        peer, name = assembly(skip), f"optax, skipping by {skip}"
        state = peer.init(params, SCALE)
        runners.append(harness.compiled(name, peer.step, params, state, grads, lambda s, _: s[0]))
    return runners


def torch_runner(params: Any, grads: Any) -> Runner:
    from benchmarks import torch_peer

    peer = torch_peer.ScaledAdamW(params, RATE, SCALE, optax_peer.GROWTH_INTERVAL)
    tensors = torch_peer.tensors(grads)
    name = f"PyTorch, fused AdamW ({torch_peer.DEVICE})"
    return Runner(name, lambda: peer.step(tensors), lambda: torch_peer.arrays(peer.masters))


def limit(params: Any, grads: Any) -> Runner:
    """Reads the gradient once, and reads and writes the weights, masters and moments once."""

    def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        first = jax.tree.map(lambda m, g: m + g.astype(m.dtype), state[0], grads)
        params, *rest = jax.tree.map(jnp.negative, (params, *state[1:]))
        return params, (first, *rest)

    state = (optax.tree.cast(params, jnp.float32),) * 3
    return harness.compiled("one pass over the same bytes", step, params, state, grads)


def compare(
    title: str,
    shapes: workloads.Shapes,
    dtype: Any,
    rounds: int,
    skips: Sequence[str] = optax_peer.SKIPS,
) -> None:
    params, grads = problem(shapes, dtype)
    peers = optax_runners(params, grads, skips)
    mine = [
        ours("mixed_precision", wrapped(), params, grads),
        ours("flat chain", flat(), params, grads),
    ]
    others = [torch_runner(params, grads)] if harness.HAS_TORCH else []
    runners = [*peers, *others, *mine, limit(params, grads)]
    harness.race(runners, rounds)
    harness.report(f"{title}, {jnp.dtype(dtype)}", runners, min(peers, key=lambda r: r.seconds))
    harness.check_agreement(runners[:-1], params, 1e-4)


def compare_modes(rounds: int) -> None:
    params, grads = problem(workloads.gpt(), jnp.bfloat16)
    peers, mine = optax_runners(params, grads), []
    for moments in ("float32", "bfloat16", "int8", "factored"):
        for master in ("full", "remainder", "stochastic"):
            tx = wrapped(master, moments)
            size = omp.memory_report(tx, params).bytes_per_parameter
            mine.append(ours(f"{master}, {moments}: {size:.2f} B/param", tx, params, grads))
    inner = optax.chain(omp.clip_by_global_norm(1.0), omp.compress_state(optax.adamw(RATE)))
    tx = omp.mixed_precision(inner, loss_scale=omp.dynamic_loss_scale(SCALE), master="stochastic")
    mine.append(ours("stochastic, compress_state(optax.adamw)", tx, params, grads))
    harness.race([*peers, *mine], rounds)
    harness.report("gpt, bfloat16, each mode", [*peers, *mine], min(peers, key=lambda r: r.seconds))
    harness.check_agreement([*peers, *mine[:2]], params, 1e-4)
    print("With random rounding in the weights or moments:")
    factored = [runner for runner in mine if "factored" in runner.name]
    adam = [runner for runner in mine[2:] if "factored" not in runner.name]
    harness.check_agreement([peers[0], *adam], params, 0.1)
    print("Factored moments take other steps than Adam's. With each kind of master:")
    harness.check_agreement(factored, params, 0.1)


def compare_sizes(rounds: int) -> None:
    pairs = {
        "parameters": {"35M": workloads.gpt(), "354M": workloads.gpt(320000, 60)},
        "leaves": {"200": workloads.many(200), "2000": workloads.many(2000)},
    }
    for what, sizes in pairs.items():
        runners = [
            ours(f"{size} {what}", wrapped(), *problem(shapes, jnp.bfloat16))
            for size, shapes in sizes.items()
        ]
        harness.race(runners, rounds)
        harness.report(f"ten times the {what}", runners, runners[0])


def main() -> None:
    parts = {
        "gpt": lambda n: [
            compare("gpt", workloads.gpt(), d, n) for d in (jnp.bfloat16, jnp.float16)
        ],
        # On 1000 leaves the `where` skip takes many minutes to compile, so it runs on 100.
        "many": lambda n: compare("many", workloads.many(), jnp.bfloat16, n, ["apply_if_finite"]),
        "few": lambda n: compare("100 leaves", workloads.many(100), jnp.bfloat16, n),
        "modes": compare_modes,
        "scaling": compare_sizes,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    harness.describe_machine()
    parts[args.part](args.rounds)


if __name__ == "__main__":
    main()
