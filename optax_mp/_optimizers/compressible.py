"""Which arrays of an optimizer's state are moments, and so bear 16 bits."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_mp._core.state_arrays import classify_arrays
from optax_mp._core.trees import PyTree, by_path
from optax_mp._core.updates import trainable
from optax_mp._core.warn import quietly
from optax_mp._programs.dataflow import Flow
from optax_mp._programs.graph import Value


def _abstract(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def _copies_of_weights(init: Callable[[PyTree], PyTree], params: PyTree) -> set[str]:
    """The arrays whose first value depends on the weights. bfloat16 would lose their steps."""
    flow = Flow(init, _abstract(params))
    return {path for path, x in flow.results.items() if flow.inputs_behind(x)}


def _stretched(x: jax.Array) -> jax.ShapeDtypeStruct:
    """The shapes with each axis stretched by another factor, so that no two are alike by chance."""
    return jax.ShapeDtypeStruct([size * (axis + 2) for axis, size in enumerate(x.shape)], x.dtype)


def _shaped_by_chance(
    init: Callable[[PyTree], PyTree], params: PyTree, state: PyTree, paths: Collection[str]
) -> set[str]:
    """The arrays that only seem to have their parameter's shape, as Shampoo's `g @ g.T` does for a
    square matrix.
    """
    others = jax.tree.map(_stretched, params)
    try:
        other_state = by_path(jax.eval_shape(init, others))
    except Exception:  # an optimizer that is tied to these very shapes can't be asked
        return set()
    shapes = {path: x.shape for path, x in trainable(others).items()}
    any_shape = set(shapes.values())
    held, arrays = classify_arrays(state, trainable(params)), by_path(state)

    def is_by_chance(path: str) -> bool:
        known, shape = held[id(arrays[path])], other_state[path].shape
        follows = shape == shapes[known.owner] if known.owner else shape in any_shape
        return not (follows or known.declared or arrays[path].size == 1)

    return {path for path in paths if path in other_state and is_by_chance(path)}


def _steps(new: Value, old: Value) -> list[Value]:
    """What `new` may be, where a branch or a select keeps `old` in the steps that are left out."""
    new = new.viewed()
    is_choice = new.name == "select_n" or (new.node is not None and new.node.kind == "cond")
    options = new.sources[new.name == "select_n" :] if is_choice else ()
    others = [x for x in options if x.viewed() is not old]
    return [y for x in others for y in _steps(x, old)] if len(others) < len(options) else [new]


def _sensitive(
    inner: optax.GradientTransformationExtraArgs,
    params: PyTree,
    state: PyTree,
    paths: set[str],
    extra: dict[str, Any],
) -> set[str]:
    """Those of `paths` that are subtracted from each other, going by one traced step.

    Rounding would ruin the difference.

    A centered variance, `nu - mu**2`, can turn negative when both are rounded. An array that
    forgets its old value is a copy, such as L-BFGS subtracts from the next weights or gradient.
    """
    flow = Flow(lambda state: inner.update(params, state, params, **extra)[1], state)
    found = set()
    for path in paths & flow.results.keys():
        if not all(
            path in flow.inputs_behind(x) for x in _steps(flow.results[path], flow.inputs[path])
        ):
            found.add(path)
    for node in (x for x in flow.call.walk() if x.name == "sub"):
        left, right = (flow.inputs_behind(x) & paths for x in node.operands)
        # Both may also follow from one array, such as the mean gradient of `MultiSteps`.
        if left - right and right - left:
            found |= left ^ right
    return found


def _usual_extra_arguments(params: PyTree) -> list[dict[str, Any]]:
    """Stand-ins for what the `update` of one of optax's optimizers may need."""

    def value_fn(params: PyTree) -> jax.Array:
        return optax.tree.norm(params, squared=True)

    value = {"value": jnp.ones(())}
    line_search = value | {"grad": params, "value_fn": value_fn}
    return [{}, value, line_search, {"obj_fn": value_fn}, {"grad_fn": lambda params, _: params}]


def moments(
    inner: optax.GradientTransformationExtraArgs, params: PyTree, state: PyTree
) -> set[str]:
    """The paths of the moments in `state`, which `inner` has made for `params`."""
    shapes = {x.shape for x in trainable(params).values()} - {()}
    paths = {
        path
        for path, x in by_path(state).items()
        if getattr(x, "dtype", None) == jnp.float32 and x.shape in shapes
    }
    with quietly():  # the real calls give the warnings
        paths -= _copies_of_weights(inner.init, params)
        paths -= _shaped_by_chance(inner.init, params, state, paths)
        for extra in _usual_extra_arguments(params):
            # It lacks an argument. If all fail, `refuse_sensitive` asks again with the real ones.
            with contextlib.suppress(TypeError, ValueError, KeyError):
                return paths - _sensitive(inner, params, state, paths, extra)
    return paths


def refuse_sensitive(
    inner: optax.GradientTransformationExtraArgs,
    params: PyTree,
    state: PyTree,
    compressed: set[str],
    extra: dict[str, Any],
) -> None:
    """Makes the same check at `update`, for an optimizer that `moments` could not trace without its
    extra arguments.
    """
    if not extra:
        return
    with quietly():
        found = sorted(_sensitive(inner, params, state, compressed, extra))
    if found:
        raise ValueError(
            f"The optimizer inside compress_state takes differences of {found[:3]}, which in "
            "bfloat16 can cancel to noise. Name them in keep= to leave them in float32."
        )
