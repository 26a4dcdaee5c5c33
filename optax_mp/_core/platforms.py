"""The choices that depend on the compiler. Each is made at lowering, never from the host's devices:
programs for accelerators are compiled and exported on CPU hosts too.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_mp._core.sharding import agreeing, is_on_a_mesh
from optax_mp._core.trees import is_traced

T = TypeVar("T")

# Inside `with accelerator_forms(True)` a CPU runs the forms of a GPU, so that it can test them.
accelerator_forms = jax.make_user_context(False)


def by_platform(*args: Any, cpu: Callable[..., T], accelerator: Callable[..., T]) -> T:
    if accelerator_forms.value:
        return accelerator(*args)
    cpu, accelerator = agreeing(cpu, accelerator, *args)
    return lax.platform_dependent(*args, cpu=cpu, default=accelerator)


def on_one_cpu(*args: Any, cpu: Callable[..., T], elsewhere: Callable[..., T]) -> T:
    """Like `by_platform`, for a CPU form whose reshapes would gather a sharded array."""
    if is_on_a_mesh(args):
        return elsewhere(*args)
    return by_platform(*args, cpu=cpu, accelerator=elsewhere)


def branch(predicate: jax.Array, taken: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """`lax.cond`, which outside `jit` would compile both branches again on every call."""
    if not is_traced(predicate):
        return taken() if predicate else otherwise()
    return lax.cond(predicate, *agreeing(taken, otherwise))


def opaque(value: np.generic | np.ndarray) -> jax.Array:
    """A constant that XLA's algebraic simplifier can't see."""
    return lax.optimization_barrier(value)


def indices(values: list[int]) -> list[jax.Array]:
    """Indices for `dynamic_slice`, one for each of many kernels that are alike but for them.

    A CPU compiles identical kernels once, so there each reads its index from an array; a scalar
    would be inlined. On an accelerator such an array costs a kernel of its own.
    """

    def hidden() -> list[jax.Array]:
        pairs = (opaque(np.array([value, 0], np.int32)) for value in values)
        return [lax.index_in_dim(pair, 0, keepdims=False) for pair in pairs]

    def plain() -> list[Any]:
        return [np.int32(value) for value in values]

    return by_platform(cpu=hidden, accelerator=plain)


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
    return on_one_cpu(values, first, cpu=hidden, elsewhere=lambda values, _: values)


def reduce_together(
    arrays: list[jax.Array], identity: np.generic, combine: Callable[..., jax.Array], axis: int
) -> list[jax.Array]:
    """One reduction over several arrays of one shape.

    XLA's CPU back end writes a plain reduction's input to memory, but fuses this with its producer.
    """
    starts = [identity] * len(arrays)
    return lax.reduce(arrays, starts, lambda a, b: list(map(combine, a, b)), [axis])
