"""`blockwise`, and its way through a program and the programs inside it."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

from optax_mp._blockwise import stretches
from optax_mp._blockwise.loops import Loop
from optax_mp._blockwise.planning import Planner, Rows, Unsplittable, activations
from optax_mp._core import checks, jaxprs
from optax_mp._core.warn import warn
from optax_mp._slicing.dag import Dag, Node, Run, Var
from optax_mp._slicing.piece import Piece, Step
from optax_mp._tracing.arguments import tracing
from optax_mp._tracing.wrappers import wrapped

P = ParamSpec("P")
T = TypeVar("T")
_ENTERED = "call", "checkpoint", "scan", "while", "cond", "shard_map"


def _warn_of_whole(stretch: stretches.Stretch, reason: str) -> None:
    """Only for logits and scores. A layer's activations are large too, but never get small."""
    for matmul in list(filter(stretches.expands, stretch.matmuls))[:1]:
        result = matmul.results[0]
        warn(
            f"blockwise leaves the result of the matmul at {matmul.source_line} whole, which is "
            f"{result.shape} and takes {result.bytes / 2**20:,.1f} MiB: {reason}"
        )


def _exits(dag: Dag, max_bytes: float) -> dict[Node, tuple[Planner, Step, Rows]]:
    found, outputs = stretches.find(dag, max_bytes), set(dag.outputs)
    computed = activations(dag) if found else set()
    exits: dict[Node, tuple[Planner, Step, Rows]] = {}
    for stretch in found:
        if not outputs.isdisjoint(stretch.wide):
            _warn_of_whole(
                stretch,
                "the function returns it, or a checkpoint, a loop or a branch does. Reduce it to "
                "what you need, such as the loss, before that.",
            )
        elif stretch.exits:
            planner = Planner(stretch, dag.nodes, computed)
            try:
                exits |= {x.node: (planner, x, rows) for x, rows in planner.steps().items()}
            except Unsplittable as error:
                (node,) = error.args
                _warn_of_whole(
                    stretch, f"{node.name} at {node.source_line} can't run on some rows alone."
                )
    return exits


def _loops(dag: Dag, max_bytes: float) -> Iterator[Loop]:
    """Exits share a loop if they have the same rows, and wait for equally many other loops."""
    exits = _exits(dag, max_bytes)
    depths: dict[Node | None, int] = collections.defaultdict(int)
    groups: dict[tuple[Planner, int], list[tuple[Rows, list[Step]]]] = collections.defaultdict(list)

    def deepest(variables: Sequence[Var]) -> int:
        return max((depths[x.node] for x in variables), default=0)

    for node in dag.nodes if exits else ():
        if node not in exits:
            depths[node] = max(deepest(node.operands), depths[node.after])
            continue
        planner, step, rows = exits[node]
        depths[node] = 1 + deepest([x.var for x in Piece([step], planner.computes).reads])
        alike = groups[planner, depths[node]]
        steps = next((steps for other, steps in alike if rows.agree_with(other)), None)
        if steps is None:
            alike.append((rows, steps := []))
        steps.append(step)
    for (planner, _), alike in groups.items():
        yield from (Loop(planner, steps, max_bytes) for _, steps in alike)


@dataclasses.dataclass(eq=False)
class _Call:
    """A task of `dag.Run`: a loop, a branch or a checkpoint whose programs have changed."""

    operands: list[Var]
    results: list[Var]
    after: Node | None
    run: Callable[[list[Any]], list[Any]]


def _run_call(node: Node, functions: list[Callable | None], operands: list[Any]) -> list[Any]:
    with node.in_its_place():
        if jaxprs.call_kind(node.equation) == "shard_map":
            assert functions[0] is not None
            return list(jaxprs.shard_mapped(node.equation, functions[0])(*operands))
        programs = [
            program
            if fn is None
            else jaxprs.traced_like(program, fn, [None] * len(jaxprs.bare(program).invars))
            for program, fn in zip(jaxprs.inner_programs(node.equation), functions)
        ]
        return jaxprs.with_programs(node.equation, operands, programs)


def _in_blocks(program: jaxprs.Program, max_bytes: float) -> Callable | None:
    """The program as a function that runs its stretches in blocks, or None if it has none."""
    dag = Dag(program)
    tasks: list[Any] = list(_loops(dag, max_bytes))
    taken = {x for task in tasks for x in task.results}
    for node in dag.nodes:
        if jaxprs.call_kind(node.equation) in _ENTERED and taken.isdisjoint(node.results):
            functions = [_in_blocks(x, max_bytes) for x in jaxprs.inner_programs(node.equation)]
            if any(functions):
                run = functools.partial(_run_call, node, functions)
                tasks.append(_Call(node.operands, node.results, node.after, run))
    return (lambda *inputs: Run(dag, inputs, tasks).outputs()) if tasks else None


def blockwise(fn: Callable[P, T], *, max_bytes: float = 2**28) -> Callable[P, T]:
    """`fn`, with its large logits, attention scores and hidden layers made a block at a time.

    Where a matmul's result is larger than `max_bytes` and is soon made small again, that stretch
    runs on one block of rows after another, and its derivative computes each block again. The
    results and the random numbers are those of `fn`. What can't be split stays whole, with a
    warning. Put `autocast` around it, and the gradient around that.

    Args:
        fn: A function that reduces its logits itself, such as a loss. It takes what `autocast`
            takes: arrays, trees with other leaves too, or NNX objects.
        max_bytes: The size of a block of the largest array, in the dtype that `fn` gives it. A
            stretch holds a few such arrays at once. Larger blocks are faster.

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

    def run(fn: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        with tracing(fn, args, kwargs, upcast=False) as traced:
            split = _in_blocks(traced.program, limit)
            results = (
                split(*traced.inputs) if split else jaxprs.evaluate(traced.program, traced.inputs)
            )
            return traced.finish(results)

    return wrapped(fn, run)
