"""Reductions over the rows: each block gives a part, and the parts are put together afterwards."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_mp._core.dtypes import is_floating, is_inexact
from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Node, Value
from optax_mp._slicing import lookups
from optax_mp._slicing.cuts import Cut
from optax_mp._slicing.rules import reduced_axes

Reads = Sequence[tuple[Value, Cut | None]]


class Partial(NamedTuple):
    reads: Callable[[Node, Cut], Reads | None]  # None if the node can't be done so
    run: Callable[[Node, Cut, list[Any], jax.Array], list[Any]]
    # From the parts, each stacked along a first axis, and from the whole values that it `needs`.
    finish: Callable[[Node, list[Any], list[Any]], list[Any]]
    needs: Callable[[Node], list[Value]] = lambda node: []


def _operands(node: Node, cut: Cut) -> Reads | None:
    is_reduced = cut.axis in reduced_axes(node)
    return [(x, cut if x.shape else None) for x in node.operands] if is_reduced else None


def _as_it_is(node: Node, cut: Cut, operands: list[Any], rows: jax.Array) -> list[Any]:
    return jaxprs.bind(node.equation, operands)


def _again(reduce: Callable) -> Partial:
    def finish(node: Node, parts: list[Any], _: list[Any]) -> list[Any]:
        return [reduce(parts[0], axis=0).astype(parts[0].dtype)]

    return Partial(_operands, _as_it_is, finish)


def _finish_any(node: Node, parts: list[Any], starts: list[Any]) -> list[Any]:
    return jaxprs.bind(node.equation, [*parts, *starts], dimensions=(0,))


def _extreme(reduce: Callable) -> Partial:
    """Equal extremes share the gradient evenly, so each block also counts its own."""

    def run(node: Node, cut: Cut, operands: list[Any], rows: jax.Array) -> list[Any]:
        (x,), (best,), axes = operands, jaxprs.bind(node.equation, operands), reduced_axes(node)
        return [best, jnp.sum(x == jnp.expand_dims(best, axes), axes, jnp.float32)]

    @jax.custom_jvp
    def of_all(bests: jax.Array, counts: jax.Array) -> jax.Array:
        return reduce(bests, axis=0)

    @of_all.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
        (bests, counts), best = primals, of_all(*primals)
        ties = jnp.where(bests == best[None], counts, 0)
        shares = (ties / ties.sum(0, keepdims=True)).astype(best.dtype)
        return best, (tangents[0] * shares).sum(0)

    def finish(node: Node, parts: list[Any], _: list[Any]) -> list[Any]:
        return [of_all(*parts) if is_inexact(parts[0]) else reduce(parts[0], axis=0)]

    return Partial(_operands, run, finish)


# `sum(exp(x - shift))` needn't wait for the shift, which is mostly the max over all blocks. Each
# block takes its own max in its place, as in the online softmax (Milakov and Gimelshein, 2018).


def _exponent_and_shift(node: Node) -> Sequence[Value]:
    (power,) = node.operands
    if power.name != "exp" or power.sources[0].name != "sub" or power.dtype.kind != "f":
        return ()
    x, shift = power.sources[0].sources
    kept = tuple(1 if axis in reduced_axes(node) else n for axis, n in enumerate(power.shape))
    return (x, shift) if (x.shape, shift.shape) == (power.shape, kept) else ()


def _exponent(node: Node, cut: Cut) -> Reads | None:
    found = _exponent_and_shift(node)
    return [(found[0], cut)] if found and cut.axis in reduced_axes(node) else None


def _run_exponentials(node: Node, cut: Cut, operands: list[Any], rows: jax.Array) -> list[Any]:
    (x,), axes = operands, reduced_axes(node)
    top = lax.stop_gradient(x).max(axes, keepdims=True)
    return [top, jnp.exp(x - jnp.where(jnp.isfinite(top), top, 0)).sum(axes, keepdims=True)]


def _finish_exponentials(node: Node, parts: list[Any], shifts: list[Any]) -> list[Any]:
    tops, sums = parts
    return [(sums * jnp.exp(tops - shifts[0][None])).sum(0).squeeze(reduced_axes(node))]


def _table_and_indices(node: Node, cut: Cut) -> Reads | None:
    is_known = is_floating(node.operands[0].dtype) and lookups.picks_one_of_each_row(node, cut.axis)
    is_whole_axis = cut.is_whole(node.operands[0].shape)
    return list(zip(node.operands, (cut, None))) if is_known and is_whole_axis else None


_SUM = _again(functools.partial(jnp.sum, promote_integers=False))
_SHARED: dict[str, list[Partial]] = {
    "reduce_prod": [_again(jnp.prod)],
    "reduce_and": [_again(jnp.bitwise_and.reduce)],
    "reduce_or": [_again(jnp.bitwise_or.reduce)],
}
# For a step that has taken its gradient already.
PLAIN = _SHARED | {
    "reduce_sum": [_SUM],
    "reduce_max": [_again(jnp.max)],
    "reduce_min": [_again(jnp.min)],
    "reduce": [
        Partial(_operands, _as_it_is, _finish_any, lambda node: node.operands[len(node.results) :])
    ],
}
_EXPONENTIALS = Partial(
    _exponent, _run_exponentials, _finish_exponentials, lambda node: [_exponent_and_shift(node)[1]]
)
DIFFERENTIABLE = _SHARED | {
    "reduce_sum": [_EXPONENTIALS, _SUM],
    "reduce_max": [_extreme(jnp.max)],
    "reduce_min": [_extreme(jnp.min)],
    "gather": [Partial(_table_and_indices, lookups.run_part, lookups.finish)],
}
