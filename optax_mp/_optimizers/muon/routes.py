"""Which leaves go to Muon, and as what matrix."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from optax.contrib import MuonDimensionNumbers

from optax_mp._core import checks
from optax_mp._core.tables import PathReport, Table, shape_text
from optax_mp._core.trees import PyTree, trainable
from optax_mp._numerics.newton_schulz import Fold

RouteSpec = Mapping[str, str | MuonDimensionNumbers] | None

_NOT_HIDDEN = re.compile(r".*embed.*|(.*_)?emb|wte|wpe|lm_head|head|classifier|logits(_dense)?")
_PROJECTIONS = ("query", "key", "value")


class Route(NamedTuple):
    """Where a leaf goes, and why. `fold` is None for AdamW."""

    shape: tuple[int, ...]
    fold: Fold | None
    reason: str

    def __str__(self) -> str:
        if self.fold is None:
            return "adamw"
        count, *matrix = self.fold.sizes(self.shape)
        return f"muon {shape_text(matrix)}" + (f", {count} of them" if count > 1 else "")


class Routes(PathReport[Route]):
    """A mapping from each leaf's path to its route. `muon_routes` makes one."""

    @property
    def folds(self) -> dict[str, Fold]:
        return {path: route.fold for path, route in self.items() if route.fold is not None}

    def _table(self) -> Table:
        rows = [(path, shape_text(r.shape), str(r), r.reason) for path, r in self.items()]
        summary = f"{len(self.folds):,} leaves to Muon, {len(self) - len(self.folds):,} to AdamW"
        return Table("Routes", ("leaf", "shape", "route (in×out)", "because"), rows, summary)


def _attention_fold(path: str, shapes: Mapping[str, tuple[int, ...]]) -> Fold | None:
    """Flax's attention kernels: `(in, heads, size)`, and `(heads, size, out)` for `out`."""
    match = re.fullmatch(r"(.*/|)(query|key|value|out)/kernel", path)
    if match is None or len(shapes[path]) != 3:
        return None
    parent, module = match.groups()
    query, out = shapes.get(f"{parent}query/kernel"), shapes.get(f"{parent}out/kernel")
    if query and out and (len(out) != 3 or query[1] != out[0]):
        return None  # the heads differ: these are scanned dense layers
    if module in _PROJECTIONS:
        return Fold((0,), (1, 2))
    return Fold((0, 1), (2,)) if query or re.search("att|mha", parent.lower()) else None


def _known_fold(path: str, shapes: Mapping[str, tuple[int, ...]]) -> tuple[Fold | None, str]:
    *modules, leaf = [name for name in path.lower().split("/") if not name.isdigit()] or [""]
    rank = len(shapes[path])
    if rank == 2:
        return Fold.last_two(2), "matrix"
    if leaf == "kernel" and modules and modules[-1].startswith("conv"):
        return Fold(tuple(range(rank - 1)), (rank - 1,)), "convolution"
    return _attention_fold(path, shapes), "attention"


def _default(path: str, shapes: Mapping[str, tuple[int, ...]]) -> Route:
    shape, names = shapes[path], path.lower().split("/")
    if len(shape) < 2:
        return Route(shape, None, "vector or scalar")
    if names[-1] in ("bias", "scale"):
        return Route(shape, None, names[-1])
    if any(map(_NOT_HIDDEN.fullmatch, names)):
        return Route(shape, None, "embedding or head")
    fold, reason = _known_fold(path, shapes)
    if fold is None:
        pattern = f"^{re.escape(path)}$"
        raise ValueError(
            f"The leaf {path!r} has shape {shape}, which can be read as a matrix in several ways. "
            f"If its leading axes are layers or experts, add route={{{pattern!r}: 'muon'}}. "
            "Otherwise give it optax.contrib.MuonDimensionNumbers(input_axes, output_axes), or "
            "'adamw'."
        )
    return Route(shape, fold, reason)


def _chosen(path: str, shapes: Mapping[str, tuple[int, ...]], pattern: str, choice: Any) -> Route:
    shape, reason = shapes[path], f"route {pattern!r}"
    if choice == "adamw":
        return Route(shape, None, reason)
    rank = len(shape)
    if rank >= 2 and choice == "muon":
        return Route(shape, _known_fold(path, shapes)[0] or Fold.last_two(rank), reason)
    if rank >= 2:
        groups = [np.ravel(axes).tolist() for axes in choice]
        axes = [axis % rank for group in groups for axis in group if -rank <= axis < rank]
        if all(groups) and len(set(axes)) == sum(map(len, groups)):
            return Route(shape, Fold(*(tuple(a % rank for a in group) for group in groups)), reason)
    raise ValueError(
        f"route sends {path!r} to {choice!r}, which does not make a matrix of its shape {shape}. "
        f"Narrow the pattern {pattern!r}, or name distinct input and output axes that it has."
    )


def checked_spec(route: RouteSpec) -> dict[str, Any]:
    if route is not None and not isinstance(route, Mapping):
        raise TypeError(f"route must be a mapping, such as {{'head': 'adamw'}}, but got {route!r}.")
    for pattern, choice in (route or {}).items():
        checks.matches("route", pattern, ())
        if not isinstance(choice, MuonDimensionNumbers) and choice not in ("muon", "adamw"):
            raise ValueError(
                f"route[{pattern!r}] must be 'muon', 'adamw' or an "
                f"optax.contrib.MuonDimensionNumbers, but got {choice!r}."
            )
    return dict(route or {})


def muon_routes(params: PyTree, route: RouteSpec = None) -> Routes:
    """Tells where `muon` sends each leaf, and as what matrix it reads it.

    AdamW gets vectors and scalars, leaves named `bias` or `scale`, and embeddings and heads under
    their usual names. Muon gets every other matrix, Flax's attention kernels, and the kernels of
    modules named `conv...`. Any other leaf of rank 3 or more is refused.

    Args:
        params: Arrays, or the result of `jax.eval_shape`.
        route: Maps regular expressions, searched in the path, to "muon", "adamw" or an
            `optax.contrib.MuonDimensionNumbers`. The first match wins. "muon" takes the leading
            axes of a leaf that the defaults don't know for a batch.

    Example:
        >>> params = {"embed": jnp.ones((9, 4)), "experts": jnp.ones((2, 4, 8))}
        >>> [str(r) for r in omp.muon_routes(params, {"experts": "muon"}).values()]
        ['adamw', 'muon 4×8, 2 of them']
    """
    shapes, chosen = {path: x.shape for path, x in trainable(params).items()}, {}
    for pattern, choice in checked_spec(route).items():
        for path in checks.matches("route", pattern, shapes):
            if path not in chosen:
                chosen[path] = _chosen(path, shapes, pattern, choice)
    return Routes({path: chosen.get(path) or _default(path, shapes) for path in shapes})
