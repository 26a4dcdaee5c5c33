"""The masks and biases that are applied to the scores, computed whole or for one block of them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_mp._attention import layouts
from optax_mp._attention.frames import Frame, varies
from optax_mp._attention.recognition import ElementwiseOp
from optax_mp._core.sharding import placed_like, varying_like
from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Call, Value, in_order
from optax_mp._slicing import rules
from optax_mp._slicing.cuts import Cut
from optax_mp._slicing.piece import Slice
from optax_mp._slicing.programs import Sliced

Arrays = list[list[Any]]  # for each op, its operands; None for the scores


class MaskValue(NamedTuple):
    """A value on the way to a mask or a bias, and where the queries and the keys lie in it.

    `queries` is None if the value is the same for all queries, and likewise `keys`.
    """

    value: Value
    queries: Cut | None
    keys: Cut | None

    def operands(self) -> list["MaskValue"] | None:
        """The values that it is made from, or None if it has none or if they mix the tokens."""
        node = self.value.node
        if node is None or node.calls or node.name == "dot_general":
            return None
        of_queries, of_keys = (
            rules.operand_cuts(node, cut) if cut else [None] * len(node.operands)
            for cut in self[1:]
        )
        if of_queries is None or of_keys is None:
            return None
        return list(map(MaskValue, node.operands, of_queries, of_keys))


def mask_value_of(op: ElementwiseOp, frame: Frame) -> MaskValue:
    cuts = (layouts.cut_of(op.layout, x) for x in (frame.queries, frame.keys))
    return MaskValue(op.node.results[0], *cuts)


def beside(op: ElementwiseOp, frame: Frame) -> list[MaskValue | None]:
    """The operands of an operation on the scores, with None in place of the scores."""
    operands = mask_value_of(op, frame).operands() or []
    return [None if index == op.position else x for index, x in enumerate(operands)]


def _on_rows(
    make: Callable[[], Arrays], axis: int, rows: Any, is_cut: Callable[[Value, Cut], bool]
) -> Arrays:
    program, shapes = jax.make_jaxpr(make, return_shape=True)()
    call = Call(program, inlines=jaxprs.program_outside_kernels)
    cuts = [Cut.along(axis % len(x.shape), x.shape) for x in call.outputs]
    wanted = [Slice(x, cut if is_cut(x, cut) else None) for x, cut in zip(call.outputs, cuts)]
    return jax.tree.unflatten(jax.tree.structure(shapes), Sliced(call, wanted)([], [], rows))


class MaskInputs:
    """The masks and biases, computed again from their small `leaves`, so that no whole mask need
    exist.

    `fixed` has those values on the way that may be replaced by a number.
    """

    def __init__(self, frame: Frame, fixed: Mapping[MaskValue, Any] | None = None) -> None:
        self._frame, self._fixed = frame, fixed or {}
        self._mask_values = [beside(op, frame) for op in frame.ops]
        self._operands: dict[MaskValue, list[MaskValue] | None] = {}
        self._order = list(
            in_order(
                (x for mask_values in self._mask_values for x in mask_values if x), self._needs
            )
        )
        self.read = [x for x in self._order if self._operands[x] is None and x not in self._fixed]
        self.leaves = list(dict.fromkeys(x.value for x in self.read))

    def _needs(self, mask_value: MaskValue) -> list[MaskValue]:
        is_large = mask_value.value.size >= self._frame.queries.size * self._frame.keys.size
        # A small one that is only broadcast is opened too, to show along which axes it repeats.
        is_a_view = mask_value.value.name in ("broadcast_in_dim", "transpose")
        is_made = (
            (is_large or is_a_view)
            and (mask_value.queries or mask_value.keys)
            and mask_value not in self._fixed
        )
        self._operands[mask_value] = mask_value.operands() if is_made else None
        return self._operands[mask_value] or []

    def _whole(self, leaves: Sequence[Any]) -> Arrays:
        given, known = dict(zip(self.leaves, leaves)), dict[MaskValue, Any]()
        for mask_value in self._order:
            value, operands = mask_value.value, self._operands[mask_value]
            if mask_value in self._fixed:
                known[mask_value] = jnp.full_like(jaxprs.zeros_like(value), self._fixed[mask_value])
            elif operands is None or value.node is None:
                known[mask_value] = given[value]
            else:
                results = value.node.run([known[x] for x in operands])
                known[mask_value] = results[value.node.results.index(value)]

        def arranged(mask_value: MaskValue, op: ElementwiseOp) -> jax.Array:
            like = jaxprs.zeros_like(op.node.results[0])
            x = placed_like(jnp.broadcast_to(known[mask_value], like.shape), like)
            return self._frame.arranged(x, op.layout, self._frame.factors)

        pairs = zip(self._mask_values, self._frame.ops)
        return [[x and arranged(x, op) for x in mask_values] for mask_values, op in pairs]

    def block(self, leaves: Sequence[Any], rows: Mapping[int, Any]) -> Arrays:
        """The masks and biases in the frame's order, with only these `rows` of some axes.

        The last axes are taken first.
        """
        make = functools.partial(self._whole, leaves)
        for axis, own in rows.items():
            make = functools.partial(_on_rows, make, axis, own, lambda x, cut: True)
        return make()

    def smallest(self, leaves: Sequence[Any]) -> Arrays:
        """The whole masks and biases, but with length 1 along each axis where they only repeat."""

        def is_repeated(x: Value, cut: Cut) -> bool:
            is_sharded = x.aval.sharding.spec[cut.axis] is not None
            return cut.size > 1 and not is_sharded and not varies(x, cut)

        make = functools.partial(self._whole, leaves)
        for axis in range(len(self._frame.factors)):
            make = functools.partial(_on_rows, make, axis, np.zeros(1, np.int32), is_repeated)
        return make()


def through(ops: Sequence[ElementwiseOp], x: jax.Array, mask_inputs: Arrays) -> jax.Array:
    """`x` after the `ops`, whose other operands are given."""
    for (node, position, _), others in zip(ops, mask_inputs):
        operands = jnp.broadcast_arrays(*others[:position], x, *others[position + 1 :])
        with node.in_its_place():
            if node.name != "pvary":
                (x,) = jaxprs.bind(node.equation, varying_like(list(operands), operands))
    return x
