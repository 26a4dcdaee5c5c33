"""Which leaves go to Muon, and as what matrix."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from optax.contrib import MuonDimensionNumbers

from optax_mp._core import checks, stacks
from optax_mp._core.stacks import Axes, StackedSpec
from optax_mp._core.tables import PathReport, Table, shape_text
from optax_mp._core.trees import PyTree
from optax_mp._core.updates import trainable
from optax_mp._numerics.matrix_axes import MatrixAxes
from optax_mp._optimizers.muon import defaults, orientation
from optax_mp._optimizers.muon.doubts import Doubt, Leaf, Neighbours, doubt
from optax_mp._optimizers.muon.pieces import Pieces

RouteSpec = Mapping[str, str | MuonDimensionNumbers] | None
SplitSpec = Mapping[str, int | Sequence[int]] | None
_DOUBTS_SHOWN = 8


class Route(NamedTuple):
    """Where a leaf goes, and why. `axes` is None for AdamW."""

    shape: tuple[int, ...]
    axes: MatrixAxes | None
    reason: str
    lengths: tuple[int, ...] = ()  # as in `Pieces`
    doubt: Doubt | None = None

    def __str__(self) -> str:
        if self.axes is None:
            return "adamw"
        count, inputs, outputs = self.axes.sizes(self.shape)
        widths = [outputs * part // sum(self.lengths) for part in self.lengths] or [outputs]
        if len(set(widths)) == 1:
            count, widths = count * len(widths), widths[:1]
        matrices = " + ".join(shape_text((inputs, width)) for width in widths)
        return f"muon {matrices}" + (f", {count} of them" if count > 1 else "")


class Routes(PathReport[Route]):
    """A mapping from each leaf's path to its route. `muon_routes` makes one."""

    @property
    def doubts(self) -> dict[str, Doubt]:
        """The leaves that go to Muon by default, but may be no hidden matrix."""
        return {path: route.doubt for path, route in self.items() if route.doubt is not None}

    def _table(self) -> Table:
        rows = [
            (
                path,
                shape_text(r.shape),
                str(r),
                f"doubtful: {r.doubt.sign}" if r.doubt else r.reason,
            )
            for path, r in self.items()
        ]
        to_muon = len(pieces_of(self))
        summary = f"{to_muon:,} leaves to Muon, {len(self) - to_muon:,} to AdamW"
        if self.doubts:
            summary += f"; {len(self.doubts):,} doubtful"
        return Table("Routes", ("leaf", "shape", "route (in×out)", "because"), rows, summary)


def pieces_of(routes: Routes) -> dict[str, Pieces]:
    return {path: Pieces(x.axes, x.lengths) for path, x in routes.items() if x.axes is not None}


def _only(path: str) -> str:
    return repr(f"^{re.escape(path)}$")


def _settling(path: str, argument: str) -> str:
    value = 1 if argument == "stacked" else "adamw"
    return f"{argument}={{{_only(path)}: {value!r}}}"


def refuse_doubts(routes: Routes) -> None:
    lines = [
        f"\n  {path} {routes[path].shape} looks like {x.sign}: {_settling(path, x.argument)}"
        for path, x in routes.doubts.items()
    ]
    if len(lines) > _DOUBTS_SHOWN:
        lines[_DOUBTS_SHOWN:] = [f"\n  and {len(lines) - _DOUBTS_SHOWN} more: see muon_routes."]
    if lines:
        raise ValueError(
            "Muon would get leaves that may be no hidden matrices. Settle each with the argument "
            "shown, or confirm it with 'muon' in route=." + "".join(lines)
        )


def _is_count(x: Any) -> bool:
    return isinstance(x, int) and not isinstance(x, bool) and x >= 1


def _is_split(parts: Any) -> bool:
    return _is_count(parts) or (
        isinstance(parts, Sequence) and bool(parts) and all(map(_is_count, parts))
    )


def _is_route(choice: Any) -> bool:
    return isinstance(choice, MuonDimensionNumbers) or choice in ("muon", "adamw")


def _named_axes(choice: MuonDimensionNumbers, rank: int) -> MatrixAxes | None:
    groups = [np.ravel(axes).tolist() for axes in choice]
    axes = [axis % rank for group in groups for axis in group if -rank <= axis < rank]
    if not all(groups) or len(set(axes)) != sum(map(len, groups)):
        return None
    return MatrixAxes(*(tuple(axis % rank for axis in group) for group in groups))


