"""`step_in_backward`: it traces a step, plans its passes and runs them."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from optax_mp._core.platforms import in_slices
from optax_mp._core.warn import warn
from optax_mp._in_backward import planning, running, unrolled
from optax_mp._programs.tracing import tracing
from optax_mp._programs.wrappers import wrapped

P = ParamSpec("P")
T = TypeVar("T")


def _run(step: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    with in_slices(True), tracing(step, args, kwargs, upcast=False) as traced:
        plan = planning.plan(traced.program, traced.result_paths)
        if plan.warning:
            warn(plan.warning)
        if plan.by_leaves:
            return traced.finish(unrolled.run(plan.call, plan.by_leaves, traced.inputs))
        if plan.by_layers:
            return traced.finish(running.run(plan.call, plan.by_layers, traced.inputs))
    return step(*args, **kwargs)  # traced again, as the optimizer's form for slices is slower


def step_in_backward(step: Callable[P, T]) -> Callable[P, T]:
    """The same train step, but each layer's gradient is used where the backward pass makes it.

    So the whole gradient never exists, which saves two bytes a parameter. The weights and the state
    are the plain step's, but for the order of some sums, and a run may switch at any step.

    An update that depends on all gradients, as the skip and a global clip do, gets them from a
    backward pass of its own, at about 1.7 times the arithmetic. With no global clip and
    `mixed_precision(..., skip_nonfinite=False)`, one pass does. A gradient that can't be taken by
    layers stays whole, with a warning. So do all, where activations outweigh them.

    Args:
        step: The whole train step, in any framework: it takes a gradient, and applies the update.

    Returns:
        A function with the arguments and results of `step`. Put `jit` around it, and donate the
        weights and the state.

    References:
        Lv et al., Full Parameter Fine-tuning for Large Language Models with Limited Resources
        (LOMO), 2023: <https://arxiv.org/abs/2306.09782>

    Examples:
        >>> def step(layers, x):
        ...     loss = lambda layers: jax.lax.scan(lambda x, w: (x @ w, None), x, layers)[0].sum()
        ...     return layers - 0.5 * jax.grad(loss)(layers)
        >>> layers = jnp.stack([jnp.eye(64)] * 2)
        >>> print(jax.jit(omp.step_in_backward(step))(layers, jnp.ones(64))[:, 0, 0])
        [0.5 0.5]
    """
    return wrapped(step, _run)
