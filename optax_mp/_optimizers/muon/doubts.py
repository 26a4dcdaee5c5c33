"""Signs that a leaf which the default rules send to Muon is no hidden matrix."""

import collections
import itertools
import re
from collections.abc import Mapping
from typing import NamedTuple

from optax_mp._numerics.matrix_axes import MatrixAxes

_TABLE = re.compile(
    r"(.*_)?(table|lookup|codebook|pos|positions?|posemb|tokens?|cls|registers?|vocab)(_.*)?"
    r"|(rel_?pos|positional).*|shared|a_log"
)


class Leaf(NamedTuple):
    shape: tuple[int, ...]
    stacked: tuple[int, ...]  # the axes that `stacked=` has declared
    matrix_axes: MatrixAxes | None  # None for AdamW
    kind: str  # what the rules took it for


class Doubt(NamedTuple):
    sign: str
    argument: str  # the one that settles it


class Neighbours:
    """What the other leaves tell of one leaf, gathered in one pass over all of them."""

    def __init__(self, leaves: Mapping[str, Leaf]) -> None:
        self._biases = collections.defaultdict(set)  # by module and shape
        self._stacks = collections.defaultdict(set)  # by top module, or None, and leading axes
        self._sides: collections.Counter[int] = collections.Counter()
        self._table_lengths = set()
        for path, leaf in leaves.items():
            shape = leaf.shape
            if leaf.kind == "bias":
                self._biases[path.rpartition("/")[0], shape].add(path)
            if leaf.kind == "embedding or head" and len(shape) == 2 and shape[0] != shape[1]:
                self._table_lengths.add(max(shape))
            stacked_axes = {*leaf.stacked}
            if leaf.matrix_axes is not None:
                self._sides.update(set(leaf.matrix_axes.sizes(shape)[1:]))
                stacked_axes.update(leaf.matrix_axes.batch(len(shape)))
            for axis, top in itertools.product(stacked_axes, (path.partition("/")[0], None)):
                self._stacks[top, shape[: axis + 1]].add(path)

    def has_stacked_siblings(self, path: str, leaf: Leaf) -> bool:
        top = path.partition("/")[0] if path.count("/") > 1 else None
        next_axis = min(set(range(len(leaf.shape))) - set(leaf.stacked))
        biases = self._biases[path.rpartition("/")[0], leaf.shape]
        stacks = self._stacks[top, leaf.shape[: next_axis + 1]]
        return any(other != path for other in itertools.chain(biases, stacks))

    def is_vocabulary(self, length: int) -> bool:
        """Whether a size is a vocabulary's: a table has it, and only one matrix, where a hidden
        size is in two.
        """
        return length in self._table_lengths and self._sides[length] == 1


def doubt(path: str, leaf: Leaf, neighbours: Neighbours) -> Doubt | None:
    assert leaf.matrix_axes is not None
    names = [name for name in path.lower().split("/") if not name.isdigit()] or [""]
    own_name = names[-2] if names[1:] and names[-1] in ("weight", "kernel") else names[-1]
    sides = leaf.matrix_axes.sizes(leaf.shape)[1:]
    # A router has a row for each of the experts beside it.
    if (
        leaf.kind == "matrix"
        and own_name not in ("router", "gate")
        and neighbours.has_stacked_siblings(path, leaf)
    ):
        return Doubt("a vector for each layer or expert", "stacked")
    signs = {
        "a bias": "bias" in own_name,
        "a single row or column": 1 in sides,
        "a depthwise kernel": leaf.kind == "depthwise convolution",
        "a lookup table": leaf.kind == "matrix" and _TABLE.fullmatch(own_name),
        "a matrix as long as the vocabulary": neighbours.is_vocabulary(max(sides)),
    }
    return next((Doubt(sign, "route") for sign, seen in signs.items() if seen), None)
