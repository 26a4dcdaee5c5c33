"""Running the passes of the scans, as they were planned."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_mp._in_backward.loops import Pass, by_layer, stacked_operands
from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Call, Value
from optax_mp._programs.running import Schedule, Task
from optax_mp._slicing.piece import Slice


def _collected(plan: Pass) -> list[Slice]:
    """The stacked results that have no buffer to go into."""
    carries = plan.scan.results[: jaxprs.scan_parts(plan.scan.equation)[1]]
    own = [by_layer(x) for x in plan.own if x not in carries]
    return own + [x for x in plan.stacks if x not in plan.overwritten]


def _layer(plan: Pass, given: dict[Value, Any], carried: tuple, index: jax.Array) -> tuple:
    (carry, buffers), scan, rows = carried, plan.scan, index[None]
    constants, carries = jaxprs.scan_parts(scan.equation)
    # A layer must read its weight from the buffer that it writes, or the compiler copies that.
    whole = {x: given[x.value] for x in plan.reads} | dict(zip(plan.overwritten.values(), buffers))
    known = {x: x.cut.row(array, index) if x.cut else array for x, array in whole.items()}
    for step, arrays in plan.layers.run(known, rows).items():
        known |= zip(step.results, arrays)

    inputs = [*(given[x] for x in scan.operands[:constants]), *carry]
    inputs += (known[x].squeeze(0) for x in stacked_operands(scan))
    results = jaxprs.evaluate(scan.calls[0].program, inputs)
    stacked = zip(scan.results[carries:], results[carries:])
    known |= {by_layer(value): jnp.expand_dims(x, 0) for value, x in stacked}

    done = plan.work.run(known, rows)
    for step, arrays in done.items():
        known |= zip(step.results, arrays)
    buffers = [
        lax.dynamic_update_index_in_dim(
            x, known[new], index, new.cut.axis, allow_negative_indices=False
        )
        for new, x in zip(plan.overwritten, buffers)
        if new.cut
    ]
    collected = [known[x] for x in _collected(plan)]
    return (results[:carries], buffers), (collected, [done[x] for x in plan.reductions])


def _operands(plan: Pass) -> list[Value]:
    needed = [x for step in plan.reductions if step.partial for x in step.partial.needs(step.node)]
    return list(dict.fromkeys([*(x.value for x in plan.reads), *needed]))


def _results(plan: Pass) -> list[Value]:
    reduced = [x for step in plan.reductions for x in step.node.results]
    return [*plan.own, *(x.value for x in plan.stacks), *reduced]


def _run_pass(plan: Pass, operands: Sequence[Any]) -> list[Any]:
    given, scan = dict(zip(_operands(plan), operands)), plan.scan
    constants, carries = jaxprs.scan_parts(scan.equation)
    start = (
        [given[x] for x in scan.operands[constants : constants + carries]],
        [given[x.value] for x in plan.overwritten.values()],
    )
    with scan.in_its_place():
        indices = jnp.arange(scan.params["length"], dtype=jnp.int32)
        body, reverse = functools.partial(_layer, plan, given), scan.params["reverse"]
        results: Any = lax.scan(body, start, indices, reverse=reverse)
        (carry, buffers), (collected, partials) = results
        made = dict(zip(scan.results, carry))
        made |= {new.value: x for new, x in zip(plan.overwritten, buffers)}
        for (value, cut), blocks in zip(_collected(plan), collected):
            made[value] = jnp.moveaxis(blocks, 0, cut.axis if cut else 0).reshape(value.shape)
    for (node, _, partial), parts in zip(plan.reductions, partials):
        assert partial is not None
        with node.in_its_place():
            needed = [given[x] for x in partial.needs(node)]
            made |= zip(node.results, partial.finish(node, parts, needed))
    return [made[x] for x in _results(plan)]


def run(call: Call, passes: Sequence[Pass], inputs: Sequence[Any]) -> list[Any]:
    tasks = [Task(_operands(x), _results(x), functools.partial(_run_pass, x)) for x in passes]
    return Schedule(call, tasks)(*inputs)
