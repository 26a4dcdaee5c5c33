"""The arrays that `compress_state` takes for moments, but that 16 bits may not suit."""

from collections.abc import Callable, Collection

import jax

from optax_mp._core import dataflow
from optax_mp._core.state_arrays import classify_arrays
from optax_mp._core.trees import PyTree, by_path
from optax_mp._core.updates import trainable
from optax_mp._core.warn import quietly, warn

_SHOWN = 3


def _listed(paths: Collection[str]) -> str:
    more = f" and {len(paths) - _SHOWN} more" if len(paths) > _SHOWN else ""
    return ", ".join(map(repr, sorted(paths)[:_SHOWN])) + more


def _stretched(x: jax.Array) -> jax.ShapeDtypeStruct:
    """Each axis by another factor, so that no two are alike by chance."""
    return jax.ShapeDtypeStruct([size * (axis + 2) for axis, size in enumerate(x.shape)], x.dtype)


def warn_of_chance_shapes(
    init: Callable[[PyTree], PyTree], params: PyTree, state: PyTree, compressed: Collection[str]
) -> None:
    """A moment's shape follows its parameter's. That of Shampoo's `g @ g.T` only seems to."""
    others = jax.tree.map(_stretched, params)
    try:
        with quietly():
            other_state = by_path(jax.eval_shape(init, others))
    except Exception:  # an optimizer that is tied to these very shapes can't be asked
        return
    shapes = {path: x.shape for path, x in trainable(others).items()}
    held, arrays, any_shape = (
        classify_arrays(state, trainable(params)),
        by_path(state),
        {*shapes.values()},
    )

    def is_by_chance(path: str) -> bool:
        known, shape = held[id(arrays[path])], other_state[path].shape
        follows = shape == shapes[known.owner] if known.owner else shape in any_shape
        return not (follows or known.declared or arrays[path].size == 1)

    if found := [path for path in compressed if path in other_state and is_by_chance(path)]:
        warn(
            f"compress_state stores {_listed(found)} in bfloat16, but they are shaped like a "
            "parameter only by chance, and may be preconditioners or factors. Name them in keep= "
            "to leave them in float32."
        )


def warn_of_differences(
    update: Callable[[PyTree], PyTree], state: PyTree, compressed: Collection[str]
) -> None:
    """A centered variance, `nu - mu**2`, can turn negative when both are rounded."""
    with quietly():
        flow = dataflow.trace(update, state)
    found: set[str] = set()
    for sides in flow.differences:
        left, right = ({path for path in side if path in compressed} for side in sides)
        if left and right and left.isdisjoint(right):
            found |= left | right
    if found:
        warn(
            f"The optimizer inside compress_state subtracts {_listed(found)} from each other. In "
            "bfloat16 that can cancel to noise, or give NaN as a negative variance. Name them in "
            "keep= to leave them in float32."
        )
