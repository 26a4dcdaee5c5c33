"""Checks the traffic counter on programs whose traffic is known on paper."""

import jax
import jax.numpy as jnp

from benchmarks.accelerators import compilers
from benchmarks.accelerators.report import Report


def _add(x: jax.Array, y: jax.Array) -> tuple[jax.Array]:
    return (x + y,)


def _loop(x: jax.Array, y: jax.Array) -> tuple[jax.Array]:
    return (jax.lax.fori_loop(0, 7, lambda _, x: jnp.sin(x), x),)


def _branch(x: jax.Array, y: jax.Array) -> tuple[jax.Array]:
    return (jax.lax.cond(y.sum() > 0, lambda: x + y, lambda: -x),)


def _layer_by_layer(x: jax.Array, y: jax.Array) -> tuple[jax.Array]:
    """Slices as a scan does, but writes into `x`: a GPU first fills a scan's output with zeros."""
    layers = y.reshape(16, -1)

    def write(i: jax.Array, stack: jax.Array) -> jax.Array:
        layer = jnp.sin(layers[i].astype(x.dtype))
        return jax.lax.dynamic_update_index_in_dim(stack, layer, i, axis=0)

    return (jax.lax.fori_loop(0, 16, write, x.reshape(layers.shape)).reshape(x.shape),)


def _scanned_matmuls(x: jax.Array, w: jax.Array) -> tuple[jax.Array]:
    """The barrier makes each layer copy its weight out of the stack, beside the first matmul."""
    return (jax.lax.scan(lambda x, w: (jax.lax.optimization_barrier(w) @ (x @ x), None), x, w)[0],)


# Bytes an element, for a float32 `x` and a bfloat16 `y`.
_ON_PAPER = {
    _add: 4 + 2 + 4,
    _loop: 7 * (4 + 4),
    _branch: 2 + (4 + 2 + 4),
    _layer_by_layer: 2 + 4,
}


def check(report: Report) -> None:
    x, y = (jax.ShapeDtypeStruct((8192, 16384), dtype) for dtype in (jnp.float32, jnp.bfloat16))
    for function, expected in _ON_PAPER.items():
        compiled = compilers.compile_step(function, compilers.mesh(report.platform), x, y, carry=1)
        moved = compiled.program.cost().traffic / x.size
        claim = f"the counter gives {moved:.2f} for {function.__name__}, not {expected}"
        report.holds(claim, abs(moved - expected) < 0.05)
    if report.on_gpu:
        _check_a_scan(report)
        _check_the_collectives(report)


def _check_a_scan(report: Report) -> None:
    """For each weight: 2 + 2 bytes for the copy, 2 + 2 for `x @ x`, and 2 + 2 + 2 for the other."""
    x, mesh = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16), compilers.mesh("H100")
    for layers in (4, 16):
        w = jax.ShapeDtypeStruct((layers, *x.shape), x.dtype)
        program = compilers.compile_step(_scanned_matmuls, mesh, x, w, carry=1).program
        moved = program.cost().traffic / w.size
        report.holds(f"the counter gives {moved:.2f} for {layers} layers", abs(moved - 14) < 0.05)
        report.holds("the scan has no asynchronous slice", "fusion-start" in program.opcodes)


def _check_the_collectives(report: Report) -> None:
    """Each of five trips gathers the whole array, and scatters a sum of it."""
    mesh, x = compilers.mesh("H100", 8), jax.ShapeDtypeStruct((1024, 1024), jnp.float32)

    def trip(_: jax.Array, x: jax.Array) -> jax.Array:
        return jax.lax.psum_scatter(
            jnp.sin(jax.lax.all_gather(x, "x", tiled=True)), "x", tiled=True
        )

    loop = jax.shard_map(
        lambda x: (jax.lax.fori_loop(0, 5, trip, x),),
        mesh=mesh,
        in_specs=jax.P("x"),
        out_specs=jax.P("x"),
    )
    exchanged = compilers.compile_step(loop, mesh, x, carry=1).program.cost().exchanged / x.size
    report.holds(f"the collectives' counter gives {exchanged}, not 40", exchanged == 5 * (4 + 4))
