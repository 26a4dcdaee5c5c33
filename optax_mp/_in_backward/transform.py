"""`step_in_backward`: its checks, and the choice between scanned and unrolled layers."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from optax_mp._core import jaxprs
from optax_mp._core.platforms import in_slices
from optax_mp._core.warn import warn
from optax_mp._in_backward import layers, loops, unrolled
from optax_mp._slicing.dag import Dag, Node, Run, Var, in_order
from optax_mp._tracing.arguments import Traced, tracing
from optax_mp._tracing.wrappers import wrapped

P = ParamSpec("P")
T = TypeVar("T")
_SHOWN = 5
_WORTH_A_WARNING = 0.02  # of all gradients' elements


def _has_a_backward_pass(program: jaxprs.Program) -> bool:
    return any(
        jaxprs.backward_passes(x) or any(map(_has_a_backward_pass, jaxprs.inner_programs(x)))
        for x in jaxprs.equations(program)
    )


def _leaf_name(gradient: Var, traced: Traced, dag: Dag) -> str | None:
    """The first of the step's results that has its shape, and that it reaches without mixing."""

    def later(var: Var) -> list[Var]:
        # What another backward loop reads is the gradient of an activation, whatever its shape.
        readers = [x for x in var.readers if not (x.name == "scan" and x.is_backward)]
        return [x for node in readers for x in node.results if x.size >= gradient.size]

    reached = set(in_order([gradient], later))
    outputs = zip(traced.result_paths, dag.outputs)
    paths = (path for path, x in outputs if x in reached and x.shape == gradient.shape)
    return next(paths, None)


def _warn_of_whole(obstacles: dict[Var, Node], total: int, traced: Traced, dag: Dag) -> None:
    lines = []
    for gradient, node in sorted(obstacles.items(), key=lambda pair: -pair[0].size):
        name = _leaf_name(gradient, traced, dag)
        # A backward scan also stacks the gradients of activations, which the pass itself reads.
        if gradient.size >= _WORTH_A_WARNING * total and (name or not node.is_backward):
            where = node.source_line
            lines.append(f"\n  {name or 'a leaf'} {gradient.shape}, for {node.name} at {where}")
    if lines:
        more = f"\n  and {len(lines) - _SHOWN} more" if len(lines) > _SHOWN else ""
        warn(
            "step_in_backward keeps these gradients whole, as an operation reads all their layers "
            "at once. The step is right, but needs their memory." + "".join(lines[:_SHOWN]) + more
        )


def _results(traced: Traced) -> list[Any]:
    # The step has taken its gradient, so a function with a custom derivative is only a function.
    dag = Dag(traced.program, splits_barriers=True, inlines=jaxprs.CUSTOM_DERIVATIVES)
    if not any(node.is_backward for node in dag.nodes):
        if not _has_a_backward_pass(traced.program):
            raise ValueError(
                "step_in_backward got a function that takes no gradient. Pass the whole train "
                "step: the one function that differentiates the loss and applies the update."
            )
        warn(
            "step_in_backward keeps all gradients whole, as they are taken inside a loop, a branch "
            "or a shard_map. Put it inside, around the function that takes one step. For "
            "micro-batches, pass accumulate= to mixed_precision."
        )
    gradients = unrolled.gradients_of(dag)
    total = sum(x.size for x in gradients)
    analysis, obstacles = layers.analyse(dag)
    _warn_of_whole(obstacles, total, traced, dag)
    scanned = [*analysis.gradients, *obstacles]
    # A small model's layers may have fewer weights than its embedding, but more leaves.
    others = [x for x in gradients if len(x.shape) == 2]
    if scanned and (len(others) <= len(scanned) or 2 * sum(x.size for x in scanned) >= total):
        return Run(dag, traced.inputs, loops.passes(analysis)).outputs()
    return unrolled.Passes(dag, gradients).run(traced.inputs)


def _run(step: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    with in_slices(True), tracing(step, args, kwargs, upcast=False) as traced:
        return traced.finish(_results(traced))


def step_in_backward(step: Callable[P, T]) -> Callable[P, T]:
    """The same train step, but each layer's gradient is used where the backward pass makes it.

    So the whole gradient never exists, which saves two bytes a parameter. The weights and the state
    are the plain step's, but for the order of some sums, and a run may switch at any step.

    An update that depends on all gradients, as the skip and a global clip do, gets them from a
    backward pass of its own, at about 1.7 times the arithmetic. With no global clip and
    `mixed_precision(..., skip_nonfinite=False)`, one pass does. A gradient that can't be taken by
    layers stays whole, with a warning.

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
