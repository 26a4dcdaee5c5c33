"""Checks exactness on the GPU or TPU that JAX finds, and times the steps there.

It needs only jax and optax. PyTorch joins in if it is installed and sees the same GPU.
"""

import argparse
import functools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves room for PyTorch

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import contenders, exactness, harness, optax_peer, step, transformer, workloads
from benchmarks.contenders import BY_HAND, STEPS, Contender
from benchmarks.step import RATE, SCALE


class Scale(NamedTuple):
    tree: workloads.Shapes
    model: transformer.Size
    batch: tuple[int, int]
    matrices: workloads.Shapes
    rounds: int
    steps: int  # in each round


FULL = Scale(
    workloads.gpt(blocks=6, width=2048),
    transformer.BILLION,
    (4, 1025),
    workloads.hidden_matrices(16, 2048),
    7,
    10,
)
SMALL = Scale(
    workloads.many(2),
    transformer.Size(64, 16, 32, 2, 8),
    (1, 9),
    workloads.hidden_matrices(1, 8),
    1,
    1,
)
TRAIN_STEPS = (BY_HAND, "full", "remainder", "stochastic", "stochastic, bfloat16 moments")


def random_tree(shapes: workloads.Shapes, deviation: float, dtype: Any, seed: int) -> Any:
    """Drawn on the device, which at this size is far quicker than NumPy."""
    keys = jax.random.split(jax.random.key(seed), len(shapes))
    return {
        name: (deviation * jax.random.normal(key, shape)).astype(dtype)
        for key, (name, shape) in zip(keys, shapes.items())
    }


def seconds(enqueue: Callable[[], object], wait: Callable[[], object], scale: Scale) -> float:
    """The median time of a step, with several in the queue, as in a training loop."""
    times = []
    for _ in range(scale.rounds + 1):
        start = time.perf_counter()
        for _ in range(scale.steps):
            enqueue()
        wait()
        times.append((time.perf_counter() - start) / scale.steps)
    return statistics.median(times[1:])


class Timed(NamedTuple):
    seconds: float
    peak: int  # the bytes of the program's arguments and temporaries


def timed(function: Callable, carry: tuple[Any, Any], inputs: Any, scale: Scale) -> Timed:
    program = jax.jit(function, donate_argnums=(0, 1)).lower(*carry, inputs).compile()

    def enqueue() -> None:
        nonlocal carry
        carry = program(*carry, inputs)

    memory = program.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    return Timed(seconds(enqueue, lambda: jax.block_until_ready(carry), scale), peak)


def start(contender: Contender, shapes: workloads.Shapes) -> tuple[Any, Any]:
    params = random_tree(shapes, 0.02, contender.dtype, 0)
    return params, jax.jit(contender.init)(params)


def scaled_gradients(shapes: workloads.Shapes, dtype: Any) -> Any:
    """Large enough to be clipped, and small enough for float16."""
    return random_tree(shapes, SCALE / 100, dtype, 1)


def copy_bandwidth(elements: int, scale: Scale) -> float:
    """Bytes read and written a second, by one pass over one large array."""
    array = random_tree({"x": (elements,)}, 1.0, jnp.float32, 0)["x"]
    return 8 * elements / timed(lambda x, *_: (-x, ()), (array, ()), (), scale).seconds


def torch_seconds(scale: Scale) -> float | None:
    if not harness.HAS_TORCH:
        return None
    from benchmarks import torch_peer

    if jax.default_backend() != "cpu" and torch_peer.DEVICE == "cpu":
        return None
    params = random_tree(scale.tree, 0.02, jnp.bfloat16, 0)
    peer = torch_peer.ScaledAdamW(params, RATE, SCALE, optax_peer.GROWTH_INTERVAL)
    grads = torch_peer.tensors(scaled_gradients(scale.tree, jnp.bfloat16))
    return seconds(functools.partial(peer.enqueue, grads), torch_peer.wait, scale)


