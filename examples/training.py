"""The training loop that the examples share."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from matplotlib.figure import Figure
from tqdm.auto import tqdm

import optax_mp as omp
from examples.model import Loss


def jit(fn: Callable, **options: Any) -> Callable:
    """`jax.jit`. On a CPU it keeps the roundings to 16 bits, which that compiler would drop."""
    as_an_accelerator_rounds = {
        "xla_allow_excess_precision": False,
        "xla_cpu_experimental_ynn_fusion_type": "",
    }
    on_cpu = jax.default_backend() == "cpu"
    return jax.jit(fn, compiler_options=as_an_accelerator_rounds if on_cpu else None, **options)


def start_by_hand(tx: optax.GradientTransformation, weights: Any, dtype: Any) -> tuple[Any, Any]:
    """For the baselines in plain optax. `cast_and_init` refuses 16-bit weights with no masters."""
    params = omp.cast(weights, dtype)
    return params, tx.init(params)


def make_step(tx: optax.GradientTransformation, loss: Loss) -> Callable:
    """One step for every dtype and optimizer: without a scaler in the state, the scale is 1."""

    def step(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any, dict[str, jax.Array]]:
        value, grads = omp.value_and_grad(loss, state)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, omp.stats(state) | {"loss": value}

    return step


@dataclasses.dataclass
class Run:
    params: Any
    state: Any
    log: dict[str, np.ndarray]  # the loss and `stats`, for each step
    validation: dict[int, float]  # by the number of steps taken
    step_seconds: float

    @property
    def final_loss(self) -> float:
        return self.validation[max(self.validation)]


class Trainer:
    """Compiles once, for any number of runs."""

    def __init__(self, tx: optax.GradientTransformation, loss: Loss, held_out: np.ndarray) -> None:
        self.tx, self.held_out, self.loss = tx, held_out, jit(loss)
        self.step = jit(make_step(tx, loss), donate_argnums=(0, 1))

    def evaluate(self, params: Any) -> float:
        return float(np.mean([self.loss(params, batch) for batch in self.held_out]))

    def train(
        self,
        name: str,
        start: tuple[Any, Any],
        batch_at: Callable[[int], np.ndarray],
        steps: int,
        *,
        evaluations: int = 1,
    ) -> Run:
        """`start` has the first weights, and the optimizer's state."""
        params, state = jax.tree.map(jax.numpy.array, start)  # the step donates them
        logs, times, validation = [], [], {}
        checkpoints = set(np.linspace(0, steps, evaluations + 1, dtype=int))
        for index in (bar := tqdm(range(steps), desc=f"{name:28}", ncols=100, mininterval=1)):
            batch, began = batch_at(index), time.perf_counter()
            params, state, log = self.step(params, state, batch)
            logs.append(jax.device_get(log))
            times.append(time.perf_counter() - began)
            bar.set_postfix_str(f"loss {logs[-1]['loss']:.3f}", refresh=False)
            if index + 1 in checkpoints:
                validation[index + 1] = self.evaluate(params)
        log = {key: np.array([entry[key] for entry in logs]) for key in logs[0]}
        return Run(params, state, log, validation, float(np.median(times)))


def save(figure: Figure, path: Path) -> None:
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
    print(f"Plot: {path}")


def panels(count: int) -> tuple[Figure, Any]:
    figure = Figure(figsize=(5.5 * count if count > 1 else 7.5, 4), layout="constrained")
    return figure, figure.subplots(1, count)


def plot_gaps(axes: Any, curves: dict[str, dict[int, float]], baseline: dict[int, float]) -> None:
    """Each validation loss against float32's. The losses themselves would hide each other."""
    axes.axhspan(-0.5, 0.5, color="0.9", label="within 0.5%")
    axes.axhline(0, color="k", linewidth=0.8)
    for index, (name, losses) in enumerate(curves.items()):
        gaps = [100 * (loss / baseline[step] - 1) for step, loss in losses.items()]
        style = ".-" if index < 10 else "x--"  # the colours repeat after ten
        axes.plot(list(losses), gaps, style, label=name)
    axes.set_yscale("symlog", linthresh=0.5)
    axes.set_yticks([-0.5, -0.25, 0, 0.25, 0.5, 1, 2, 5, 10])
    axes.yaxis.set_major_formatter("{x:g}%")
    axes.set(xlabel="step", ylabel="validation loss above float32's (log beyond 0.5%)")
