"""What `blockwise` saves and costs: on an 8B Llama with 128,256 words, and on a sharded head."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

import optax_mp as omp
from benchmarks import transformer, workloads
from benchmarks.accelerators import compilers
from benchmarks.accelerators.in_backward import THREE_BYTES, Figures, figures
from benchmarks.accelerators.report import Report
from benchmarks.harness import table_row


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _unfused(query: jax.Array, key: jax.Array, value: jax.Array, is_causal: bool) -> jax.Array:
    return _forward(query, key, value, is_causal)[0]


def _forward(query: jax.Array, key: jax.Array, value: jax.Array, is_causal: bool) -> tuple:
    operands = lax.optimization_barrier((query, key, value))
    results = lax.optimization_barrier((sum(operands), operands[0].sum(-1, jnp.float32)))
    return results[0], (*operands, *results)


def _backward(is_causal: bool, saved: tuple, cotangent: jax.Array) -> tuple:
    *operands, result, sums, cotangent = lax.optimization_barrier((*saved, cotangent))
    shared = result * cotangent + sums[..., None].astype(result.dtype)
    return lax.optimization_barrier(tuple(x * shared for x in operands))


_unfused.defvjp(_forward, _backward)


def stand_in(query: jax.Array, key: jax.Array, value: jax.Array, is_causal: bool) -> jax.Array:
    """It has a fused kernel's operands, results and saved values, and none of its arithmetic."""
    return _unfused(query, key, value, is_causal)


def _in_blocks(**options: Any) -> Callable:
    return lambda loss: omp.autocast(omp.blockwise(loss, **options))


def _step(tokens: int, around_loss: Callable, in_backward: bool = False) -> Figures:
    size = transformer.EIGHT_BILLION
    return figures(THREE_BYTES, size, in_backward, batch=(1, tokens), around_loss=around_loss)


def peaks(report: Report) -> None:
    if not report.on_gpu:
        return
    columns = "tokens", "step", "GB", "estimated seconds", "seconds to compile"
    report.table("an 8B Llama's step in the three-byte mode, under autocast", *columns)
    plain, offloaded = _step(16384, omp.autocast), _in_blocks(attention=stand_in, offload=True)
    rows = [  # with the bounds on the peak and on the time
        (4096, "plain", omp.autocast, False, None, None),
        (4096, "blockwise", _in_blocks(), False, None, None),
        (16384, "plain", omp.autocast, False, None, None),
        (16384, "blockwise", _in_blocks(), False, 58, round(0.9 * plain.milliseconds / 1e3, 2)),
        (16384, "blockwise, step_in_backward", _in_blocks(), True, 48, None),
        (16384, "a stand-in kernel", _in_blocks(attention=stand_in), False, 55, 1.8),
        (32768, "blockwise", _in_blocks(), False, None, None),
        (163840, "blockwise, offload", _in_blocks(offload=True), False, None, None),
        (131072, "a stand-in kernel, offload", offloaded, False, 62, None),
        (262144, "a stand-in kernel, offload, step_in_backward", offloaded, True, 76, None),
    ]
    for tokens, name, around_loss, in_backward, most_bytes, most_seconds in rows:
        if most_bytes or not report.bounded_only:
            own, what = _step(tokens, around_loss, in_backward), f"{name} at {tokens} tokens"
            table_row(
                tokens,
                name,
                report.figure(f"the peak of {what}", own.gigabytes, most_bytes),
                report.figure(f"the time of {what}", own.milliseconds / 1e3, most_seconds),
                f"{own.compiled.seconds:.0f}",
            )


def cudnn(report: Report) -> None:
    if not report.on_gpu:
        return
    size = transformer.EIGHT_BILLION
    params = workloads.abstract(transformer.shapes(size), jnp.bfloat16)
    gradient = jax.grad(_in_blocks(attention="cudnn")(transformer.loss_function(size)))
    for devices in (1, 8):
        tokens = jax.ShapeDtypeStruct((devices, 4097), jnp.int32)
        calls = compilers.cudnn_calls(gradient, params, tokens, devices=devices)
        print(f"\nH100: attention='cudnn' on {devices} devices lowers to {calls}")
        report.holds(f"on {devices} devices, attention='cudnn' lowers to {calls}", len(calls) == 2)


def _head(explicit: bool, by_words: bool, around: Callable) -> tuple[float, float]:
    """The temporaries and the collectives, in GB."""
    mesh, rows = compilers.mesh("H100", 8, explicit), None if by_words else "x"

    def on(shape: tuple[int, ...], dtype: Any, *axes: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*axes)))

    def loss(head: jax.Array, x: jax.Array, labels: jax.Array) -> jax.Array:
        placed = jax.P(rows, None, "x" if by_words else None) if explicit else None
        logits = jnp.einsum("btd,dv->btv", x, head, out_sharding=placed)
        # On Explicit axes JAX has no lookup along a sharded axis.
        picked = jnp.where(jnp.arange(head.shape[1]) == labels[..., None], logits, 0).sum(-1)
        if not (explicit and by_words):
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        return (jax.nn.logsumexp(logits, -1) - picked).mean()

    head = on((4096, 128256), jnp.bfloat16, rows, "x" if by_words else None)
    arguments = head, on((8, 4096, 4096), jnp.bfloat16, rows), on((8, 4096), jnp.int32, rows)
    compiled = compilers.compile_step(jax.grad(around(loss), (0, 1)), mesh, *arguments)
    return compiled.temporaries / 1e9, compiled.program.cost().exchanged / 1e9


def sharded_head(report: Report) -> None:
    if not report.on_gpu:
        return
    columns = "plain", "blockwise", "their ratio"
    title = "the gradient of a head of 4096 × 128,256 on eight devices: temporaries, collectives"
    report.table(title, "sharded by", "axes", *columns)
    for by_words, explicit in ((False, False), (False, True), (True, False), (True, True)):
        plain, own = (_head(explicit, by_words, x) for x in (omp.autocast, _in_blocks()))
        names = "words" if by_words else "rows", "Explicit" if explicit else "Auto"
        ratios = (
            report.figure(f"the {what} of a head by {names}", a / b, bound)
            for what, a, b, bound in zip(("temporaries", "collectives"), own, plain, (0.5, 3))
        )
        table_row(*names, *(f"{a:.2f}, {b:.2f}" for a, b in (plain, own)), ", ".join(ratios))
