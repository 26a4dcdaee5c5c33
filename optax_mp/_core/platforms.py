"""The choices that depend on the compiler. Each is made at lowering, never from the host's devices:
programs for accelerators are compiled and exported on CPU hosts too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_mp._core.dtypes import is_traced
from optax_mp._core.sharding import agreeing, is_on_a_mesh, placed_like

T = TypeVar("T")

# Inside `with simulated_platform("gpu")` or "tpu", a CPU runs that platform's code, for the tests.
simulated_platform = jax.make_user_context("cpu")

# True while `step_in_backward` traces a step. Every platform then takes an accelerator's form of
# the optimizer, which has no branch around it and keeps a leaf's axes apart, and so can be sliced.
in_slices = jax.make_user_context(False)


class Target(NamedTuple):
    """What `train_step` knows of its devices, and of the mesh axes along which its batch lies."""

    platform: str | None = None
    batch_axes: tuple[str, ...] = ()


target = jax.make_user_context(Target())

# Options for `jax.jit`. Without both, a CPU's compiler drops the rounding of a matmul's result.
KEEP_ROUNDINGS = {"xla_allow_excess_precision": False, "xla_cpu_experimental_ynn_fusion_type": ""}
# There, some layouts of a bfloat16 matmul with a float32 result fail when they run.
CPU_LACKS_WIDENING_MATMULS = jax.__version_info__ < (0, 12, 1)


def default_device() -> jax.Device:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def traced_for(inputs: Any) -> str:
    """The platform, for the one choice that can't wait: JAX asks for cuDNN while it traces."""
    if simulated_platform.value != "cpu":
        return simulated_platform.value
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += (x.aval.sharding.mesh for x in jax.tree.leaves(inputs) if isinstance(x, jax.Array))
    devices = (x.abstract_device for x in meshes)
    platform = (
        target.value.platform or (next(filter(None, devices), None) or default_device()).platform
    )
    return "gpu" if platform == "cuda" else platform


def by_platform(
    *args: Any,
    cpu: Callable[..., T],
    accelerator: Callable[..., T],
    tpu: Callable[..., T] | None = None,
) -> T:
    """`by_hardware`, for forms that differ only in their speed and in the order of their sums."""
    if in_slices.value:
        return accelerator(*args)
    return by_hardware(*args, cpu=cpu, accelerator=accelerator, tpu=tpu)


def by_hardware(
    *args: Any,
    cpu: Callable[..., T],
    accelerator: Callable[..., T],
    tpu: Callable[..., T] | None = None,
) -> T:
    """`accelerator` runs on GPUs, and on TPUs unless they have a variant of their own."""
    if (forced := simulated_platform.value) != "cpu":
        return tpu(*args) if tpu is not None and forced == "tpu" else accelerator(*args)
    variants = {"cpu": cpu, "default": accelerator} | ({} if tpu is None else {"tpu": tpu})
    return lax.platform_dependent(
        *args, **dict(zip(variants, agreeing(list(variants.values()), *args)))
    )


def by_gpu(*args: Any, gpu: Callable[..., T], elsewhere: Callable[..., T]) -> T:
    """For an optimizer's forms whose numbers differ, so that in slices it gives the same ones."""
    if in_slices.value:  # a choice that waits for the lowering is a `cond`, which has no slices
        return (gpu if traced_for(args) == "gpu" else elsewhere)(*args)
    return by_hardware(*args, cpu=elsewhere, accelerator=gpu, tpu=elsewhere)


def branch(predicate: jax.Array, taken: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """`lax.cond`, which outside `jit` would compile both branches again on every call."""
    if not is_traced(predicate):
        return taken() if predicate else otherwise()
    return lax.cond(predicate, *agreeing([taken, otherwise]))


def opaque(value: np.generic | np.ndarray) -> jax.Array:
    """A constant that XLA's algebraic simplifier can't see."""
    return lax.optimization_barrier(value)


def recomputed(values: T) -> T:
    """`values`, such that what follows from them is computed again, and not kept in memory."""
    return lax.optimization_barrier(values)


def indices(values: list[int]) -> list[jax.Array]:
    """Indices for `dynamic_slice`, one for each of many kernels that are alike but for them.

    Identical kernels compile once, so the index must not be inlined. A CPU inlines even an opaque
    scalar, and reads it from an array; on an accelerator that would cost a kernel of its own.
    """

    def hidden() -> list[jax.Array]:
        pairs = (opaque(np.array([value, 0], np.int32)) for value in values)
        return [lax.index_in_dim(pair, 0, keepdims=False) for pair in pairs]

    return by_platform(cpu=hidden, accelerator=lambda: [opaque(np.int32(x)) for x in values])


@jax.jit
def fence(values: T, beside: jax.Array) -> T:
    """`values`, which the CPU compiler must put in memory, and can't fuse into their readers.

    It drops `optimization_barrier` before it fuses, but it can't see through a conditional that
    is always taken. `beside` is any array that is known only at run time.
    """

    def hidden(values: T, x: jax.Array) -> T:
        always = (x > 0) | ~(x > 1)
        return lax.cond(always, lambda v: v, lambda v: jax.tree.map(jnp.zeros_like, v), values)

    if is_on_a_mesh(values):  # where a conditional would cut the flow of shardings
        return values
    first = lax.stop_gradient(beside.reshape(-1)[0])
    return by_platform(values, first, cpu=hidden, accelerator=lambda values, _: values)


def kept_apart(values: T, beside: jax.Array) -> T:
    """Small `values`, which no compiler may compute again for each element that reads them."""
    return fence(recomputed(values), beside)


def following(x: jax.Array, other: jax.Array) -> jax.Array:
    """`x`, which a TPU must compute from `other`, and so can write in the same pass."""

    def chained(x: jax.Array, other: jax.Array) -> jax.Array:
        other = placed_like(other.astype(x.dtype), x)
        return jnp.where(jnp.isnan(x) & jnp.isnan(other), other, x)

    return by_platform(x, other, cpu=lambda x, _: x, accelerator=lambda x, _: x, tpu=chained)


def reduce_together(
    arrays: list[jax.Array], identity: np.generic, combine: Callable[..., jax.Array], *axes: int
) -> list[jax.Array]:
    """One reduction over several arrays of one shape.

    A CPU writes a plain reduction's input to memory, but fuses this with its producer. A GPU
    finishes each plain reduction in a kernel of its own, and this in one for all.
    """
    starts = [identity] * len(arrays)
    return lax.reduce(arrays, starts, lambda a, b: list(map(combine, a, b)), axes)
