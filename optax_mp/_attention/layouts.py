"""Following the axes of an attention's scores through reshapes and transposes."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_mp._programs.graph import Node
from optax_mp._slicing.cuts import Cut


class Factor(NamedTuple):
    """A part of an axis that a reshape may split off, such as the heads of a merged (batch × heads)
    axis.

    It is one digit of an element's flat index in the scores, with its stride. An axis that belongs
    to another array has a negative stride.
    """

    stride: int
    size: int

    def holds(self, part: "Factor") -> bool:
        if min(self.stride, part.stride) < 0:
            return self == part
        return self.stride <= part.stride < self.stride * self.size


Layout = tuple[tuple[Factor, ...], ...]  # for each axis its factors, the slowest first
RESHAPES = "reshape", "squeeze", "broadcast_in_dim"


def of_shape(shape: Sequence[int]) -> Layout:
    factors = (Factor(math.prod(shape[axis + 1 :]), size) for axis, size in enumerate(shape))
    return tuple((x,) if x.size != 1 else () for x in factors)


def flat(layout: Iterable[Sequence[Factor]]) -> list[Factor]:
    return [x for axis in layout for x in axis]


def sizes(factors: Iterable[Factor]) -> tuple[int, ...]:
    return tuple(x.size for x in factors)


def _regrouped(layout: Layout, shape: Sequence[int]) -> Layout | None:
    waiting, axes = flat(layout), []
    for length in shape:
        axis = []
        while length != 1:
            factor = waiting.pop(0)
            if length % factor.size != 0:
                if factor.size % length != 0:
                    return None
                waiting.insert(0, rest := Factor(factor.stride, factor.size // length))
                factor = Factor(rest.stride * rest.size, length)
            axis.append(factor)
            length //= factor.size
        axes.append(tuple(axis))
    return tuple(axes)


def keeps_the_order(node: Node) -> bool:
    """Whether the node only gives its operand's elements another shape."""
    if node.name not in RESHAPES or node.results[0].size != node.operands[0].size:
        return False
    if node.name == "broadcast_in_dim":
        return list(axes := node.params["broadcast_dimensions"]) == sorted(axes)
    return node.name == "squeeze" or node.params["dimensions"] is None


def moved(layout: Layout, node: Node) -> Layout | None:
    """The layout of the node's result, if the node is a transpose or a reshape that can be
    followed.
    """
    if node.name == "transpose":
        return tuple(layout[axis] for axis in node.params["permutation"])
    return _regrouped(layout, node.results[0].shape) if keeps_the_order(node) else None


def finest(factors: Iterable[Factor]) -> list[Factor] | None:
    """The smallest factors that all the given ones are made of, the slowest first, or None if there
    are none.
    """
    edges = sorted({edge for x in factors for edge in (x.stride, x.stride * x.size)})
    pairs = list(itertools.pairwise(edges))
    if any(upper % lower for lower, upper in pairs):
        return None
    return [Factor(lower, upper // lower) for lower, upper in reversed(pairs)]


def parts(layout: Iterable[Sequence[Factor]], fine: Iterable[Factor]) -> list[Factor]:
    """The factors of `layout`, each split into those of `fine` that it holds."""
    fine = sorted(fine, reverse=True)
    return [part for x in flat(layout) for part in (list(filter(x.holds, fine)) or [x])]


def cut_of(layout: Layout, part: Factor) -> Cut:
    axis, place = next(
        (axis, place)
        for axis, factors in enumerate(layout)
        for place, x in enumerate(factors)
        if x.holds(part)
    )
    factors = layout[axis]
    inner = math.prod(sizes(factors[place + 1 :])) * part.stride // factors[place].stride
    return Cut(axis, math.prod(sizes(factors)) // (part.size * inner), part.size, inner)


def arranged(x: jax.Array, own: Sequence[Factor], order: Sequence[Factor]) -> jax.Array:
    """`x`, with an axis for each of `order`. Of its other factors it keeps the first index."""
    x = jnp.reshape(x, sizes(own))[tuple(slice(None) if y in order else 0 for y in own)]
    kept = [y for y in own if y in order]
    x = x.transpose([kept.index(y) for y in order if y in kept])
    return x.reshape([y.size if y in kept else 1 for y in order])
