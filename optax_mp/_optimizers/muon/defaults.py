"""The default rules: what a leaf is, going by its name, its shape and its neighbours."""

import collections
import functools
import re

from optax_mp._numerics.matrix_axes import MatrixAxes
from optax_mp._optimizers.muon.orientation import last_two


class Shapes(dict[str, tuple[int, ...]]):
    """The leaves' shapes by path, without the axes that `stacked=` has declared."""

    @functools.cached_property
    def kernels(self) -> dict[str, dict[str, tuple[int, ...]]]:
        """For each module, the kernels of its children by their names."""
        found: dict[str, dict] = collections.defaultdict(dict)
        for path, shape in self.items():
            if match := re.fullmatch(r"(.*/|)([^/]+)/kernel", path):
                found[match[1]][match[2]] = shape
        return found


_NOT_HIDDEN = re.compile(r".*embed.*|(.*_)?emb|wte|wpe|lm_head|head|classifier|logits(_dense)?")
_PROJECTIONS = ("query", "key", "value")


def why_adamw(path: str, shape: tuple[int, ...]) -> str | None:
    names = path.lower().split("/")
    if len(shape) < 2:
        return "vector or scalar"
    if names[-1] in ("bias", "scale"):
        return names[-1]
    return "embedding or head" if any(map(_NOT_HIDDEN.fullmatch, names)) else None


def _attention(path: str, shapes: Shapes) -> tuple[MatrixAxes | None, str]:
    """Flax's attention kernels: `(in, heads, size)`, and `(heads, size, out)` for `out`."""
    match = re.fullmatch(r"(.*/|)(query|key|value|out)/kernel", path)
    if match is None or len(shapes[path]) != 3:
        return None, ""
    parent, module = match.groups()
    query, out = shapes.get(f"{parent}query/kernel"), shapes.get(f"{parent}out/kernel")
    if query and out and (len(out) != 3 or query[1] != out[0]):
        return None, ""  # the heads differ: these are scanned dense layers
    if not (module in _PROJECTIONS or query or re.search("att|mha", parent.lower())):
        return None, ""
    # The projections in start with the width, and the one out with the heads. If all start
    # alike, that axis counts layers.
    kernels = shapes.kernels[parent]
    goes_out = {bool(re.fullmatch(r"w?o|o_.*|out.*|(c_)?proj.*|dense", name)) for name in kernels}
    starts = {(len(shape), shape[0]) for shape in kernels.values() if shape}
    if len(goes_out) == 2 and len(starts) == 1 and not (query and out):
        return MatrixAxes.last_two(3), "scanned matrix"
    return MatrixAxes((0,), (1, 2)) if module in _PROJECTIONS else MatrixAxes(
        (0, 1), (2,)
    ), "attention"


def known_axes(path: str, shapes: Shapes, out_first: bool) -> tuple[MatrixAxes | None, str]:
    """The leaf as a matrix, and what it is taken for. None if its axes can't be told apart."""
    *modules, leaf = [name for name in path.lower().split("/") if not name.isdigit()] or [""]
    module, shape = (modules or [""])[-1], shapes[path]
    axes = tuple(range(len(shape)))
    if len(shape) == 2:
        return last_two(2, out_first), "matrix"
    if out_first and leaf in ("weight", "kernel") and "conv" in module:
        matrix_axes, channels = MatrixAxes(axes[1:], axes[:1]), shape[1]
    elif not out_first and leaf == "kernel" and module.startswith("conv"):
        matrix_axes, channels = MatrixAxes(axes[:-1], axes[-1:]), shape[-2]
    else:
        return (None, "") if out_first else _attention(path, shapes)
    return matrix_axes, "depthwise convolution" if channels == 1 else "convolution"
