"""Races `train_step` on unedited float32 models against the same models annotated by hand."""

import concurrent.futures
import functools
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_mp as omp
from benchmarks import by_hand, llamas, vision, workloads
from benchmarks.device import attentions, courses, runner, timing
from benchmarks.device.courses import BY_HAND, Course
from benchmarks.device.runner import Row
from examples.llama import model as llama
from optax_mp._programs.costs import peak_bytes


class Problem(NamedTuple):
    """Both losses return a pair."""

    plain: Callable
    annotated: Callable
    params: Any  # shapes
    batch: tuple[np.ndarray, ...]
    tx: optax.GradientTransformation


def _of_a_llama(course: Course) -> Problem:
    config, rng = course.model, np.random.default_rng(0)
    batch = [rng.integers(0, config.vocab_size, (course.rows, course.length + 1), np.int32)]
    if course.documents:
        numbers = np.arange(course.length, dtype=np.int32) * course.documents // course.length
        batch.append(np.tile(numbers, (course.rows, 1)))
    plain, annotated = llamas.loss_function(config), by_hand.llama_loss(config, course.in_float8)
    return Problem(
        lambda *x: (plain(*x), ()),
        lambda *x: (annotated(*x), ()),
        workloads.abstract(llama.shapes(config), jnp.bfloat16),
        tuple(batch),
        llamas.FULL if course.has_masters else llamas.THREE_BYTES,
    )


def _of_images(course: Course) -> Problem:
    if course.model == "ViT":
        model = vision.ViT(64, 1) if course.is_small else vision.ViT()
        annotated = model.clone(attention=lambda q, k, v, **_: by_hand.attention(q, k, v))
    else:
        model = annotated = vision.ResNet(16, (1, 1)) if course.is_small else vision.ResNet()
    rng, shape = np.random.default_rng(0), (course.rows, course.length, course.length, 3)
    return Problem(
        vision.loss_function(model),
        vision.loss_function(annotated.clone(dtype=jnp.bfloat16)),
        omp.cast(vision.shapes(model, course.length), jnp.bfloat16),
        (rng.random(shape, np.float32), rng.integers(0, vision.CLASSES, course.rows, np.int32)),
        llamas.FULL,
    )


def _start(problem: Problem) -> tuple[Any, Any]:
    def drawn(path: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
        name = jax.tree_util.keystr(path)
        if "norm.weight" in name or "scale" in name:
            return jnp.ones(like.shape, like.dtype)
        key = jax.random.fold_in(jax.random.key(0, impl="rbg"), sum(name.encode()))
        return 0.02 * jax.random.normal(key, like.shape, like.dtype)

    params = jax.tree.map_with_path(drawn, problem.params)
    return params, problem.tx.init(params)


class Entrant(NamedTuple):
    step: Callable
    peak: int


def _shapes(problem: Problem) -> tuple:
    return problem.params, jax.eval_shape(problem.tx.init, problem.params), *problem.batch


def _ours(problem: Problem, course: Course) -> Entrant:
    products = "float8" if course.in_float8 else None
    step = omp.train_step(problem.plain, problem.tx, has_aux=True, products=products)
    return Entrant(step, step.plan(*_shapes(problem)).peak_bytes)


def _by_hand(problem: Problem, course: Course) -> Entrant:
    def step(params: Any, state: Any, *batch: jax.Array) -> tuple:
        value, grads = jax.value_and_grad(problem.annotated, has_aux=True)(params, *batch)
        updates, state = problem.tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    # As `train_step` does for a Llama.
    options = {} if isinstance(course.model, str) else {"xla_gpu_enable_triton_gemm": False}
    jitted = jax.jit(step, donate_argnums=(0, 1), compiler_options=options)
    compiled = jitted.lower(*_shapes(problem)).compile()
    return Entrant(compiled, peak_bytes(compiled))


class Race:
    """Each entrant's first loss and gradient norm must be those of the one before it."""

    def __init__(self, course: Course, compiler: concurrent.futures.Executor) -> None:
        self._course, self._firsts = course, list[tuple[float, float]]()
        self._problem = (_of_images if isinstance(course.model, str) else _of_a_llama)(course)
        self._start = compiler.submit(jax.jit(lambda: _start(self._problem)).lower().compile)
        self.entrants = {
            name: compiler.submit(build, self._problem, course)
            for name, build in ((BY_HAND, _by_hand), ("train_step", _ours))
        }

    def _verdict(self, loss: float, norm: float) -> dict[str, list[str]]:
        self._firsts.append((loss, norm))
        gaps = [abs(x / y - 1) for x, y in zip(self._firsts[-1], self._firsts[0])]
        agrees = math.isfinite(loss + norm) and gaps[0] < 0.01 and gaps[1] < 0.05
        claim = (
            f"the loss is {loss:.4f} and the norm {norm:.4f}: {gaps[0]:.0e} and {gaps[1]:.0e} off"
        )
        return {"checked" if agrees else "failed": [claim]}

    def timed(self, name: str) -> dict[str, Any]:
        (step, peak), carry = self.entrants[name].result(), self._start.result()()
        batch = jax.device_put(self._problem.batch)
        *carry, (loss, _) = step(*carry, *batch)
        verdict = self._verdict(float(loss), float(omp.stats(carry[1])["grad_norm"]))
        if "failed" in verdict:
            return verdict

        def enqueue() -> None:
            carry[:] = step(*carry, *batch)[:2]

        ms = timing.milliseconds(enqueue, lambda: jax.block_until_ready(carry), 2, 3)
        return verdict | {"ms": ms, "GB": peak / 1e9}


def main() -> None:
    chosen, args = courses.arguments(__doc__)
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    deadline = runner.deadline(60 * args.budget)
    # All compiles end before any step is timed, as they tune their kernels on the device.
    with concurrent.futures.ThreadPoolExecutor() as compiler:
        races = {name: Race(course, compiler) for name, course in chosen.items()}
    rows = [
        Row("attention", name, functools.partial(attentions.check, name))
        for name in attentions.CASES
    ]
    rows += [
        Row(name, entrant, functools.partial(race.timed, entrant), BY_HAND)
        for name, race in races.items()
        for entrant in race.entrants
    ]
    # Clearing JAX's caches would make `train_step` plan again.
    runner.finish(runner.run(rows, deadline(), args.output, after_each=lambda: None))


if __name__ == "__main__":
    main()
