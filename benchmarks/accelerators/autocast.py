"""A transformer's forward and backward pass under autocast, beside the same annotated by hand."""

import re
from collections.abc import Callable

import jax
import jax.numpy as jnp

import optax_mp as omp
from benchmarks import transformer
from benchmarks.accelerators import compilers
from benchmarks.accelerators.report import Report
from benchmarks.harness import table_row
from benchmarks.workloads import abstract

SIZE = transformer.BILLION._replace(layers=8)
TOKENS = jax.ShapeDtypeStruct((4, 1025), jnp.int32)
# The options, and the bounds on an H100's traffic and temporaries.
ROWS = {"autocast": ({}, (1.15, 1.4)), '`lower=".*"`': ({"lower": ".*"}, (1.05, 1.2))}


def passes(report: Report) -> None:
    if report.bounded_only and not report.on_gpu:
        return  # a TPU's compiler takes minutes
    report.table(
        "a transformer's gradient, as multiples of the one by hand", "model", "moved", "temporaries"
    )
    # Traced in float32, the model's annotations do nothing, so one function serves both.
    loss, params = transformer.loss_function(SIZE), abstract(transformer.shapes(SIZE), jnp.bfloat16)
    mesh = compilers.mesh(report.platform)

    def compiled(fn: Callable) -> compilers.Compiled:
        return compilers.compile_step(jax.grad(fn), mesh, params, TOKENS, carry=0)

    by_hand = compiled(loss)
    for name, (options, bounds) in ROWS.items():
        cast = compiled(omp.autocast(loss, **options))
        traffic_bound, temporaries_bound = bounds if report.on_gpu else (None, None)
        moved = cast.program.cost().traffic / by_hand.program.cost().traffic
        temporaries = cast.temporaries / by_hand.temporaries
        table_row(
            name,
            report.figure(f"the traffic of {name}", moved, traffic_bound),
            report.figure(f"the temporaries of {name}", temporaries, temporaries_bound),
        )


def cache_in_place(report: Report) -> None:
    """With `preserve_dtypes`, a decoding step makes no copy of its cache, which would count 1."""

    def decode(cache: jax.Array, x: jax.Array, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        cache = jax.lax.dynamic_update_slice(cache, x[:, None], (0, position, 0))
        weights = jax.nn.softmax(jnp.einsum("bd,btd->bt", x, cache))
        return cache, jnp.einsum("bt,btd->bd", weights, cache)

    cache = jax.ShapeDtypeStruct((32, 8192, 1024), jnp.bfloat16)
    others = jax.ShapeDtypeStruct((32, 1024), jnp.float32), jax.ShapeDtypeStruct((), jnp.int32)
    step = jax.jit(omp.autocast(decode, preserve_dtypes=True), donate_argnums=0)
    arguments = compilers.placed((cache, *others), compilers.mesh(report.platform))
    memory = step.lower(*arguments).compile().memory_analysis()
    copies = memory.temp_size_in_bytes / (2 * cache.size)
    cell = report.figure("the copies of a key-value cache", copies, 0.1 if report.on_gpu else None)
    print(f"\n{report.platform}: a decoding step's temporaries are {cell} times its cache")


def recomputation(report: Report) -> None:
    if not report.on_gpu:
        return
    size = transformer.Size(vocabulary=32000, width=1024, hidden=2816, layers=12)
    title = "the gradient of 12 scanned layers with no checkpoint, on 8192 tokens"
    report.table(title, "model", "temporaries, GB", "over by hand", "moved, over by hand")
    loss = transformer.loss_function(size, rematerialized=False)
    params = abstract(transformer.shapes(size), jnp.bfloat16)
    tokens, mesh = jax.ShapeDtypeStruct((8, 1025), jnp.int32), compilers.mesh("H100")
    models = {"by hand": loss, "autocast": omp.autocast(loss)}
    if not report.bounded_only:
        models["`recompute=False`"] = omp.autocast(loss, recompute=False)
    results = {}
    for name, fn in models.items():
        own = results[name] = compilers.compile_step(jax.grad(fn), mesh, params, tokens, carry=0)
        peer, bounds = results["by hand"], (0.6, 1.0) if name == "autocast" else (None, None)
        moved = own.program.cost().traffic / peer.program.cost().traffic
        table_row(
            name,
            f"{own.temporaries / 1e9:.1f}",
            report.figure(
                f"a scan's temporaries, {name}", own.temporaries / peer.temporaries, bounds[0]
            ),
            report.figure(f"a scan's traffic, {name}", moved, bounds[1]),
        )


def sums_across_devices(report: Report) -> None:
    """The dtype in which eight devices add a data-parallel weight gradient."""
    if not report.on_gpu:
        return
    mesh = compilers.mesh("H100", 8)
    w = jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P()))
    x = compilers.placed(jax.ShapeDtypeStruct((8192, 1024), jnp.bfloat16), mesh)
    print()
    for reduce_dtype, expected in ((None, "bf16"), ("float32", "f32")):
        loss = omp.autocast(lambda w, x: jnp.tanh(x @ w).sum(), reduce_dtype=reduce_dtype)
        text = jax.jit(jax.grad(loss)).lower(w, x).compile().as_text()
        found = re.findall(r"= \(?(\w+)\[\S* all-reduce(?:-start)?\(", text)
        print(f"H100: with reduce_dtype={reduce_dtype}, the devices add {found}")
        report.holds(f"reduce_dtype={reduce_dtype} adds {found}", found == [expected])
