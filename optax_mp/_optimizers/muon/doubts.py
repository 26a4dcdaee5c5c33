"""Signs that a leaf which the default rules send to Muon is no hidden matrix."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from optax_mp._numerics.folds import Fold

_TABLE = re.compile(
    r"(.*_)?(table|lookup|codebook|pos|positions?|posemb|tokens?|cls|registers?|vocab)(_.*)?"
    r"|(rel_?pos|positional).*|shared|a_log"
)


class Leaf(NamedTuple):
    shape: tuple[int, ...]
    stacked: int  # the leading axes that `stacked=` has declared
    fold: Fold | None  # None for AdamW
    kind: str  # what the rules took it for


class Doubt(NamedTuple):
    sign: str
    argument: str  # the one that settles it


def _has_stacked_siblings(path: str, leaves: Mapping[str, Leaf]) -> bool:
    leaf = leaves[path]
    axis = leaf.stacked
    module, top = path.rpartition("/")[0], path.partition("/")[0]
    for other_path, other in leaves.items():
        if other_path == path or other.shape[: axis + 1] != leaf.shape[: axis + 1]:
            continue
        if (
            other.kind == "bias"
            and other.shape == leaf.shape
            and other_path.rpartition("/")[0] == module
        ):
            return True
        batch = () if other.fold is None else other.fold.batch(len(other.shape))
        is_near = other_path.startswith(f"{top}/") or path.count("/") <= 1
        if is_near and (axis in batch or axis < other.stacked):
            return True
    return False


def _is_vocabulary(length: int, leaves: Mapping[str, Leaf]) -> bool:
    """Whether a table is this long and one matrix alone, where a hidden size would be in two."""
    tables = [x.shape for x in leaves.values() if x.kind == "embedding or head"]
    if not any(len(shape) == 2 and length == max(shape) > min(shape) for shape in tables):
        return False
    matrices = (x.fold.sizes(x.shape)[1:] for x in leaves.values() if x.fold is not None)
    return sum(length in sides for sides in matrices) == 1


def doubt(path: str, leaves: Mapping[str, Leaf]) -> Doubt | None:
    leaf = leaves[path]
    assert leaf.fold is not None
    names = [name for name in path.lower().split("/") if not name.isdigit()] or [""]
    own_name = names[-2] if names[1:] and names[-1] in ("weight", "kernel") else names[-1]
    sides = leaf.fold.sizes(leaf.shape)[1:]
    # A router has a row for each of the experts beside it.
    if (
        leaf.kind == "matrix"
        and own_name not in ("router", "gate")
        and _has_stacked_siblings(path, leaves)
    ):
        return Doubt("a vector for each layer or expert", "stacked")
    signs = {
        "a bias": "bias" in own_name,
        "a single row or column": 1 in sides,
        "a depthwise kernel": leaf.kind == "depthwise convolution",
        "a lookup table": leaf.kind == "matrix" and _TABLE.fullmatch(own_name),
        "a matrix as long as the vocabulary": _is_vocabulary(max(sides), leaves),
    }
    return next((Doubt(sign, "route") for sign, seen in signs.items() if seen), None)
