"""The memory modes by name, and the examples' schedule."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax

import optax_mp as omp

ADAM_MODES = (
    "float32",
    "full",
    "remainder",
    "stochastic",
    "remainder+bfloat16",
    "stochastic+bfloat16",
    "stochastic+compressed",
    "full+int8",
    "remainder+int8",
    "stochastic+int8",
    "stochastic+int8_columns",
    "stochastic+factored",
    "stochastic+adafactor",
    "plain-bfloat16",
    "float16",
    "float8",
)
LION_MODES = ("lion:float32", "lion:stochastic+bfloat16", "lion:stochastic+int8")
MODES = ADAM_MODES + LION_MODES


def schedule(peak: Any, steps: int) -> optax.Schedule:
    """A linear warm-up over a twentieth of the steps, then a cosine down to a tenth."""
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, steps // 20 + 1, steps + 2, 0.1)
    return lambda count: peak * shape(count)


def adafactor(rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """It has no momentum. With steps that don't scale with the weights, it takes Adam's rates."""
    return optax.adafactor(
        rate, min_dim_size_to_factor=64, multiply_by_parameter_scale=False, clipping_threshold=None
    )


def setup(
    mode: str, rate: optax.Schedule, **options: Any
) -> tuple[jnp.dtype, optax.GradientTransformation]:
    """The weights' dtype and the optimizer. `options` are for `mixed_precision`.

    Without any, the float32 and the plain modes use optax alone.
    """
    ours: Callable[..., optax.GradientTransformation] = functools.partial(omp.adamw, rate)
    theirs = optax.adamw(rate)
    if mode in LION_MODES:  # its steps are all of full size, so it takes a smaller rate
        ours = functools.partial(omp.lion, lambda count: rate(count) / 3)
        theirs = optax.lion(lambda count: rate(count) / 3)
    clip, wrap = omp.clip_by_global_norm(1.0), functools.partial(omp.mixed_precision, **options)
    if mode in ("float16", "float8"):  # both with full masters; float8 is a matter of the loss
        scaler = omp.dynamic_loss_scale(2**12) if mode == "float16" else None
        tx = wrap(optax.chain(clip, ours()), loss_scale=scaler)
        return jnp.dtype(jnp.float16 if scaler else jnp.bfloat16), tx
    master, _, moments = mode.removeprefix("lion:").partition("+")
    if master in ("float32", "plain-bfloat16"):
        tx = optax.chain(optax.clip_by_global_norm(1.0), theirs)
        return jnp.dtype(master.removeprefix("plain-")), wrap(tx) if options else tx
    others = {"compressed": omp.compress_state(theirs), "adafactor": adafactor(rate)}
    step = others.get(moments) or ours(moments=moments or "float32")
    return jnp.dtype(jnp.bfloat16), wrap(optax.chain(clip, step), master=master)
