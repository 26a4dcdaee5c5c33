"""What `step_in_backward` will do with a step: by layers, by leaves, or nothing."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from optax_mp._in_backward import layers, loops, savings, unrolled
from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Call, Node, Value, upstream
from optax_mp._programs.jaxprs import Equation, Program

_SHOWN = 5
_WORTH_A_WARNING = 0.02  # of all gradients' elements
_IN_A_LOOP = (
    "step_in_backward keeps all gradients whole, as they are taken or summed inside a loop, a "
    "branch or a shard_map. Put it inside, around the function that takes one step. For "
    "micro-batches, pass accumulate= to mixed_precision."
)
_NOT_WORTH_IT = "step_in_backward would save little or nothing, so the plain step runs."
_CALLED_TWICE = (
    "the layers run more than once in the loss. Join the batches, and call the model once"
)
_MIXED = (
    "an operation reads all their layers at once. If the layers don't lie along the first axis, "
    "tell the optimizer with stacked="
)


def _inlined(equation: Equation) -> Program | None:
    """Opens custom derivatives too: the step has taken its gradient, so they no longer matter."""
    if jaxprs.name(equation) in jaxprs.CUSTOM_DERIVATIVES:
        return jaxprs.inner_programs(equation)[0]
    return jaxprs.plain_program(equation)


class _StepGraph(Call):
    splits_barriers = True


class Plan(NamedTuple):
    """The passes of the scans, or those of unrolled layers.

    With neither, the step runs as it was traced.
    """

    call: Call
    by_layers: Sequence[loops.Pass] = ()
    by_leaves: unrolled.Plan | None = None
    warning: str | None = None


def _leaf_name(gradient: Value, call: Call, paths: Sequence[str]) -> str | None:
    """The first of the step's results that has its sizes, and that it reaches without mixing."""

    def later(value: Value) -> list[Value]:
        # What another backward loop reads is the gradient of an activation, whatever its shape.
        readers = [x for x in call.readers[value] if not (x.name == "scan" and x.is_backward)]
        return [x for node in readers for x in node.results if x.size >= gradient.size]

    reached, sizes = upstream([gradient], later), sorted(gradient.shape)
    found = (p for p, x in zip(paths, call.outputs) if x in reached and sorted(x.shape) == sizes)
    return next(found, None)


def _lines(
    obstacles: dict[Value, Node], call: Call, paths: Sequence[str]
) -> Iterator[tuple[str, str]]:
    """For each gradient that stays whole, the cause and a line about it."""
    for gradient, node in sorted(obstacles.items(), key=lambda pair: -pair[0].size):
        name = _leaf_name(gradient, call, paths)
        leaf = f"\n  {name or 'a leaf'} {gradient.shape}"
        if node.name == "add_any" and name:
            yield _CALLED_TWICE, leaf
        # A backward scan also stacks the gradients of activations, which the pass itself reads.
        elif name or not node.is_backward:
            yield _MIXED, f"{leaf}, for {node.name} at {node.source_line}"


def _warning(found: Sequence[tuple[str, str]]) -> str | None:
    if not found:
        return None
    causes, lines = (list(dict.fromkeys(column)) for column in zip(*found))
    more = f"\n  and {len(lines) - _SHOWN} more" if len(lines) > _SHOWN else ""
    return (
        f"step_in_backward keeps these gradients whole, as {'; or as '.join(causes)}. The step is "
        f"right, but needs their memory.{''.join(lines[:_SHOWN])}{more}"
    )


def _come_at_once(gradients: Sequence[Value], call: Call) -> bool:
    """Whether one loop or branch gives most of them, so that a second pass would free nothing.

    It goes by their sizes: JAX moves casts, transposes and sums out of a loop.
    """
    sizes = collections.Counter(x.size for x in gradients)
    calls = (x for x in call.nodes if x.is_backward and x.kind not in (None, "checkpoint"))
    given = (collections.Counter(x.size for x in node.results) & sizes for node in calls)
    return any(2 * sum(own.elements()) > sum(sizes.elements()) for own in given)


def _is_of_activations(gradient: Value, call: Call) -> bool:
    """Whether the backward pass goes on from it, as from what the loop of `blockwise` stacks."""

    def later(value: Value) -> list[Value]:
        return [x for node in call.readers[value] if node.is_backward for x in node.results]

    reached = (x.node for x in upstream(later(gradient), later) if x.node)
    return any(node.name == "dot_general" or node.calls for node in reached)


def plan(program: Program, result_paths: Sequence[str]) -> Plan:
    call = _StepGraph(program, inlines=_inlined)
    if not any(node.is_backward for node in call.nodes):
        if any(node.is_backward for node in call.walk()):
            return Plan(call, warning=_IN_A_LOOP)
        raise ValueError(
            "step_in_backward got a function that takes no gradient. Pass the whole train "
            "step: the one function that differentiates the loss and applies the update."
        )
    gradients = unrolled.gradients_of(call)
    if reason := savings.why_none(gradients, call):
        return Plan(call, warning=f"{_NOT_WORTH_IT} {reason}")
    total = sum(x.size for x in gradients)
    analysis, obstacles = layers.analyse(call)
    large = {x: node for x, node in obstacles.items() if x.size >= _WORTH_A_WARNING * total}
    warning = _warning(list(_lines(large, call, result_paths)))

    scanned = [x for x in (*analysis.gradients, *obstacles) if not _is_of_activations(x, call)]
    # A small model's layers may have fewer weights than its embedding, but more leaves.
    has_more_leaves = len(scanned) >= sum(len(x.shape) == 2 for x in gradients)
    has_most_weights = 2 * sum(x.size for x in scanned) >= total
    if scanned and (has_more_leaves or has_most_weights):
        return Plan(call, by_layers=loops.passes(analysis), warning=warning)
    if _come_at_once(gradients, call):
        return Plan(call, warning=_IN_A_LOOP)
    return Plan(call, by_leaves=unrolled.plan(call, gradients), warning=warning)
