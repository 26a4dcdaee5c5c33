"""Finding the stretches of a program that lie between a large matmul and small results."""

import dataclasses

from optax_mp._core import jaxprs
from optax_mp._slicing.dag import Dag, Node, Var


def is_matmul(node: Node) -> bool:
    """One with a custom derivative counts too, as under `autocast`."""
    if node.name in jaxprs.CUSTOM_DERIVATIVES:
        return jaxprs.has_matmuls(jaxprs.inner_programs(node.equation)[0])
    return node.name == "dot_general"


def expands(matmul: Node) -> bool:
    """Whether its result is far wider than what it sums over, as logits and scores are."""
    if matmul.name != "dot_general":
        return False
    _, rows, terms, columns = jaxprs.sides(matmul.equation)
    return min(rows, columns) >= 2 * terms or columns >= 8 * terms


@dataclasses.dataclass
class Stretch:
    """Large matmuls, and the *wide* values that follow from them: at least half as large.

    Attributes:
        exits: The nodes that read a wide value, and give only small ones.
    """

    matmuls: list[Node]
    wide: set[Var]
    least: int  # the size from which a value is wide

    @property
    def exits(self) -> set[Node]:
        readers = {node for x in self.wide for node in x.readers}
        return {node for node in readers if self.wide.isdisjoint(node.results)}


def _from(matmul: Node) -> Stretch | None:
    """None if it goes through another matmul and is still wide, as a layer's activations do."""
    least = matmul.results[0].size // 2 + 1
    wide, waiting = set(matmul.results), list(matmul.results)
    while waiting:
        for node in waiting.pop().readers:
            new = [x for x in node.results if x.size >= least and x not in wide]
            if new and is_matmul(node):
                return None
            wide.update(new)
            waiting += new
    return Stretch([matmul], wide, least)


def find(dag: Dag, max_bytes: float) -> list[Stretch]:
    """Two matmuls whose results meet, as a student's and a teacher's logits do, share a stretch."""
    found: list[Stretch] = []
    for node in dag.nodes:
        is_large = (
            node.results
            and isinstance(node.results[0].size, int)
            and node.results[0].bytes > max_bytes
        )
        ends_one = any(not x.wide.isdisjoint(node.operands) for x in found if is_large)
        if is_large and is_matmul(node) and not ends_one and (new := _from(node)):
            exits = new.exits
            met = [
                x for x in found if not (x.wide.isdisjoint(new.wide) and x.exits.isdisjoint(exits))
            ]
            for old in met:
                found.remove(old)
                new = Stretch(
                    old.matmuls + new.matmuls, old.wide | new.wide, min(old.least, new.least)
                )
            found.append(new)
    return found
