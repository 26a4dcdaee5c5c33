"""The remedy "checkpoint": `jax.checkpoint` around the bodies of scans that have none."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Call, Node
from optax_mp._programs.running import Schedule, Task, rewritten, task_of_call
from optax_mp._programs.tracing import tracing
from optax_mp._programs.wrappers import wrapped


def lacks_one(node: Node) -> bool:
    if node.name != "scan" or node.has_effects or not jaxprs.has_matmuls(node.calls[0].program):
        return False
    return not any(x.kind == "checkpoint" for x in node.calls[0].walk())


def _around(body: Callable, outer: dict) -> Callable:
    # In a scan, XLA can't merge the two passes anyway.
    return jax.checkpoint(functools.partial(body, outer=outer), prevent_cse=False)


def _tasks(call: Call) -> list[Task]:
    return [task_of_call(x, [Schedule(x.calls[0])], _around) for x in call.nodes if lacks_one(x)]


def _run(fn: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    with tracing(fn, args, kwargs, upcast=False) as traced:
        call = Call(traced.program)
        return traced.finish((rewritten(call, _tasks) or Schedule(call))(*traced.inputs))


def checkpointed(fn: Callable) -> Callable:
    return wrapped(fn, _run)
