"""The remedy "checkpoint": `jax.checkpoint` around scans' bodies and unrolled layers."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Call, Node
from optax_mp._programs.running import Schedule, Task, rewritten, task_of_call
from optax_mp._programs.tracing import tracing
from optax_mp._programs.wrappers import wrapped
from optax_mp._train_step import segments
from optax_mp._train_step.segments import Segment


def _lacks_one(node: Node) -> bool:
    if node.name != "scan" or node.has_effects or not jaxprs.has_matmuls(node.calls[0].program):
        return False
    return not any(x.kind == "checkpoint" for x in node.calls[0].walk())


def _around(body: Callable, outer: dict) -> Callable:
    # In a scan, XLA can't merge the two passes anyway.
    return jax.checkpoint(functools.partial(body, outer=outer), prevent_cse=False)


def _of_scans(call: Call) -> list[Task]:
    return [task_of_call(x, [Schedule(x.calls[0])], _around) for x in call.nodes if _lacks_one(x)]


def _of_segment(segment: Segment) -> Task:
    made = {x for node in segment.nodes for x in node.results}
    read = dict.fromkeys(x for node in segment.nodes for x in node.operands)
    operands = [x for x in read if x not in made]

    def run(given: list[Any]) -> list[Any]:
        # By closure, so that constants stay constants for the rewrites around this one.
        def layers() -> list[Any]:
            known = dict(zip(operands, given))
            for node in segment.nodes:
                known.update(zip(node.results, node.run([known[x] for x in node.operands])))
            return [known[x] for x in segment.results]

        return jax.checkpoint(layers)()

    return Task(operands, segment.results, run)


def _run(fn: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    with tracing(fn, args, kwargs, upcast=False) as traced:
        whole = Call(traced.program)
        unrolled = list(map(_of_segment, segments.of_unrolled_layers(whole)))
        schedule = rewritten(whole, lambda x: _of_scans(x) + (unrolled if x is whole else []))
        return traced.finish((schedule or Schedule(whole))(*traced.inputs))


def places(loss: Call) -> list[str]:
    """Where `checkpointed` would put its checkpoints, in words."""
    scans = (f"the body of the scan at {x.source_line}" for x in loss.walk() if _lacks_one(x))
    found = list(dict.fromkeys(scans))
    if unrolled := segments.of_unrolled_layers(loss):
        lines = dict.fromkeys(x.nodes[-1].source_line for x in unrolled)
        found.append(f"{len(unrolled)} runs of layers, which end at {' or '.join(lines)}")
    return found


def checkpointed(fn: Callable) -> Callable:
    return wrapped(fn, _run)
