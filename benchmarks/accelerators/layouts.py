"""What the autocast's rules cost on models that are no plain transformer, as estimated times."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import optax_mp as omp
from benchmarks import transformer
from benchmarks.accelerators import compilers
from benchmarks.accelerators.report import Report
from benchmarks.harness import table_row
from benchmarks.workloads import abstract

Workload = tuple[Callable, tuple]  # a function of `autocast` that gives the program; its arguments


def _tokens(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def _loss(logits: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(logits, -1).mean()


def resnet50() -> Workload:
    """The gradient on 64 images, with the batch statistics as an auxiliary result."""
    blocks, shapes, inputs = [], {"stem": (7, 7, 3, 64), "head": (2048, 1000)}, 64
    for stage, depth in enumerate((3, 4, 6, 3)):
        for index in range(depth):
            name, width = f"{stage}.{index}", 64 << stage
            shapes |= {f"{name}.in": (1, 1, inputs, width), f"{name}.mix": (3, 3, width, width)}
            shapes[f"{name}.out"] = (1, 1, width, 4 * width)
            if index == 0:
                shapes[f"{name}.skip"] = (1, 1, inputs, 4 * width)
            blocks.append((name, 2 if stage and not index else 1))
            inputs = 4 * width

    def loss(w: Any, images: jax.Array) -> tuple[jax.Array, list]:
        statistics = []

        def conv(x: jax.Array, name: str, stride: int = 1) -> jax.Array:
            numbers = "NHWC", "HWIO", "NHWC"
            y = lax.conv_general_dilated(
                x, w[name], (stride,) * 2, "SAME", dimension_numbers=numbers
            )
            mean, variance = y.mean((0, 1, 2)), y.var((0, 1, 2))
            statistics.append((mean, variance))
            return (y - mean) * lax.rsqrt(variance + 1e-5)

        x = jax.nn.relu(conv(images, "stem", 2))
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        for name, stride in blocks:
            y = jax.nn.relu(conv(jax.nn.relu(conv(x, f"{name}.in")), f"{name}.mix", stride))
            skip = conv(x, f"{name}.skip", stride) if f"{name}.skip" in w else x
            x = jax.nn.relu(skip + conv(y, f"{name}.out"))
        return _loss(x.mean((1, 2)) @ w["head"]), statistics

    images = jax.ShapeDtypeStruct((64, 224, 224, 3), jnp.float32)
    return lambda cast: jax.grad(cast(loss), has_aux=True), (abstract(shapes, jnp.bfloat16), images)


def one_hot_embedding() -> Workload:
    def loss(w: Any, tokens: jax.Array) -> jax.Array:
        x = jax.nn.one_hot(tokens, 32000) @ w["embed"]
        return _loss((x + jnp.tanh(x @ w["hidden"])) @ w["head"])

    shapes = {"embed": (32000, 2048), "hidden": (2048, 2048), "head": (2048, 32000)}
    return lambda cast: jax.grad(cast(loss)), (abstract(shapes, jnp.bfloat16), _tokens(8192))


def einsum_experts() -> Workload:
    """Top-1 routing over 32 experts with a capacity, dispatched and combined as in GShard."""

    def loss(w: Any, tokens: jax.Array) -> jax.Array:
        x = jax.nn.standardize(w["embed"][tokens])
        gates = jax.nn.softmax(x @ w["router"])
        chosen = jax.nn.one_hot(gates.argmax(-1), 32)
        place = (chosen.cumsum(1) * chosen).astype(jnp.int32) - 1
        dispatch = jax.nn.one_hot(place, 128) * chosen[..., None]
        hidden = jnp.einsum("gecd,edh->gech", jnp.einsum("gsec,gsd->gecd", dispatch, x), w["up"])
        out = jnp.einsum("gech,ehd->gecd", jax.nn.gelu(hidden), w["down"])
        x += jnp.einsum("gsec,gecd->gsd", dispatch * gates[..., None], out)
        return _loss(x @ w["head"])

    shapes = {"embed": (1024, 1024), "router": (1024, 32), "head": (1024, 1024)}
    shapes |= {"up": (32, 1024, 4096), "down": (32, 4096, 1024)}
    return lambda cast: jax.grad(cast(loss)), (abstract(shapes, jnp.bfloat16), _tokens(8, 2048))


def decoding() -> Workload:
    """One token through the layers of a 1B Llama, with a cache of 4096."""
    size = transformer.BILLION

    def layer(position: jax.Array, x: jax.Array, inputs: tuple) -> tuple[jax.Array, None]:
        w, keys, values = inputs
        query = (jax.nn.standardize(x) @ w["query"]).reshape(-1, size.head)
        scores = jnp.einsum("hd,thd->ht", query, keys)
        weights = jax.nn.softmax(scores, where=jnp.arange(len(keys)) <= position)
        x += jnp.einsum("ht,thd->hd", weights, values).reshape(1, -1) @ w["out"]
        return x + (jax.nn.silu(x @ w["gate"]) * (x @ w["up"])) @ w["down"], None

    def decode(w: Any, keys: jax.Array, values: jax.Array, token: jax.Array) -> jax.Array:
        layers = {k.removeprefix("layers."): x for k, x in w.items() if "." in k}
        x, _ = lax.scan(lambda *x: layer(token[0], *x), w["embed"][token], (layers, keys, values))
        return x @ w["head"]

    cache = jax.ShapeDtypeStruct(
        (size.layers, 4096, size.width // size.head, size.head), jnp.bfloat16
    )
    weights = abstract(transformer.shapes(size), jnp.bfloat16)
    return lambda cast: cast(decode), (weights, cache, cache, _tokens(1))


WORKLOADS = {
    "ResNet-50's gradient": resnet50,
    "a one-hot embedding's gradient": one_hot_embedding,
    "an einsum mixture of experts' gradient": einsum_experts,
    "decoding one token": decoding,
}


def _milliseconds(workload: Workload, **options: Any) -> float:
    build, arguments = workload
    program = build(lambda fn: omp.autocast(fn, **options))
    compiled = compilers.compile_step(program, compilers.mesh("H100"), *arguments, carry=0)
    return 1e3 * compilers.estimated_seconds(compiled, program, *arguments)


def estimates(report: Report) -> None:
    if not report.on_gpu:
        return
    report.table("estimated times under autocast", "model", "ms", "over no rules")
    for name, workload in WORKLOADS.items():
        own, no_rules = _milliseconds(workload()), _milliseconds(workload(), lower=".*")
        table_row(name, f"{own:.2f}", report.figure(f"the time of {name}", own / no_rules, 1.15))
