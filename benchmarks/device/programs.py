"""The programs that are timed on a device. `make accelerators` compiles them for an H100."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import optax_mp as omp
from benchmarks import contenders, transformer, workloads
from benchmarks.contenders import BY_HAND, STEPS, Step
from benchmarks.step import SCALE
from benchmarks.workloads import abstract


class Scale(NamedTuple):
    tree: workloads.Shapes
    model: transformer.Size
    batch: tuple[int, int]
    matrices: workloads.Shapes
    elements: int  # of the longest array
    rounds: int
    block_bytes: int  # small enough to put the attention in bands


FULL = Scale(
    workloads.gpt(blocks=6, width=2048),
    transformer.BILLION,
    (4, 1025),
    workloads.hidden_matrices(16, 2048),
    2**26,
    5,
    2**27,
)
SMALL = Scale(
    workloads.many(2),
    transformer.Size(64, 64, 64, 2, 8),
    (1, 65),
    workloads.hidden_matrices(1, 8),
    2**13,
    1,
    2**15,
)
TRAINED = (
    BY_HAND,
    "full",
    "remainder",
    "stochastic",
    "stochastic, bfloat16 moments",
    "stochastic, factored",
)
CUDNN = "autocast, cuDNN attention"
IN_BACKWARD = "stochastic, factored, step_in_backward"
BLOCKWISE = "autocast, blockwise"
OFFLOAD = "autocast, blockwise, offload"


class Program(NamedTuple):
    step: Step  # `(params, state, inputs) -> (params, state)`
    init: Callable[[Any], Any]
    params: Any  # shapes and dtypes
    inputs: Any  # those of gradients, or of tokens
    queued: int = 2  # the steps between two waits for the device
    deviation: float = 1.0  # of the gradients
    plain: Step | None = None  # the form that it must agree with, before it is timed
    compared: int = 1  # the result whose change is compared
    tolerance: float = 0.05  # two orders of the same 16-bit roundings differ by a percent or two


def _optimizer_steps(scale: Scale) -> dict[str, Program]:
    def program(contender: contenders.Contender) -> Program:
        params = abstract(scale.tree, contender.dtype)
        grads = abstract(scale.tree, contender.grad_dtype or contender.dtype)
        # Large enough to be clipped, and small enough for float16.
        return Program(contender.step, contender.init, params, grads, 10, SCALE / 100)

    return {name: program(contender) for name, contender in STEPS.items()}


def _on_the_model(scale: Scale, step: Step, init: Callable) -> Program:
    params = abstract(transformer.shapes(scale.model), jnp.bfloat16)
    return Program(step, init, params, jax.ShapeDtypeStruct(scale.batch, jnp.int32))


def _train_steps(scale: Scale) -> dict[str, Program]:
    loss = transformer.loss_function(scale.model)
    steps = {
        name: _on_the_model(scale, STEPS[name].train_step(loss), STEPS[name].init)
        for name in TRAINED
    }
    plain = steps["stochastic, factored"]
    # A last bit of a gradient flips a few stochastic roundings, each by a whole step.
    checked = plain._replace(plain=plain.step, compared=0, tolerance=0.2)
    return steps | {IN_BACKWARD: checked._replace(step=omp.step_in_backward(plain.step))}


def _gradients(scale: Scale) -> dict[str, Program]:
    def program(loss: Callable) -> Program:
        def step(params: Any, _: Any, tokens: jax.Array) -> tuple[Any, Any]:
            return params, jax.grad(loss)(params, tokens)

        return _on_the_model(scale, step, optax.tree.zeros_like)

    def in_blocks(**options: Any) -> Callable:
        return omp.autocast(omp.blockwise(loss, max_bytes=scale.block_bytes, **options))

    loss = transformer.loss_function(scale.model)
    losses = {
        "annotated by hand": loss,
        "autocast": omp.autocast(loss),
        "autocast, float8": omp.autocast(loss, products="float8"),
        CUDNN: in_blocks(attention="cudnn"),
        BLOCKWISE: in_blocks(),
        OFFLOAD: in_blocks(offload=True),
        'autocast, lower=".*"': omp.autocast(loss, lower=".*"),
    }
    found = {name: program(fn) for name, fn in losses.items()}
    plain = found["autocast"].step
    return found | {name: found[name]._replace(plain=plain) for name in (CUDNN, BLOCKWISE, OFFLOAD)}


def _muon_steps(scale: Scale, platform: str) -> dict[str, Program]:
    matrices = abstract(scale.matrices, jnp.float32)
    return {
        name: Program(muon.step, muon.init, matrices, matrices)
        for name, muon in contenders.muons(platform).items()
    }


def programs(scale: Scale, platform: str) -> dict[str, dict[str, Program]]:
    """By part and name. The first of each part is its baseline."""
    return {
        "steps": _optimizer_steps(scale),
        "train": _train_steps(scale),
        "gradients": _gradients(scale),
        "muon": _muon_steps(scale, platform),
    }
