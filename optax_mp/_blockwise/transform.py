"""`blockwise`: its arguments, and the way from a function to its plan and its run."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from optax_mp._blockwise import running
from optax_mp._blockwise.planning import Planner
from optax_mp._core import checks
from optax_mp._core.warn import warn
from optax_mp._fusion import support
from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Call
from optax_mp._programs.tracing import tracing
from optax_mp._programs.wrappers import wrapped

P = ParamSpec("P")
T = TypeVar("T")


def _inlined(equation: jaxprs.Equation) -> jaxprs.Program | None:
    """A logsumexp is opened, so that the blocks may run along the axis that it sums over."""
    if jaxprs.is_of_jax(equation, "logsumexp"):
        return jaxprs.inner_programs(equation)[0]
    return jaxprs.program_outside_kernels(equation)


def blockwise(
    fn: Callable[P, T],
    *,
    max_bytes: float = 2**28,
    attention: Callable | str | None = None,
    offload: bool = False,
) -> Callable[P, T]:
    """`fn`, with its large logits, attention scores and hidden layers made a block at a time.

    Where a matmul's result is larger than `max_bytes` and is soon made small again, that region
    runs on one block of rows after another, and its derivative computes each block again. The
    results and the random numbers are those of `fn`. What can't be split stays whole, with a
    warning. Put `autocast` around it, and the gradient around that.

    An attention is recognized by what it computes, in any layout. It runs by heads, and without the
    blocks that a causal mask or a window hides.

    Args:
        fn: A function that reduces its logits itself, such as a loss. It takes what `autocast`
            takes: arrays, trees with other leaves too, or NNX objects.
        max_bytes: The size of a block of the largest array on one device, in the dtype that `fn`
            gives it. A region holds a few such arrays at once. Larger blocks are faster.
        attention: A kernel for the attentions, as for `autocast`.
        offload: Whether the input of each `jax.checkpoint`ed layer waits for the backward pass in
            the host's memory.

    Returns:
        A function with the arguments and results of `fn`.

    References:
        Zhao et al., AutoChunk, 2024: <https://arxiv.org/abs/2401.10652>

    Examples:
        >>> def loss(head, x):
        ...     return jax.nn.logsumexp(x @ head, axis=-1).mean()
        >>> head, x = jnp.zeros((16, 1024)), jnp.ones((256, 16))
        >>> print(f"{omp.blockwise(loss, max_bytes=2**16)(head, x):.3f}")
        6.931
    """
    if isinstance(max_bytes, bool):
        raise TypeError(f"max_bytes must be a number, such as 2**28, but got {max_bytes}.")
    limit = float(checks.number("max_bytes", max_bytes, lambda x: x > 0, "positive, such as 2**28"))
    kernel = support.checked(attention)
    if not isinstance(offload, bool):
        raise TypeError(f"offload must be True or False, but got {offload!r}.")

    def run(fn: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        with tracing(fn, args, kwargs, upcast=False) as traced:
            call = Call(traced.program, inlines=_inlined)
            own = support.here(kernel, traced.inputs)
            plan = Planner(call, limit, own, offload).whole(call)
            for warning in plan.warnings:
                warn(warning)
            return traced.finish(running.run(plan, traced.inputs, own))

    return wrapped(fn, run)
