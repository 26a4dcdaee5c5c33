"""cuDNN where there is none: JAX's own wrappers run, and only its two calls are lowered otherwise.

So the checks of the arguments, the derivative, `vmap` and the partitioning are the real ones.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax._src.interpreters import mlir


@contextlib.contextmanager
def an_h100() -> Iterator[None]:
    """JAX asks the machine for its cuDNN and its GPU while it traces."""
    with mock.patch.multiple(
        cudnn,
        check_cudnn_version=lambda: 91900,
        check_compute_capability=lambda least: float(least) <= 9,
    ):
        yield


@contextlib.contextmanager
def _lowered_as(platform: str, forward: Callable, backward: Callable) -> Iterator[None]:
    primitives = cudnn._dot_product_attention_fwd_p, cudnn._dot_product_attention_bwd_p
    with an_h100(), mock.patch.dict(mlir._platform_specific_lowerings[platform]):
        for primitive, fn in zip(primitives, (forward, backward)):
            mlir.register_lowering(primitive, mlir.lower_fun(fn), platform)
        yield


def _statistics(query: jax.Array, offsets: jax.Array) -> tuple[int, ...]:
    documents = cudnn.get_max_seg_per_batch(offsets)
    return query.shape[0] * documents, query.shape[2], query.shape[1]


# For the H100's compiler: the operands, results and saved values, and none of the arithmetic.


def _moved_forward(*operands: jax.Array, is_training: bool, **_: Any) -> list[jax.Array]:
    query, key, value, bias = lax.optimization_barrier(operands[:4])
    keys = jnp.repeat(key + value, query.shape[2] // key.shape[2], 2)
    mixed = query + keys[:, :1] * (1 + keys.sum(1, keepdims=True)) + bias.sum()
    sums = jnp.resize(query.sum(-1, jnp.float32).mT, _statistics(query, operands[6]))
    return list(lax.optimization_barrier((mixed, sums)))[: 1 + is_training]


def _moved_backward(*operands: jax.Array, variadic_args: tuple, **_: Any) -> list[jax.Array]:
    query, key, value, bias, sums, mixed, cotangent = lax.optimization_barrier(
        (*operands[:4], *operands[10:13])
    )
    of_query = query * mixed * cotangent + sums[: len(query)].mT[..., None].astype(query.dtype)
    gradients = of_query, key * value, key + value, -bias
    return list(lax.optimization_barrier(gradients))[: 3 + variadic_args[1]]


def moving_the_bytes() -> contextlib.AbstractContextManager:
    return _lowered_as("cuda", _moved_forward, _moved_backward)


# For a CPU: the numbers, by what cuDNN's arguments mean.


def _documents(x: jax.Array, sizes: jax.Array, offsets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each token's document or -1, and its place in it. Offsets count elements, over all rows."""
    batch, length, heads, size = x.shape
    if not offsets.size:
        places = jnp.broadcast_to(jnp.arange(length), (batch, length))
        return jnp.where(places < sizes[:, None], 0, -1) if sizes.size else 0 * places, places
    firsts = offsets.reshape(-1)[: sizes.size] // (heads * size)
    places = jnp.arange(batch * length).reshape(batch, length, 1) - firsts
    is_inside = (places >= 0) & (places < sizes.reshape(-1))
    return jnp.where(is_inside.any(-1), is_inside.argmax(-1), -1), (places * is_inside).sum(-1)


def _attention(
    integers: tuple, options: dict[str, Any], query: Any, key: Any, value: Any, bias: Any
) -> jax.Array:
    (of_queries, rows), (of_keys, columns) = (
        _documents(x, *integers[side::2]) for side, x in enumerate((query, key))
    )
    distances = rows[:, :, None] - columns[:, None]
    visible = (of_queries[:, :, None] == of_keys[:, None]) & (of_keys[:, None] >= 0)
    if "CAUSAL" in options["mask_type"].name:
        visible &= distances >= 0
    if options["sliding_window_length"]:
        visible &= (distances >= 0) & (distances < options["sliding_window_length"])
    key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], 2) for x in (key, value))
    einsum = functools.partial(jnp.einsum, precision="highest")
    scores = options["scale"] * einsum("bqhd,bkhd->bhqk", query, key) + (bias if bias.size else 0)
    # A query beyond its length isn't computed. Any other that has no key is NaN.
    is_computed = (of_queries >= 0)[:, None, :, None]
    scores = jnp.where(is_computed, jnp.where(visible[:, None], scores, -jnp.inf), 0)
    return einsum("bhqk,bkhd->bqhd", is_computed * jax.nn.softmax(scores), value)


def _beyond(x: jax.Array, sizes: jax.Array, offsets: jax.Array) -> jax.Array:
    """cuDNN writes nothing beyond a length, so there may be anything."""
    return jnp.where(_documents(x, sizes, offsets)[0][..., None, None] < 0, jnp.nan, x)


def _exact_forward(*operands: jax.Array, is_training: bool, **options: Any) -> list[jax.Array]:
    query, integers = operands[0], operands[4:8]
    mixed = _attention(integers, options, *(x.astype(jnp.float32) for x in operands[:4]))
    results = (
        _beyond(mixed, *integers[::2]).astype(query.dtype),
        jnp.zeros(_statistics(query, integers[2])),
    )
    return list(results)[: 1 + is_training]


def _exact_backward(*operands: jax.Array, **options: Any) -> list[jax.Array]:
    integers, wide = operands[4:8], (x.astype(jnp.float32) for x in operands[:4])
    _, pull_back = jax.vjp(functools.partial(_attention, integers, options), *wide)
    *gradients, of_bias = pull_back(operands[12].astype(jnp.float32))
    sides = integers[::2], integers[1::2], integers[1::2]
    gradients = [*(_beyond(x, *side) for x, side in zip(gradients, sides)), of_bias]
    return [x.astype(operands[0].dtype) for x in gradients][: 3 + options["variadic_args"][1]]


def computing_on_a_cpu() -> contextlib.AbstractContextManager:
    return _lowered_as("cpu", _exact_forward, _exact_backward)
