"""Which results of checkpointed layers to save, for a number of bytes."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from optax_mp._programs import costs, jaxprs
from optax_mp._programs.graph import Call, Node, Value, upstream
from optax_mp._programs.precision import FLOAT8_RESULT
from optax_mp._slicing.blocks import saves_nothing

# The derivative of these needs none of their operands.
_LINEAR = jaxprs.VIEWS | {"add", "add_any", "sub", "neg"}


@dataclasses.dataclass(eq=False)
class Candidate:
    """Results that are saved together. The figures are for one device, and all trips of its loops.

    Attributes:
        nodes: Matmuls, or the calls of kernels.
        name: For float8, the name that the results have already.
        is_saved: Whether the checkpoint's own policy saves it.
    """

    checkpoint: Node
    nodes: list[Node]
    bytes: float
    seconds: float
    name: str | None = None
    is_kernel: bool = False
    is_saved: bool = False


class Choice(NamedTuple):
    saved: list[Candidate]
    recomputed: list[Candidate]

    @property
    def added_bytes(self) -> float:
        return sum(x.bytes for x in self.saved if not x.is_saved)


def checkpoints(call: Call) -> Iterator[Node]:
    """The outermost checkpoints, as JAX lets no policy reach into another.

    Those of `blockwise` are left alone.
    """
    for node in call.nodes:
        if node.kind == "checkpoint":
            if jaxprs.checkpoint_options(node.equation)["policy"] is not saves_nothing:
                yield node
        elif node.kind in ("call", "scan", "cond", "shard_map"):
            yield from (x for inner in node.calls for x in checkpoints(inner))


def _reached(call: Call) -> Iterator[Node]:
    """The nodes that a checkpoint's policy is asked about, with each custom derivative as one."""
    for node in call.nodes:
        if node.kind in ("call", "scan", "cond", "shard_map"):
            yield from (x for inner in node.calls for x in _reached(inner))
        elif node.kind not in ("checkpoint", "while"):
            yield node


def _is_read_backwards(result: Value, call: Call, layer: Call) -> bool:
    """Whether the backward pass reads a matmul's result.

    It doesn't read one that is only added to the residual stream.
    """

    def later(x: Value) -> list[Value]:
        return [y for node in call.readers[x] if node.name in _LINEAR for y in node.results]

    ends = upstream([result], later)
    leaves_the_call = call is not layer and not ends.isdisjoint(call.outputs)
    return leaves_the_call or any(x.name not in _LINEAR for end in ends for x in call.readers[end])


def _makes_scores(matmul: Node) -> bool:
    """Whether a matmul makes an attention's scores, which take longer to store and to read than to
    compute again.
    """
    batch, rows, terms, columns = jaxprs.dimensions(matmul.equation)
    return batch > 1 and min(rows, columns) > terms


def _candidate(node: Node, checkpoint: Node, call: Call) -> Candidate | None:
    inside = [node, *(x for inner in node.calls for x in inner.walk())]
    trips = node.site.trips
    if kernels := [x for x in inside if jaxprs.is_kernel(x.name)]:
        stored = trips * costs.resident(kernels[0].results)
        return Candidate(checkpoint, [node], stored, float("inf"), is_kernel=True)
    matmuls = [x for x in inside if x.name in jaxprs.MATMULS]
    if not matmuls or _makes_scores(matmuls[0]) or not isinstance(node.results[0].size, int):
        return None
    if not _is_read_backwards(node.results[0], call, checkpoint.calls[0]):
        return None
    names = (x.params["name"] for x in inside if x.name == "name")
    policy, first = jaxprs.checkpoint_options(checkpoint.equation)["policy"], matmuls[0]
    types = (x.aval for x in first.operands)
    return Candidate(
        checkpoint,
        [node],
        trips * costs.resident(node.results),
        trips * costs.seconds_to_multiply(first),
        next((x for x in names if x.startswith(FLOAT8_RESULT)), None),
        is_saved=bool(policy) and policy(first.equation.primitive, *types, **first.params) is True,
    )


def _candidates(checkpoint: Node) -> list[Candidate]:
    layer = checkpoint.calls[0]
    # An inlined `jit` has no call of its own here, so a node's `caller` won't do.
    calls = [layer, *(x for node in layer.walk() for x in node.calls)]
    call_of = {node: call for call in calls for node in call.nodes}
    found: dict[object, Candidate] = {}
    for each in filter(None, (_candidate(x, checkpoint, call_of[x]) for x in _reached(layer))):
        # A policy can't tell two kernels apart, nor two float8 results of one name.
        alike = found.setdefault(each.name or each.is_kernel or each, each)
        if alike is not each:
            alike.nodes += each.nodes
            alike.bytes += each.bytes
            alike.seconds += each.seconds
    return list(found.values())


def choose(call: Call, max_bytes: float) -> Choice:
    """Chooses what to save: the dearest for their bytes first, and of equals the largest, which
    fills the room best.
    """

    def worth(x: Candidate) -> tuple[float, float]:
        return float(f"{x.seconds / max(x.bytes, 1):.3g}"), x.bytes

    choice, room = Choice([], []), max_bytes
    every = (x for checkpoint in checkpoints(call) for x in _candidates(checkpoint))
    for each in sorted(every, key=worth, reverse=True):
        cost = 0 if each.is_saved else each.bytes
        (choice.saved if cost <= room else choice.recomputed).append(each)
        room -= cost if cost <= room else 0
    return choice
