"""A low estimate of a program's temporaries, from its shapes alone.

It counts only what no compiler fuses away: the operands and the results of matmuls and kernels,
and what loops stack up or carry.
"""

import collections

from optax_mp._programs import costs, jaxprs
from optax_mp._programs.graph import Call, Node, Value


def _is_unfused(node: Node) -> bool:
    if node.name in jaxprs.MATMULS or node.name in ("pallas_call", "ffi_call"):
        return True
    return "attention" in node.name or any(jaxprs.has_matmuls(x.program) for x in node.calls)


def _new_results(node: Node, computed: set[Value]) -> list[Value]:
    """The results that need memory of their own.

    A loop updates in place what it carries from the program's inputs.
    """
    if node.kind != "scan":
        return node.results
    constants, count = jaxprs.scan_parts(node.equation)
    inputs = set(node.caller.inputs) - computed
    carried = zip(node.results, node.operands[constants : constants + count])
    return [x for x, start in carried if start not in inputs] + node.results[count:]


def temporary_bytes(call: Call) -> float:
    """The most that is alive on one device at a time, in the order of the program."""
    computed: set[Value] = set()
    stored: set[Value] = set()
    last_read: dict[Value, int] = {}
    for place, node in enumerate(call.nodes):
        sources = [x.viewed(jaxprs.MOVES | {"broadcast_in_dim"}) for x in node.operands]
        last_read |= dict.fromkeys([*node.results, *node.operands, *sources], place)
        if _is_unfused(node):
            stored.update(computed.intersection(sources), _new_results(node, computed))
        if _is_unfused(node) or not computed.isdisjoint(node.operands):
            computed.update(node.results)

    ending = collections.defaultdict(list)
    for value in stored.difference(call.outputs):
        ending[last_read[value]].append(value)
    alive = peak = 0.0
    for place, node in enumerate(call.nodes):
        alive += costs.resident(x for x in node.results if x in stored and x not in call.outputs)
        inside = min(map(temporary_bytes, node.calls), default=0)
        peak = max(peak, alive + inside)
        alive -= costs.resident(ending[place])
    return peak