class Router(NamedTuple):
    """The checked arguments of `muon_routes`."""

    route: dict[str, Any]
    stacked: dict[str, Axes]
    out_first: bool | None
    split: dict[str, Any]

    @classmethod
    def checked(
        cls, route: RouteSpec, stacked: StackedSpec, kernel_order: str | None, split: SplitSpec
    ) -> "Router":
        return cls(
            checks.patterns(
                "route",
                route,
                _is_route,
                "'muon', 'adamw' or an optax.contrib.MuonDimensionNumbers",
            ),
            stacks.checked(stacked),
            orientation.checked(kernel_order),
            checks.patterns("split", split, _is_split, "a number of pieces, or their sizes"),
        )

    def routes(self, params: PyTree) -> Routes:
        shapes = {path: x.shape for path, x in trainable(params).items()}
        stacked = stacks.axes_of(self.stacked, shapes)
        rest = defaults.Shapes(
            {path: stacks.without(x, stacked[path]) for path, x in shapes.items()}
        )
        routed = checks.first_matches("route", self.route, shapes)
        leaves = {}
        for path, shape in shapes.items():
            if path in routed:
                matrix_axes = self._chosen(path, shape, stacked[path], rest, routed[path])
                kind = f"route {routed[path]!r}"
            else:
                matrix_axes, kind = self._default(path, shape, stacked[path], rest)
            leaves[path] = Leaf(shape, stacked[path], matrix_axes, kind)
        cuts = self._cuts(leaves)
        settled = routed.keys() | cuts.keys()
        routes, neighbours = {}, Neighbours(leaves)
        for path, leaf in leaves.items():
            sign = (
                None
                if leaf.matrix_axes is None or path in settled
                else doubt(path, leaf, neighbours)
            )
            routes[path] = Route(leaf.shape, leaf.matrix_axes, leaf.kind, cuts.get(path, ()), sign)
        named = {p for p, x in routed.items() if isinstance(self.route[x], MuonDimensionNumbers)}
        matrices = (p for p, x in routes.items() if x.axes and not x.doubt)
        orientation.refuse_unknown((p for p in matrices if p not in named), self.out_first)
        return Routes(routes)

    def _default(
        self, path: str, shape: tuple[int, ...], stacked: Axes, rest: defaults.Shapes
    ) -> tuple[MatrixAxes | None, str]:
        if reason := defaults.why_adamw(path, rest[path]):
            return None, reason
        matrix_axes, kind = defaults.known_axes(path, rest, bool(self.out_first))
        if matrix_axes is None:
            raise ValueError(
                f"The leaf {path!r} has shape {shape}, which can be read as a matrix in several "
                "ways. If its first n axes are layers or experts, add stacked={pattern: n}, and "
                "for layers along the second axis, stacked={pattern: (1,)}; "
                f"route={{{_only(path)}: 'muon'}} takes its last two axes. For kernels stored as "
                "(out, in, window…), pass kernel_order='out_in'. Otherwise route it to "
                "optax.contrib.MuonDimensionNumbers(input_axes, output_axes), or to 'adamw'."
            )
        return matrix_axes.among(stacked, len(shape)), kind

    def _chosen(
        self, path: str, shape: tuple[int, ...], stacked: Axes, rest: defaults.Shapes, pattern: str
    ) -> MatrixAxes | None:
        choice, rank = self.route[pattern], len(rest[path])
        if choice == "adamw":
            return None
        if choice == "muon" and rank >= 2:
            matrix_axes = defaults.known_axes(path, rest, bool(self.out_first))[0]
            return (matrix_axes or orientation.last_two(rank, bool(self.out_first))).among(
                stacked, len(shape)
            )
        if choice != "muon" and shape and (matrix_axes := _named_axes(choice, len(shape))):
            return matrix_axes
        raise ValueError(
            f"route sends {path!r} to {choice!r}, which does not make a matrix of its shape "
            f"{shape}. Narrow the pattern {pattern!r}, or name distinct input and output axes that "
            "it has. For layers or experts, stacked= alone sends vectors to AdamW."
        )

    def _cuts(self, leaves: dict[str, Leaf]) -> dict[str, Any]:
        """How `split=` cuts each leaf.

        A pattern may match a kernel's bias too, which AdamW takes whole.
        """
        cuts = {}
        all_axes = {path: x.matrix_axes for path, x in leaves.items() if x.matrix_axes is not None}
        for path, pattern in checks.first_matches("split", self.split, all_axes).items():
            pieces = Pieces.checked(path, leaves[path].shape, all_axes[path], self.split[pattern])
            cuts[path] = pieces.lengths
        return cuts


def muon_routes(
    params: PyTree,
    route: RouteSpec = None,
    *,
    stacked: StackedSpec = None,
    kernel_order: str | None = None,
    split: SplitSpec = None,
) -> Routes:
    """Tells where `muon` sends each leaf, and as what matrix it reads it.

    AdamW gets vectors and scalars, leaves named `bias` or `scale`, and embeddings and heads under
    their usual names. Muon gets every other matrix, Flax's attention kernels, and the kernels of
    modules named `conv...`. Any other leaf of rank 3 or more is refused. The table marks the leaves
    that may be no hidden matrix, which `muon` refuses.

    Args:
        params: Arrays, or the result of `jax.eval_shape`.
        route: Overrides the default choice of optimizer. It maps a regular expression, searched in
            the leaf's path, to "muon", "adamw" or an `optax.contrib.MuonDimensionNumbers`. The
            first match wins. With "muon", the leading axes of a leaf that the defaults don't know
            are a batch.
        stacked: Maps a regular expression to the axes that are layers or experts: a number of
            leading ones, or a tuple. The default rules judge the other axes.
        kernel_order: "in_out" as Flax stores kernels, or "out_in" for `(out, in, window...)`, as
            Equinox and PyTorch do. None is "in_out", but refuses a matrix named `weight`.
        split: Maps a regular expression to the number of equal pieces, or their sizes, to cut a
            fused kernel's output axis into. Each is orthogonalized and scaled as a matrix of its
            own.

    Returns:
        A `Routes`, which maps each leaf's path to its route, and prints as a table.

    Examples:
        >>> params = {"embed": jnp.ones((9, 4)), "experts": jnp.ones((2, 4, 8))}
        >>> [str(r) for r in omp.muon_routes(params, stacked={"experts": 1}).values()]
        ['adamw', 'muon 4×8, 2 of them']
    """
    return Router.checked(route, stacked, kernel_order, split).routes(params)
