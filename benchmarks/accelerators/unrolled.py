"""`train_step` on nets of unrolled layers, with half their plain peak as the budget."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

import optax_mp as omp
from benchmarks.accelerators import compilers
from benchmarks.accelerators.hlo import Program
from benchmarks.accelerators.report import Report
from benchmarks.harness import table_row

_TX = omp.mixed_precision(omp.adamw(1e-3))
_MOST_ARITHMETIC = 4 / 3  # a step is three forward passes' worth, and may take one more


def _normalized(x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, axis=tuple(range(x.ndim - 1)))


def _convolved(x: jax.Array, kernel: jax.Array) -> jax.Array:
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)


def _residual(layer: Callable, params: list, x: jax.Array) -> jax.Array:
    for first, second in params:
        x = x + layer(jax.nn.relu(_normalized(layer(x, first))), second)
    return jnp.mean(x**2)


def _stacked(params: list, x: jax.Array) -> jax.Array:
    for kernel in params:
        x = jax.nn.gelu(x @ kernel)
    return jnp.mean(x**2)


# The loss, the shapes of its weights, and that of its input. From a width of 2048, the matmuls
# go to cuBLAS.
NETS = {
    "10 residual blocks of convolutions": (
        lambda params, x: _residual(_convolved, params, x),
        [[(3, 3, 128, 128)] * 2] * 10,
        (128, 56, 56, 128),
    ),
    "12 residual blocks of dense layers": (
        lambda params, x: _residual(jnp.matmul, params, x),
        [[(2048, 8192), (8192, 2048)]] * 12,
        (65536, 2048),
    ),
    "32 dense layers": (_stacked, [(2048, 2048)] * 32, (131072, 2048)),
}


def _arithmetic(text: str) -> int:
    """The counter knows cuBLAS's matmuls. The convolutions are of one size, so count those."""
    return text.count('custom_call_target="__cudnn$conv') or Program(text).cost().operations


def halved(report: Report) -> None:
    if not report.on_gpu:
        return
    columns = "plain, GB", "remedies", "GB", "arithmetic, over the plain step's"
    report.table("unrolled layers in half their plain peak", "net", *columns)
    for name in list(NETS)[: 1 if report.bounded_only else None]:
        loss, shapes, batch = NETS[name]
        typed = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)
        params = jax.tree.map(typed, shapes, is_leaf=lambda x: isinstance(x, tuple))
        arguments = params, jax.eval_shape(_TX.init, params), jax.ShapeDtypeStruct(batch, "float32")
        arguments = compilers.placed(arguments, compilers.mesh("H100"))
        plain = omp.train_step(loss, _TX, max_memory=80e9).plan(*arguments)
        half = omp.train_step(loss, _TX, max_memory=plain.peak_bytes / 2).plan(*arguments)
        before, after = (_arithmetic(x.compiled.as_text()) for x in (plain, half))
        table_row(
            name,
            f"{plain.peak_bytes / 1e9:.2f}",
            ", ".join(half.remedies),
            report.figure(f"the peak of {name}", half.peak_bytes / 1e9, half.max_bytes / 1e9),
            report.figure(f"the arithmetic of {name}", after / before, _MOST_ARITHMETIC),
        )
