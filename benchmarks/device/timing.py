"""Timing one program on the device."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks import optax_peer
from benchmarks.device.programs import Program
from benchmarks.step import RATE, SCALE

_TOKENS = 64  # fewer than any vocabulary


def _drawn(shapes: Any, deviation: float, seed: int) -> Any:
    """Drawn on the device, which at this size is far quicker than NumPy."""
    leaves, structure = jax.tree.flatten(shapes)

    def draw(key: jax.Array, like: Any) -> jax.Array:
        if like.dtype == jnp.int32:
            return jax.random.randint(key, like.shape, 0, _TOKENS)
        return (deviation * jax.random.normal(key, like.shape)).astype(like.dtype)

    keys = jax.random.split(jax.random.key(seed), len(leaves))
    return structure.unflatten(map(draw, keys, leaves))


def milliseconds(enqueue: Callable, wait: Callable, queued: int, rounds: int) -> float:
    """The median time of a step, with several in the queue, as in a training loop."""
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        for _ in range(queued):
            enqueue()
        wait()
        times.append((time.perf_counter() - start) / queued)
    return 1e3 * statistics.median(times[1:])


def _checked(program: Program) -> dict[str, list[str]]:
    """One step of a form beside one of the plain form, from the same start."""
    if program.plain is None:
        return {}
    params, inputs = _drawn(program.params, 0.02, 0), _drawn(program.inputs, program.deviation, 1)
    start = params, jax.jit(program.init)(params)

    def change(step: Callable) -> Any:
        ends = (
            optax.tree.cast(x[program.compared], jnp.float32) for x in (step(*start, inputs), start)
        )
        return optax.tree.sub(*ends)

    own, plain = (change(jax.jit(step)) for step in (program.step, program.plain))
    gap = optax.tree.norm(optax.tree.sub(own, plain)) / optax.tree.norm(plain)
    return {"checked" if gap < program.tolerance else "failed": [f"the plain form's, to {gap:.0e}"]}


def timed(program: Program, rounds: int) -> dict[str, Any]:
    if "failed" in (verdict := _checked(program)):
        return verdict
    params = _drawn(program.params, 0.02, 0)
    inputs = _drawn(program.inputs, program.deviation, 1)
    carry = params, jax.jit(program.init)(params)
    step = jax.jit(program.step, donate_argnums=(0, 1), keep_unused=True)
    compiled = step.lower(*carry, inputs).compile()

    def enqueue() -> None:
        nonlocal carry
        carry = compiled(*carry, inputs)

    ms = milliseconds(enqueue, lambda: jax.block_until_ready(carry), program.queued, rounds)
    memory = compiled.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    return verdict | {"ms": ms, "GB": peak / 1e9}


def timed_in_torch(program: Program, rounds: int) -> dict[str, Any]:
    """PyTorch's fused AdamW, on the weights and the gradients of `program`."""
    from benchmarks import torch_peer

    if jax.default_backend() != "cpu" and torch_peer.DEVICE == "cpu":
        return {"skipped": "PyTorch doesn't see this device"}
    params = _drawn(program.params, 0.02, 0)
    peer = torch_peer.ScaledAdamW(params, RATE, SCALE, optax_peer.GROWTH_INTERVAL)
    grads = torch_peer.tensors(_drawn(program.inputs, program.deviation, 1))
    enqueue = functools.partial(peer.enqueue, grads)
    return {"ms": milliseconds(enqueue, torch_peer.wait, program.queued, rounds)}