def time_optimizer_steps(scale: Scale, names: list[str]) -> None:
    count = workloads.size(scale.tree)
    bandwidth = copy_bandwidth(count, scale)
    print(f"\nThe optimizer step, on {count / 1e6:.0f}M parameters in {len(scale.tree)} leaves.")
    print(f"A plain copy moves {bandwidth / 1e9:,.0f} GB/s.\n")
    harness.table_head(
        "step",
        "ms",
        "times optax",
        "times PyTorch",
        "the limit's bytes, as a share of a copy's rate",
    )
    times: dict[str, float] = {}
    torch = torch_seconds(scale)
    for name in dict.fromkeys([BY_HAND, *names]):
        contender = STEPS[name]
        grads = scaled_gradients(scale.tree, contender.grad_dtype or contender.dtype)
        times[name] = own = timed(
            contender.step, start(contender, scale.tree), grads, scale
        ).seconds
        share = f"{contender.limit * count / own / bandwidth:.0%}" if contender.limit else ""
        over_torch = "" if torch is None else f"{torch / own:.2f}"
        harness.table_row(
            name, f"{own * 1e3:.2f}", f"{times[BY_HAND] / own:.2f}", over_torch, share
        )
    if torch is not None:
        ratio = f"{times[BY_HAND] / torch:.2f}"
        harness.table_row("PyTorch, fused AdamW", f"{torch * 1e3:.2f}", ratio, "1.00", "")


def _compare(name: str, own: Timed, peer: Timed) -> None:
    ratio = peer.seconds / own.seconds
    harness.table_row(name, f"{own.seconds * 1e3:.1f}", f"{ratio:.2f}", f"{own.peak / 1e9:.1f}")


def time_train_steps(scale: Scale, names: list[str]) -> None:
    shapes, loss = transformer.shapes(scale.model), transformer.loss_function(scale.model)
    tokens = jnp.asarray(
        np.random.default_rng(0).integers(scale.model.vocabulary, size=scale.batch)
    )
    size = f"{workloads.size(shapes) / 1e6:,.0f}M parameters and {tokens[:, 1:].size:,} tokens"
    print(f"\nA whole train step, on {size}.\n")
    harness.table_head("step", "ms", "times optax", "memory, GB")
    results = {}
    for name in dict.fromkeys([BY_HAND, *(name for name in names if name in TRAIN_STEPS)]):
        train_step = STEPS[name].train_step(loss)
        results[name] = timed(
            train_step, start(STEPS[name], shapes), tokens, scale._replace(steps=2)
        )
        _compare(name, results[name], results[BY_HAND])


def time_muon(scale: Scale, names: list[str]) -> None:
    count = workloads.size(scale.matrices)
    print(f"\nMuon's step, on {count / 1e6:.0f}M parameters in {len(scale.matrices)} matrices.\n")
    harness.table_head("step", "ms", "times optax", "memory, GB")
    grads, results = random_tree(scale.matrices, 1.0, jnp.float32, 1), {}
    for name, muon in contenders.muons(jax.default_backend()).items():
        results[name] = timed(
            muon.step, start(muon, scale.matrices), grads, scale._replace(steps=2)
        )
        _compare(name, results[name], results[contenders.OPTAX_MUON])


def check_peers_agree() -> None:
    params = workloads.normal(exactness.SHAPES, 0.02, jnp.bfloat16, 0)
    grads = scaled_gradients(exactness.SHAPES, jnp.bfloat16)
    runners = [
        *step.optax_runners(params, grads, ["where"]),
        step.ours("", step.wrapped(), params, grads),
    ]
    if harness.HAS_TORCH:
        runners.append(step.torch_runner(params, grads))
    harness.race(runners, 1)
    harness.check_agreement(runners, params, 1e-4)


def main() -> None:
    parts = {"steps": time_optimizer_steps, "train": time_train_steps, "muon": time_muon}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--parts", nargs="+", choices=["exactness", *parts], default=["exactness", *parts]
    )
    parser.add_argument("--rows", nargs="+", choices=STEPS, default=list(STEPS), metavar="ROW")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try it on a CPU")
    args = parser.parse_args()
    began = time.perf_counter()
    print(f"{jax.devices()[0].device_kind}; jax {jax.__version__}, optax {optax.__version__}")
    for part in args.parts:
        if part == "exactness":
            exactness.check_all(2**13 if args.small else 2**26)
            check_peers_agree()
        else:
            parts[part](SMALL if args.small else FULL, args.rows)
    print(f"\nDone in {time.perf_counter() - began:.0f} s.")


if __name__ == "__main__":
    main()
