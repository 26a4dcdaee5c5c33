"""Whether a state on the host lowers the device's peak."""

from typing import Any

import jax
import jax.numpy as jnp

import optax_mp as omp
from benchmarks import harness, step
from benchmarks.accelerators import compilers
from benchmarks.accelerators.report import Report
from optax_mp._programs.costs import peak_bytes

LAYERS, WIDTH, TOKENS = 4, 4096, 32768


def _loss(params: list[jax.Array], x: jax.Array) -> jax.Array:
    for kernel in params:
        x = jnp.tanh(x @ kernel)
    return jnp.mean(x.astype(jnp.float32) ** 2)


def _peak(mesh: Any, memory_kind: str) -> float:
    """In bytes a parameter, activations included."""
    shapes = [(WIDTH, WIDTH)] * LAYERS + [(TOKENS, WIDTH)]
    *params, batch = compilers.placed([jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in shapes], mesh)
    tx = step.wrapped()
    at_rest = omp.state_shardings(tx, params, memory_kind=memory_kind)

    def train_step(params: Any, state: Any, batch: jax.Array) -> Any:
        grads = jax.grad(lambda p: omp.scale_gradient(_loss(p, batch), state))(params)
        grads, state = jax.lax.optimization_barrier((grads, state))
        return harness.applying(tx)(params, jax.device_put(state, jax.memory.Space.Device), grads)

    state = jax.tree.map(
        lambda x, where: x.update(sharding=where), jax.eval_shape(tx.init, params), at_rest
    )
    jitted = jax.jit(train_step, donate_argnums=(0, 1), out_shardings=(None, at_rest))
    return peak_bytes(jitted.lower(params, state, batch).compile()) / (LAYERS * WIDTH**2)


def peaks(report: Report) -> None:
    if report.on_gpu:
        return  # without the hardware, its compiler ignores memory kinds
    report.table("a train step of four dense layers", "state on the", "peak, bytes a parameter")
    on_device, on_host = (_peak(compilers.mesh("TPU"), kind) for kind in ("device", "pinned_host"))
    harness.table_row("device", f"{on_device:.2f}")
    harness.table_row(
        "host", report.figure("the peak with the state on the host", on_host, on_device - 4)
    )
