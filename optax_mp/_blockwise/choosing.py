"""Choosing among a region's options by their cost, and gathering the chosen outputs into loops.

Outputs share a loop if they run over the same rows, and if neither needs the other's whole result.
In a softmax over blocks of the vocabulary, the max waits for no loop, and the sum of `exp(x - max)`
for one, so they take two loops. Over blocks of tokens, each block has its own max, and one loop
does.
"""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from optax_mp._blockwise.options import Options, Rows
from optax_mp._blockwise.regions import plain_matmuls
from optax_mp._core.dtypes import is_floating
from optax_mp._programs import costs
from optax_mp._programs.graph import Node, Value, in_order
from optax_mp._slicing.blocks import block_count
from optax_mp._slicing.piece import Piece, Slice, SliceStep

_RUNS_OF_A_MATMUL = 4  # forward, again for the derivative, and once for each operand's gradient
_PASSES_OVER_A_READ = 4  # forward, again, and its gradient's sum is read and written
_PASSES_OVER_A_BLOCK = 8


class Output(NamedTuple):
    options: Options
    rows: Rows
    step: SliceStep


class Loop(NamedTuple):
    """The outputs that run together, in `count` blocks. The sizes are for one device."""

    outputs: list[SliceStep]
    piece: Piece
    count: int  # type: ignore[assignment]
    whole_bytes: float  # of the largest array, had it not been cut
    added_bytes: float  # of the copies and the sums that the loop needs
    seconds: float


def _devices_in_a_block(piece: Piece, length: int) -> int:
    """The rows of a block must be a multiple of this, to lie as Explicit axes say. 0 if none do."""
    multiple = 1
    for value, cut in (*piece.reads, *(x for step in piece.steps for x in step.results)):
        if cut and cut.outer % (devices := costs.devices_along(value, cut.axis)):
            if cut.outer > 1 or cut.size != length:
                return 0
            multiple = math.lcm(multiple, devices)
    return 0 if length % multiple else multiple


def _loop(outputs: Sequence[Output], max_bytes: float, activations: set[Value]) -> Loop:
    options, steps = outputs[0].options, [x.step for x in outputs]
    piece, length = Piece(steps, options.computes), steps[0].cut.size
    made = [x for step in piece.steps for x in step.results]

    def share(x: Slice) -> float:
        return length / x.cut.size if x.cut else 1

    large = [x for x in made if x.value in options.region.large]
    whole = max((costs.bytes_on_a_device(x.value) * share(x) for x in large), default=1)
    multiple = _devices_in_a_block(piece, length)
    unseen = costs.unseen_devices(options.region.matmuls[0].results[0])
    count = block_count(length, whole / max_bytes, multiple, unseen) if multiple else 1

    added, seconds = 0.0, _PASSES_OVER_A_BLOCK * whole / costs.MEMORY_BYTES_A_SECOND
    for x in piece.reads:
        # What follows from the batch lies where it is needed. A weight may have to be gathered.
        once = costs.seconds_to_read(x.value, gathered=x.value not in activations)
        seconds += _PASSES_OVER_A_READ * once * (1 if x.cut else count)
        added += costs.bytes_on_a_device(x.value) * is_floating(x.value.dtype)
    for step in steps:
        results = sum(map(costs.bytes_on_a_device, step.node.results))
        added += results * (count if step.partial else 1)
    for step in piece.steps:
        matmuls = sum(map(costs.seconds_to_multiply, plain_matmuls(step.node)))
        seconds += _RUNS_OF_A_MATMUL * matmuls * length / step.cut.size
    return Loop(steps, piece, count, whole, added, seconds + added / costs.MEMORY_BYTES_A_SECOND)


def _groups(nodes: Iterable[Node], outputs: Mapping[Node, Output]) -> list[list[Output]]:
    """Outputs share a loop if they have the same rows, and wait for equally many other loops."""
    waits: dict[Node | None, int] = collections.defaultdict(int)
    of_steps: dict[tuple[Options, SliceStep], int] = {}
    groups: dict[tuple[Options, int], list[list[Output]]] = collections.defaultdict(list)

    def longest(values: Iterable[Value]) -> int:
        return max((waits[x.node] for x in values), default=0)

    def wait_of(options: Options, last: SliceStep) -> int:
        def earlier(step: SliceStep) -> list[SliceStep]:
            return [x.step() for x in step.operands() or () if options.computes(x)]

        for step in in_order(
            [last], lambda x: [y for y in earlier(x) if (options, y) not in of_steps]
        ):
            read = longest(x.value for x in step.operands() or () if not options.computes(x))
            of_steps[options, step] = max([read, *(of_steps[options, x] for x in earlier(step))])
        return of_steps[options, last]

    for node in nodes:
        if node not in outputs:
            waits[node] = max(longest(node.operands), waits[node.after])
            continue
        options, rows, step = outputs[node]
        own = 1 + wait_of(options, step)
        waits[node] = max(own, longest(step.partial.needs(node) if step.partial else ()))
        alike = groups[options, own]
        group = next((x for x in alike if rows.agree_with(x[0].rows)), None)
        if group is None:
            alike.append(group := [])
        group.append(outputs[node])
    return [group for alike in groups.values() for group in alike]


def loops(
    nodes: Iterable[Node], outputs: Mapping[Node, Output], max_bytes: float, activations: set[Value]
) -> list[Loop]:
    return [_loop(group, max_bytes, activations) for group in _groups(nodes, outputs)]


def _along(options: Options, wanted: Sequence[Rows]) -> dict[Node, Output]:
    """Each output takes the first of `wanted` that it can, or else its longest rows."""
    outputs = {}
    for node, steps in options.of_outputs.items():
        agreeing = (rows for x in wanted for rows in steps if rows.agree_with(x))
        rows = next(agreeing, None) or max(steps, key=lambda x: x.length)
        outputs[node] = Output(options, rows, steps[rows])
    return outputs


def cheapest(
    options: Options, max_bytes: float, activations: set[Value]
) -> dict[Node, Output] | None:
    """Of the cuts whose blocks fit best, the fastest. None if it would save no memory."""
    all_rows = dict.fromkeys(rows for steps in options.of_outputs.values() for rows in steps)
    choices = [_along(options, [rows]) for rows in all_rows]
    grouped = [_groups(options.nodes, outputs) for outputs in choices]
    fewest = min(map(len, grouped))
    # Each loop makes the large values again, so a choice with many more can't win.
    judged = [
        (outputs, [_loop(group, max_bytes, activations) for group in groups])
        for outputs, groups in zip(choices, grouped)
        if len(groups) <= fewest + 2
    ]

    def block_bytes(loops: list[Loop]) -> float:
        return max(x.whole_bytes / x.count for x in loops)

    def cost(loops: list[Loop]) -> tuple[int, float]:
        return round(max(block_bytes(loops) / max_bytes, 1)), sum(x.seconds for x in loops)

    outputs, best = min(judged, key=lambda pair: cost(pair[1]))
    # A plain derivative holds each matmul's result, and at least one more such array.
    sizes = [costs.bytes_on_a_device(x.results[0]) for x in options.region.matmuls]
    saved = (sum(sizes) + max(sizes)) * (1 - block_bytes(best) / max(sizes))
    return outputs if saved > max(x.added_bytes for x in best) else None
