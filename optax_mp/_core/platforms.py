"""The choices that depend on how and where the code runs."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

T = TypeVar("T")


def by_platform(*args: Any, cpu: Callable[..., T], default: Callable[..., T]) -> T:
    return lax.platform_dependent(*args, cpu=cpu, default=default)


def on_one_cpu(*args: Any, cpu: Callable[..., T], default: Callable[..., T]) -> T:
    """Like `by_platform`, for a CPU form whose reshapes would gather a sharded array."""
    if jax.device_count() > 1:
        return default(*args)
    return by_platform(*args, cpu=cpu, default=default)


def opaque(value: np.generic | np.ndarray) -> jax.Array:
    """A constant that XLA's algebraic simplifier can't see."""
    return lax.optimization_barrier(value)


@jax.jit
def fence(values: T, beside: jax.Array) -> T:
    """`values`, which the CPU compiler must put in memory, and can't fuse into their readers.

    It drops `optimization_barrier` before it fuses, but it can't see through a conditional that
    is always taken. `beside` is any array that is known only at run time.
    """

    def hidden(values: T, x: jax.Array) -> T:
        always = (x > 0) | ~(x > 1)
        return lax.cond(always, lambda v: v, lambda v: jax.tree.map(jnp.zeros_like, v), values)

    first = lax.stop_gradient(beside.reshape(-1)[0])
    return on_one_cpu(values, first, cpu=hidden, default=lambda values, _: values)


def reduce_together(
    arrays: list[jax.Array], identity: np.generic, combine: Callable[..., jax.Array], axis: int
) -> list[jax.Array]:
    """One reduction over several arrays of one shape.

    XLA's CPU back end writes a plain reduction's input to memory, but fuses this with its producer.
    """
    starts = [identity] * len(arrays)
    return lax.reduce(arrays, starts, lambda a, b: list(map(combine, a, b)), [axis])


def branch(predicate: jax.Array, taken: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """`lax.cond`, which outside `jit` would compile both branches again on every call."""
    if not isinstance(predicate, jax.core.Tracer):
        return taken() if predicate else otherwise()
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return lax.cond(predicate, taken, otherwise)
    # Under shard_map, the branches must agree on the axes along which each result varies.
    types = jax.eval_shape(taken), jax.eval_shape(otherwise)

    def vary(x: Any, *others: Any) -> Any:
        axes = {axis for other in others for axis in jax.typeof(other).manual_axis_type.varying}
        missing = axes - jax.typeof(x).manual_axis_type.varying
        return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x

    return lax.cond(
        predicate,
        lambda: jax.tree.map(vary, taken(), *types),
        lambda: jax.tree.map(vary, otherwise(), *types),
    )
