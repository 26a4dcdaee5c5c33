"""Running a program as its plan says."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from optax_mp._blockwise import offloading
from optax_mp._blockwise.choosing import Loop
from optax_mp._blockwise.planning import Plan
from optax_mp._fusion import rewrite
from optax_mp._fusion.support import Kernel
from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Value
from optax_mp._programs.running import Schedule, Task, task_of_call
from optax_mp._slicing.blocks import Blocks
from optax_mp._slicing.piece import SliceStep


def _run_loop(loop: Loop, operands: list[Any]) -> list[Any]:
    """For each output its results or, if it is partial, the list of its stacked parts."""
    blocks, given = (
        Blocks(loop.outputs[0].cut.size, loop.count),
        dict(zip(loop.piece.reads, operands)),
    )
    by_block, whole = [x for x in given if x.cut], [x for x in given if not x.cut]

    def block(rows: jax.Array, slices: list[Any], shared: list[Any]) -> list[list[Any]]:
        results = loop.piece.run(dict(zip([*by_block, *whole], [*slices, *shared])), rows)
        return [results[step] for step in loop.outputs]

    arrays = [(given[x], x.cut) for x in by_block if x.cut]
    stacks, lasts = blocks.map(block, arrays, [given[x] for x in whole])
    results: list[Any] = []
    for index, step in enumerate(loop.outputs):
        pairs = zip(stacks[index], lasts[index] if lasts else [None] * len(stacks[index]))
        if step.partial:
            results.append([x if y is None else jnp.concatenate([x, y[None]]) for x, y in pairs])
        else:
            results += [blocks.joined(x, y, step.cut) for x, y in pairs]
    return results


def _finish(step: SliceStep, operands: list[Any]) -> list[Any]:
    assert step.partial is not None
    with step.node.in_its_place():
        return step.partial.finish(step.node, operands[0], operands[1:])


def _tasks_of(loop: Loop) -> Iterator[Task]:
    """The loop's task, and one for each reduction's parts, which may have to wait for another of
    the outputs.
    """
    results: list[Value] = []
    for step in loop.outputs:
        if step.partial is None:
            results += step.node.results
            continue
        results.append(parts := Value(aval=None))
        needs = [parts, *step.partial.needs(step.node)]
        yield Task(needs, step.node.results, functools.partial(_finish, step))
    yield Task([x.value for x in loop.piece.reads], results, functools.partial(_run_loop, loop))


def schedule(plan: Plan, kernel: Kernel | None) -> Schedule:
    tasks = [task for loop in plan.loops for task in _tasks_of(loop)]
    tasks += [rewrite.task_of(x, kernel) for x in plan.attentions]
    for node, plans in plan.inner.items():
        bodies = [schedule(x, kernel) for x in plans]
        if inputs := plan.offloaded.get(node):
            around, policy = offloading.naming(inputs), offloading.policy(node)
            tasks.append(task_of_call(node, bodies, around, policy=policy))
        else:
            tasks.append(task_of_call(node, bodies))
    return Schedule(plan.call, tasks)


def run(plan: Plan, inputs: list[Any], kernel: Kernel | None) -> list[Any]:
    if plan.changes_nothing:
        return jaxprs.evaluate(plan.call.program, inputs)
    return schedule(plan, kernel)(*inputs)
