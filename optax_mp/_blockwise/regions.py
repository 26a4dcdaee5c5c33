"""Finding the regions of a program that lie between a large matmul and small results."""

import dataclasses
from collections.abc import Collection

from optax_mp._programs import costs, jaxprs
from optax_mp._programs.graph import Call, Node, Value

_PARTS = {"slice", "split", "dynamic_slice", "unstack"}


def is_matmul(node: Node) -> bool:
    """Whether the node is a matmul. One in a custom derivative counts, as under `autocast`."""
    if node.name in jaxprs.CUSTOM_DERIVATIVES:
        return jaxprs.has_matmuls(jaxprs.inner_programs(node.equation)[0])
    return node.name == "dot_general"


def plain_matmuls(node: Node) -> list[Node]:
    """The node itself if it is a matmul, or else those inside its custom derivative."""
    inner = (x for call in node.calls for x in call.walk())
    return [x for x in (node, *inner) if x.name == "dot_general"]


def expands(matmul: Node) -> bool:
    """Whether its result is far wider than what it sums over, as logits and scores are."""
    if not (inside := plain_matmuls(matmul)):
        return False
    first = inside[0]
    _, rows, terms, columns = jaxprs.dimensions(first.equation)
    # Equinox multiplies from the left, so there the columns are tokens.
    is_a_head = columns >= 8 * terms and len(first.operands[1].shape) == 2 and rows != terms
    return is_a_head or min(rows, columns) >= 2 * terms


@dataclasses.dataclass
class Region:
    """Large matmuls, and the *large* values that follow from them.

    A value is large if it is over half as large as the one that it is made from, or if it is a
    large part of one.

    Attributes:
        outputs: The nodes that read a large value, and give only small ones.
        goes_on: A matmul after which it is still large, as a layer's activations are.
    """

    matmuls: list[Node]
    large: set[Value]
    outputs: set[Node]
    goes_on: Node | None = None

    def joined(self, later: "Region") -> "Region":
        large = self.large | later.large
        outputs = {x for x in self.outputs | later.outputs if large.isdisjoint(x.results)}
        return Region(self.matmuls + later.matmuls, large, outputs)


def _from(matmul: Node, call: Call, max_bytes: float) -> Region:
    large, waiting, readers = set(matmul.results), list(matmul.results), set()
    while waiting:
        for node in call.readers[value := waiting.pop()]:
            readers.add(node)
            if is_matmul(node) and any(2 * x.size > matmul.results[0].size for x in node.results):
                return Region([matmul], large, set(), node)
            new = [x for x in node.results if 2 * x.size > value.size and not is_matmul(node)]
            if node.name in _PARTS and sum(map(costs.bytes_on_a_device, node.results)) > max_bytes:
                new = [x for x in node.results if x.size]
            waiting += [x for x in new if x not in large]
            large.update(new)
    outputs = {x for x in readers if large.isdisjoint(x.results) and not _is_empty(x)}
    return Region([matmul], large, outputs)


def _is_empty(node: Node) -> bool:
    return not node.has_effects and not any(x.size for x in node.results)


def find(call: Call, max_bytes: float, taken: Collection[Node]) -> list[Region]:
    """The regions of a call.

    Two matmuls whose results meet, as a student's and a teacher's logits do, share one.
    """
    found: list[Region] = []
    for node in call.nodes:
        is_large = node.results and costs.bytes_on_a_device(node.results[0]) > max_bytes
        if not is_large or node in taken or not is_matmul(node):
            continue
        if any(node in x.outputs for x in found):
            continue
        new = _from(node, call, max_bytes)
        for old in [x for x in found if not (x.goes_on or new.goes_on)]:
            if not (old.large.isdisjoint(new.large) and old.outputs.isdisjoint(new.outputs)):
                found.remove(old)
                new = old.joined(new)
        found.append(new)
    return found
