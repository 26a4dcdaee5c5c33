"""What meets the scores on their way, such as masks and biases: whole, or for one block."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_mp._attention import layouts
from optax_mp._attention.frames import Frame, varies
from optax_mp._attention.recognition import Link
from optax_mp._core.sharding import placed_like, varying_like
from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Call, Value, in_order
from optax_mp._slicing import rules
from optax_mp._slicing.cuts import Cut
from optax_mp._slicing.piece import Slice
from optax_mp._slicing.programs import Sliced

Arrays = list[list[Any]]  # for each link, its operands; None for the scores


class Spot(NamedTuple):
    """A value, and where the queries and the keys lie in it. None if it is the same for all."""

    value: Value
    queries: Cut | None
    keys: Cut | None

    def operands(self) -> list["Spot"] | None:
        """None if it has none, or if they don't keep the tokens apart."""
        node = self.value.node
        if node is None or node.calls or node.name == "dot_general":
            return None
        of_queries, of_keys = (
            rules.operand_cuts(node, cut) if cut else [None] * len(node.operands)
            for cut in self[1:]
        )
        if of_queries is None or of_keys is None:
            return None
        return list(map(Spot, node.operands, of_queries, of_keys))


def spot_of(link: Link, frame: Frame) -> Spot:
    cuts = (layouts.cut_of(link.layout, x) for x in (frame.queries, frame.keys))
    return Spot(link.node.results[0], *cuts)


def beside(link: Link, frame: Frame) -> list[Spot | None]:
    """Its operands, with None for the scores."""
    operands = spot_of(link, frame).operands() or []
    return [None if index == link.position else x for index, x in enumerate(operands)]


def _on_rows(
    make: Callable[[], Arrays], axis: int, rows: Any, is_cut: Callable[[Value, Cut], bool]
) -> Arrays:
    program, shapes = jax.make_jaxpr(make, return_shape=True)()
    call = Call(program, inlines=jaxprs.program_outside_kernels)
    cuts = [Cut.along(axis % len(x.shape), x.shape) for x in call.outputs]
    wanted = [Slice(x, cut if is_cut(x, cut) else None) for x, cut in zip(call.outputs, cuts)]
    return jax.tree.unflatten(jax.tree.structure(shapes), Sliced(call, wanted)([], [], rows))


class Sides:
    """They are made again from their `leaves`, so that no whole mask need exist.

    `fixed` has those values on the way that may be replaced by a number.
    """

    def __init__(self, frame: Frame, fixed: Mapping[Spot, Any] | None = None) -> None:
        self._frame, self._fixed = frame, fixed or {}
        self._spots = [beside(link, frame) for link in frame.links]
        self._operands: dict[Spot, list[Spot] | None] = {}
        self._order = list(in_order((x for spots in self._spots for x in spots if x), self._needs))
        self.read = [x for x in self._order if self._operands[x] is None and x not in self._fixed]
        self.leaves = list(dict.fromkeys(x.value for x in self.read))

    def _needs(self, spot: Spot) -> list[Spot]:
        is_large = spot.value.size >= self._frame.queries.size * self._frame.keys.size
        # A small one that is only broadcast is opened too, to show along which axes it repeats.
        is_a_view = spot.value.name in ("broadcast_in_dim", "transpose")
        is_made = (
            (is_large or is_a_view) and (spot.queries or spot.keys) and spot not in self._fixed
        )
        self._operands[spot] = spot.operands() if is_made else None
        return self._operands[spot] or []

    def _whole(self, leaves: Sequence[Any]) -> Arrays:
        given, known = dict(zip(self.leaves, leaves)), dict[Spot, Any]()
        for spot in self._order:
            value, operands = spot.value, self._operands[spot]
            if spot in self._fixed:
                known[spot] = jnp.full_like(jaxprs.zeros_like(value), self._fixed[spot])
            elif operands is None or value.node is None:
                known[spot] = given[value]
            else:
                results = value.node.run([known[x] for x in operands])
                known[spot] = results[value.node.results.index(value)]

        def arranged(spot: Spot, link: Link) -> jax.Array:
            like = jaxprs.zeros_like(link.node.results[0])
            x = placed_like(jnp.broadcast_to(known[spot], like.shape), like)
            return self._frame.arranged(x, link.layout, self._frame.factors)

        pairs = zip(self._spots, self._frame.links)
        return [[x and arranged(x, link) for x in spots] for spots, link in pairs]

    def block(self, leaves: Sequence[Any], rows: Mapping[int, Any]) -> Arrays:
        """In the frame's order, with only these `rows` of some axes. The last are taken first."""
        make = functools.partial(self._whole, leaves)
        for axis, own in rows.items():
            make = functools.partial(_on_rows, make, axis, own, lambda x, cut: True)
        return make()

    def smallest(self, leaves: Sequence[Any]) -> Arrays:
        """Whole, but with length 1 along each axis where they are the same throughout."""

        def is_repeated(x: Value, cut: Cut) -> bool:
            is_sharded = x.aval.sharding.spec[cut.axis] is not None
            return cut.size > 1 and not is_sharded and not varies(x, cut)

        make = functools.partial(self._whole, leaves)
        for axis in range(len(self._frame.factors)):
            make = functools.partial(_on_rows, make, axis, np.zeros(1, np.int32), is_repeated)
        return make()


def through(links: Sequence[Link], x: jax.Array, sides: Arrays) -> jax.Array:
    """`x` after the steps of the `links`."""
    for (node, position, _), others in zip(links, sides):
        operands = jnp.broadcast_arrays(*others[:position], x, *others[position + 1 :])
        with node.in_its_place():
            if node.name != "pvary":
                (x,) = jaxprs.bind(node.equation, varying_like(list(operands), operands))
    return x
