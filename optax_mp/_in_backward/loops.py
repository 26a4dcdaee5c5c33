"""A backward `scan` again, with the work on its gradients inside: the plan of each pass."""

import collections
from typing import NamedTuple

from optax_mp._in_backward.layers import LEAST_SIZE, Analysis
from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Node, Value
from optax_mp._slicing.cuts import Cut
from optax_mp._slicing.piece import Piece, Slice, SliceStep

_COSTLY = {"dot_general", "scan", "gather", "sort", "reduce", "reduce_sum", "reduce_max"}
_MOVES = "transpose", "convert_element_type"


class Pass(NamedTuple):
    """One run of a scan.

    Attributes:
        layers: Takes one layer of each of its stacked operands.
        work: What it does with that layer's gradients.
        reads: All that the two read, but for those gradients.
        own: The results of the scan itself that it gives.
        stacks: The layered values that it writes out whole.
        overwritten: For a new weight or moment among those, the old one, whose buffer it takes.
        reductions: The reductions over the layers that it takes.
    """

    scan: Node
    layers: Piece
    work: Piece
    reads: list[Slice]
    own: list[Value]
    stacks: list[Slice]
    overwritten: dict[Slice, Slice]
    reductions: list[SliceStep]


def by_layer(stack: Value) -> Slice:
    return Slice(stack, Cut.along(0, stack.shape))


def stacked_operands(scan: Node) -> list[Slice]:
    return list(map(by_layer, scan.operands[sum(jaxprs.scan_parts(scan.equation)) :]))


def _is_moved(piece: Slice) -> bool:
    """Whether it is a stack along another axis, which was only transposed for the scan."""
    value = piece.value
    while value.name == "convert_element_type":
        value = value.sources[0]
    return value.name == "transpose" and value.size >= LEAST_SIZE


def _layers(scan: Node) -> tuple[Piece, list[Slice]]:
    """Where a stack's layers are read from.

    One along another axis is read where it lies, as its transposed copy would be as large as a
    gradient.
    """
    stacks = stacked_operands(scan)
    moved = [x.step() for x in stacks if _is_moved(x)]
    piece = Piece(moved, lambda x: x.value.name in _MOVES and x.step().operands() is not None)
    return piece, [*piece.reads, *(x for x in stacks if not _is_moved(x))]


def _overwritten(analysis: Analysis, stacks: list[Slice], reads: list[Slice]) -> dict[Slice, Slice]:
    """Which input each result takes the place of.

    Like JAX when it donates, it pairs the arrays of one shape and dtype in their order.

    An array that is also read in another way must keep its old value, and is left out.
    """
    cuts = collections.defaultdict(set)
    for x in reads:
        cuts[x.value].add(x.cut)
    free: dict[tuple, list[Slice]] = collections.defaultdict(list)
    for old in analysis.call.inputs:
        if len(cuts[old]) == 1 and (cut := next(iter(cuts[old]))) and cut.is_whole(old.shape):
            free[old.shape, old.dtype, cut].append(Slice(old, cut))
    written, pairs = {x.value: x for x in stacks}, {}
    for new in (written[x] for x in dict.fromkeys(analysis.call.outputs) if x in written):
        if alike := free[new.value.shape, new.value.dtype, new.cut]:
            pairs[new] = alike.pop(0)
    return pairs


def _pass(
    analysis: Analysis,
    scan: Node,
    own: list[Value],
    written: list[Value],
    reductions: list[SliceStep],
) -> Pass:
    outputs = set(analysis.call.outputs)

    def computes(piece: Slice) -> bool:
        """Whether the loop computes a slice itself: the gradients' own, and cheap work on whole
        arrays, such as upcasting a weight.
        """
        value, step = piece.value, piece.step()
        if value in analysis.layered:
            return value.node is not scan and analysis.is_layered(piece, scan)
        if value.size < LEAST_SIZE or value in outputs or step.node.name in _COSTLY:
            return False
        operands = step.operands()
        return operands is not None and not any(x.value in analysis.layered for x in operands)

    stacks = [Slice(x, analysis.layered[x].cut) for x in written]
    work = Piece([*(x.step() for x in stacks if x.value.node is not scan), *reductions], computes)
    layers, reads = _layers(scan)
    reads += (x for x in work.reads if not analysis.is_layered(x, scan))
    reads += (Slice(x, None) for x in scan.operands[: sum(jaxprs.scan_parts(scan.equation))])
    reads = list(dict.fromkeys(reads))
    return Pass(
        scan, layers, work, reads, own, stacks, _overwritten(analysis, stacks, reads), reductions
    )


def _passes_of(analysis: Analysis, scan: Node) -> list[Pass]:
    """One pass of a scan for each level that has work. The step's own results wait for the last."""
    outputs = set(analysis.call.outputs)
    needed = {
        x: layered.level
        for x, layered in analysis.layered.items()
        if layered.scan is scan and (x in analysis.read_whole or x in outputs)
    }
    reductions = {step: x.level for step, x in analysis.reductions.items() if x.scan is scan}
    first = max(analysis.stages[scan], 1)
    last = max([first, *reductions.values(), *needed.values()])
    levels = {x: level if x in analysis.read_whole else last for x, level in needed.items()}
    own = [x for x in scan.results if x not in analysis.layered]
    return [
        _pass(
            analysis,
            scan,
            own if level == first else [],
            [x for x in levels if levels[x] == level],
            [step for step in reductions if reductions[step] == level],
        )
        for level in sorted({first, *levels.values(), *reductions.values()})
    ]


def passes(analysis: Analysis) -> list[Pass]:
    """The passes of the backward scans, and one for each forward scan that reads a transposed
    stack.
    """
    scans = dict.fromkeys(x.scan for x in analysis.layered.values())
    found = [each for scan in scans for each in _passes_of(analysis, scan)]
    for node in analysis.call.nodes if scans else ():
        is_forward = node.name == "scan" and not (node.is_backward or node.has_effects)
        reads_gradients = not analysis.layered.keys().isdisjoint(node.operands)
        if is_forward and not reads_gradients and any(map(_is_moved, stacked_operands(node))):
            found.append(_pass(analysis, node, node.results, [], []))
    return found
