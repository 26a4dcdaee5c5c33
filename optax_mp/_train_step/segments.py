"""Where to cut unrolled layers into checkpoints: wherever little is alive.

The backward pass then holds the activations at all cuts, and those inside one segment. This is the
greedy search of Chen et al., Training Deep Nets with Sublinear Memory Cost, 2016.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from optax_mp._programs import costs, jaxprs
from optax_mp._programs.graph import Call, Node, Value

# A cut must be the narrowest within this many matmuls on each side. That keeps an attention, and
# the hidden layer of a block, in one piece, where the other rewrites can recognize them.
_NEIGHBOURS = 2
_SLACK = 1.25  # small results, such as batch statistics, add up from one cut to the next


class Segment(NamedTuple):
    nodes: Sequence[Node]
    results: list[Value]  # the activations that are read after it


class _Cut(NamedTuple):
    place: int  # of the node that follows it
    alive: float  # the bytes of activations that cross it
    made: float  # the bytes that the backward pass needs of all the layers before it


def _has_matmuls(node: Node) -> bool:
    return node.name in jaxprs.MATMULS or any(jaxprs.has_matmuls(x.program) for x in node.calls)


def _stays_outside(node: Node) -> bool:
    """Whether no segment may hold the node.

    A loop of layers gets its own checkpoint, and inside another it would run a third time.
    """
    inner = [node, *(x for call in node.calls for x in call.walk())]
    return node.has_effects or any(
        x.kind in ("checkpoint", "scan", "while") and _has_matmuls(x) for x in inner
    )


def _activations(call: Call) -> set[Value]:
    """What follows from a matmul. The rest, such as a mask, is made again wherever it is read."""
    found: set[Value] = set()
    for node in call.nodes:
        if _has_matmuls(node) or not found.isdisjoint(node.operands):
            found.update(node.results)
    return found


def _boundaries(call: Call, activations: set[Value], last_read: dict[Value, int]) -> list[_Cut]:
    """A cut before each node, and one after the last."""
    changes, made = [0.0] * (len(call.nodes) + 2), [0.0]
    for place, node in enumerate(call.nodes):
        own = [x for x in node.results if x in activations and x in last_read]
        for x in own:
            changes[place + 1] += costs.bytes_on_a_device(x)
            changes[last_read[x] + 1] -= costs.bytes_on_a_device(x)
        # A matmul's result stands for all that is saved up to the next one. In float32, it has the
        # size of itself and of that one's input in 16 bits.
        made.append(made[-1] + (costs.resident(own) if _has_matmuls(node) else 0))
    return list(map(_Cut, itertools.count(), itertools.accumulate(changes), made))


def _candidates(boundaries: Sequence[_Cut], matmuls: Sequence[int]) -> list[_Cut]:
    """The places that are narrow enough to cut.

    Of equal ones between two matmuls it takes the first, where `autocast` stores 16 bits.
    """
    gaps = (boundaries[a + 1 : b + 1] for a, b in itertools.pairwise(matmuls))
    cuts = [min(gap, key=lambda x: x.alive) for gap in gaps]

    def is_narrowest(index: int) -> bool:
        near = cuts[max(index - _NEIGHBOURS, 0) : index + _NEIGHBOURS + 1]
        return cuts[index].alive <= _SLACK * min(x.alive for x in near)

    return [cut for index, cut in enumerate(cuts) if is_narrowest(index)]


def _chosen(start: _Cut, candidates: Sequence[_Cut], end: _Cut) -> list[_Cut]:
    """The cuts with the least peak. Later segments are shorter, as more cuts are held by then."""

    def greedy(limit: float) -> list[_Cut]:
        cuts, held = [start], start.alive
        for cut, following in itertools.pairwise([*candidates, end]):
            if held + following.made - cuts[-1].made > limit:
                cuts.append(cut)
                held += cut.alive
        return [*cuts, end]

    def peak(cuts: list[_Cut]) -> float:
        held = itertools.accumulate(x.alive for x in cuts)
        return max(x + b.made - a.made for x, (a, b) in zip(held, itertools.pairwise(cuts)))

    uncut = peak([start, end])
    return min((greedy(uncut * 0.9**power) for power in range(48)), key=peak)


def of_unrolled_layers(call: Call) -> list[Segment]:
    """The segments to checkpoint.

    The last layers are in none, as their backward pass follows at once.
    """
    activations, count = _activations(call), len(call.nodes)
    last_read = {x: place for place, node in enumerate(call.nodes) for x in node.operands}
    last_read |= dict.fromkeys(call.outputs, count)
    boundaries, segments = _boundaries(call, activations, last_read), []
    outside = [place for place, node in enumerate(call.nodes) if _stays_outside(node)]
    for before, end in itertools.pairwise([-1, *outside, count]):
        matmuls = [x for x in range(before + 1, end) if _has_matmuls(call.nodes[x])]
        cuts = _chosen(boundaries[before + 1], _candidates(boundaries, matmuls), boundaries[end])
        for first, last in itertools.pairwise(x.place for x in cuts[:-1]):
            nodes = call.nodes[first:last]
            made = (x for node in nodes for x in node.results if x in activations)
            segments.append(Segment(nodes, [x for x in made if last_read.get(x, 0) >= last]))
    return [x for x in segments if x.results]
