"""Compiling, interleaved timing and reporting."""

import dataclasses
import importlib.util
import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

HAS_TORCH = importlib.util.find_spec("torch") is not None


@dataclasses.dataclass
class Runner:
    """One way to take a step. `step` returns once the step is done."""

    name: str
    step: Callable[[], object]
    weights: Callable[[], Any]
    temporaries: float | None = None  # bytes a parameter
    compile_seconds: float | None = None
    times: list[float] = dataclasses.field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)


def compiled(
    name: str,
    step: Callable[[Any, Any, Any], tuple[Any, Any]],
    params: Any,
    state: Any,
    inputs: Any,
    weights: Callable[[Any, Any], Any] = lambda state, params: params,
) -> Runner:
    """A runner for `step(params, state, inputs)`, jitted with the weights and state donated."""
    carry = jax.block_until_ready(jax.tree.map(jnp.copy, (params, state)))
    jax.clear_caches()  # so that no runner gains from what another has traced
    start = time.perf_counter()
    program = jax.jit(step, donate_argnums=(0, 1)).lower(*carry, inputs).compile()
    seconds = time.perf_counter() - start

    def run() -> None:
        nonlocal carry
        carry = jax.block_until_ready(program(*carry, inputs))

    temporaries = program.memory_analysis().temp_size_in_bytes / optax.tree.size(params)
    return Runner(name, run, lambda: weights(carry[1], carry[0]), temporaries, seconds)


def applying(tx: optax.GradientTransformation) -> Callable[[Any, Any, Any], tuple[Any, Any]]:
    def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def race(runners: Sequence[Runner], rounds: int) -> None:
    """Times the runners in turn, so that a machine's drift touches all of them alike."""
    for index in range(rounds + 2):
        for runner in runners:
            time.sleep(0.02)  # the last runner's threads spin for a while after their work
            start = time.perf_counter()
            runner.step()
            if index >= 2:
                runner.times.append(time.perf_counter() - start)


def report(title: str, runners: Sequence[Runner], baseline: Runner) -> None:
    print(f"\n{title}\n{'':40}{'ms':>9}{'speed-up':>10}{'temp B/param':>14}{'compile s':>11}")
    for runner in runners:
        temporaries = "" if runner.temporaries is None else f"{runner.temporaries:.2f}"
        compiling = "" if runner.compile_seconds is None else f"{runner.compile_seconds:.1f}"
        ratio = baseline.seconds / runner.seconds
        row = f"{runner.seconds * 1e3:9.1f}{ratio:9.2f}x{temporaries:>14}{compiling:>11}"
        print(f"{runner.name:40}{row}", flush=True)


def table_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table_head(*names: str) -> None:
    """Starts a table in Markdown, as the docs have them."""
    table_row(*names)
    print("|---" * len(names) + "|")


def require(condition: bool, claim: str) -> None:
    if not condition:
        raise SystemExit(f"FAILED: {claim}")
    print(f"checked: {claim}", flush=True)


def check_agreement(
    runners: list[Runner], params: Any, tolerance: float, require: Callable = require
) -> None:
    """Compares each runner's weights with the first's, as a share of the distance moved."""

    def vector(tree: Any) -> np.ndarray:
        return np.concatenate([np.asarray(x, np.float32).ravel() for x in jax.tree.leaves(tree)])

    reference = vector(runners[0].weights())
    moved = np.abs(reference - vector(params)).mean()
    worst = max(np.abs(vector(r.weights()) - reference).mean() / moved for r in runners[1:])
    require(worst < tolerance, f"the same weights, to {worst:.0e} of the distance moved")


def describe_machine() -> None:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    print(
        f"{jax.devices()[0].device_kind}; {models[0] if models else platform.processor()}, "
        f"{os.cpu_count()} cores; jax {jax.__version__}, optax {optax.__version__}. "
        "Times are medians of interleaved runs."
        + ("" if HAS_TORCH else " Install torch to add PyTorch.")
    )
