"""`save_matmuls`: it names the chosen results, and adds those names to each checkpoint's policy."""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from jax import lax
from jax.ad_checkpoint import checkpoint_name

from optax_mp._core import checks, platforms
from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Call, Node
from optax_mp._programs.precision import FLOAT8_SCALE
from optax_mp._programs.running import Schedule, Task, rewritten, task_of_call
from optax_mp._programs.tracing import tracing
from optax_mp._programs.wrappers import wrapped
from optax_mp._saving import choosing
from optax_mp._saving.choosing import Candidate, Choice

P = ParamSpec("P")
T = TypeVar("T")

_SAVED = "saved by save_matmuls"


def _policy(checkpoint: Node, saved: list[Candidate]) -> Callable:
    """A policy that adds to the checkpoint's own, and takes nothing from it."""
    own = jaxprs.checkpoint_options(checkpoint.equation)["policy"]
    names = {_SAVED, FLOAT8_SCALE, *(x.name for x in saved if x.name)}
    saves_kernels = any(x.is_kernel for x in saved)

    def policy(primitive: Any, *types: Any, **params: Any) -> Any:
        verdict = own(primitive, *types, **params) if own else False
        if jaxprs.is_offloaded(verdict):
            return verdict
        is_named = primitive.name == "name" and params["name"] in names
        return is_named or (saves_kernels and jaxprs.is_kernel(primitive.name)) or verdict

    return policy


def _named(node: Node, behind_a_barrier: bool, operands: list[Any]) -> list[Any]:
    results = node.run(operands)
    with node.in_its_place():
        # Without it, XLA may run a matmul twice: once for its readers, and once into the stack
        # that a scan saves. It also saves the matmul's own result, and not a wider one after it.
        results = lax.optimization_barrier(results) if behind_a_barrier else results
        return checkpoint_name(results, _SAVED)


def _schedule(call: Call, choice: Choice, behind_barriers: bool) -> Schedule | None:
    named = {x for each in choice.saved if not (each.name or each.is_kernel) for x in each.nodes}
    saved: dict[Node, list[Candidate]] = {x: [] for x in choosing.checkpoints(call)}
    for each in choice.saved:
        saved[each.checkpoint].append(each)

    def tasks_of(call: Call) -> list[Task]:
        tasks = []
        for node in call.nodes:
            if node in named:
                run = functools.partial(_named, node, behind_barriers)
                tasks.append(Task(node.operands, node.results, run, node.after))
            elif node in saved:
                changes: dict[str, Any] = {"policy": _policy(node, saved[node])}
                if node.site.trips > 1:
                    # XLA can't merge the two passes of a loop anyway, and the barrier that would
                    # prevent it makes each layer copy its weights out of their stack.
                    changes["prevent_cse"] = False
                body = rewritten(node.calls[0], tasks_of) or Schedule(node.calls[0])
                tasks.append(task_of_call(node, [body], **changes))
        return tasks

    return rewritten(call, tasks_of)


def saving(fn: Callable, max_bytes: float, tell: Callable[[Choice], None]) -> Callable:
    """`save_matmuls`, which will `tell` what it has chosen whenever it is traced."""

    def run(fn: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        with tracing(fn, args, kwargs, upcast=False) as traced:
            call = Call(traced.program)
            tell(choice := choosing.choose(call, max_bytes))
            schedule = _schedule(call, choice, platforms.traced_for(traced.inputs) == "gpu")
            if schedule is None:
                return traced.finish(jaxprs.evaluate(traced.program, traced.inputs))
            return traced.finish(schedule(*traced.inputs))

    return wrapped(fn, run)


def save_matmuls(fn: Callable[P, T], max_bytes: float = math.inf) -> Callable[P, T]:
    """`fn`, whose checkpointed layers save the results of their matmuls and attention kernels.

    `jax.checkpoint` says what may be computed again. With memory to spare, the backward pass need
    only repeat the elementwise work. This adds to a checkpoint's own policy, and changes no number.
    Put it around `autocast`, and the gradient around it. `train_step` does so by itself.

    Args:
        fn: A function with `jax.checkpoint` around its layers. It takes what `autocast` takes.
        max_bytes: How much more to save on each device. Where not all fits, it takes what is
            dearest to compute for its bytes.

    Returns:
        A function with the arguments and results of `fn`.

    Examples:
        >>> layer, w = jax.checkpoint(lambda w: jnp.sin(w @ w).sum()), jnp.eye(16)
        >>> gradients = jax.grad(layer), jax.grad(omp.save_matmuls(layer))
        >>> [len(omp.precision_report(fn, w).products) for fn in gradients]
        [4, 3]
    """
    return saving(fn, float(checks.non_negative("max_bytes", max_bytes)), lambda _: None)
