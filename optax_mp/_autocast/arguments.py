"""Tracing a function on what users pass: trees with leaves that are not arrays, and NNX modules."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_mp._autocast.jaxprs import Program
from optax_mp._core.trees import PyTree


def _is_array(x: Any) -> bool:
    return (
        isinstance(x, (jax.Array, np.ndarray, jax.ShapeDtypeStruct))
        and x.dtype != jax.dtypes.float0
    )


def _parted(
    tree: PyTree, wanted: Callable[[Any], bool]
) -> tuple[list[Any], Callable[[Sequence], PyTree]]:
    """The `wanted` nodes of `tree`, and a function that puts others in their place."""
    nodes, treedef = jax.tree.flatten(tree, is_leaf=wanted)
    rest = [(wanted(x), None if wanted(x) else x) for x in nodes]

    def joined(parts: Sequence) -> PyTree:
        given = iter(parts)
        return jax.tree.unflatten(treedef, [next(given) if is_part else x for is_part, x in rest])

    return list(filter(wanted, nodes)), joined


def _as_pure_function(call: tuple) -> tuple[Callable, PyTree, Callable]:
    """`(fn, args, kwargs)` as a pure function, its input, and what turns its output into fn's.

    NNX modules change in place, so their changes become a second output.
    """
    nnx: Any = sys.modules.get("flax.nnx")  # without it there is no such module to meet
    kinds = () if nnx is None else (nnx.Module, nnx.Rngs)

    def is_module(x: Any) -> bool:
        return isinstance(x, kinds)

    parts, with_parts = _parted(call, lambda x: is_module(x) or _is_array(x))
    modules = list(filter(is_module, parts))
    if not modules:
        return lambda call: call[0](*call[1], **call[2]), call, lambda result: result
    graph, state = nnx.split(modules)
    arrays = list(filter(_is_array, parts))
    dtypes = {path: getattr(x.get_value(), "dtype", None) for path, x in nnx.to_flat_state(state)}

    def pure(inputs: PyTree) -> PyTree:
        merged = nnx.merge(graph, inputs[0], copy=True)
        before = {path: x.get_value() for path, x in nnx.to_flat_state(inputs[0])}
        copies, given = iter(merged), iter(inputs[1])
        fn, args, kwargs = with_parts([next(copies if is_module(x) else given) for x in parts])
        result = fn(*args, **kwargs)
        after = nnx.to_flat_state(nnx.state(merged))
        changes = [
            (path, jax.tree.map(lambda x, path=path: jnp.asarray(x, dtypes.get(path)), variable))
            for path, variable in after
            if variable.get_value() is not before.get(path)
        ]
        return result, nnx.from_flat_state(changes)

    def finish(outputs: PyTree) -> PyTree:
        nnx.update(modules, outputs[1])
        return outputs[0]

    return pure, (state, arrays), finish


class Traced(NamedTuple):
    program: Program
    inputs: list[Any]
    finish: Callable[[Sequence], PyTree]  # from the program's results to the function's


def _as_float32(x: Any) -> Any:
    if x.dtype not in (jnp.float16, jnp.bfloat16):
        return x
    return jax.eval_shape(lambda x: x.astype(jnp.float32), x)


def trace(fn: Callable, args: tuple, kwargs: dict[str, Any], *, widen: bool) -> Traced:
    """With `widen`, the program takes float32 for the arrays that have 16 bits.

    `fn` may be a module itself. What is no array stays as it is, like a static argument of `jit`.
    """
    pure, given, finish = _as_pure_function((fn, args, kwargs))
    inputs, with_inputs = _parted(given, _is_array)
    with_outputs = []

    def flat(*arrays: Any) -> list[Any]:
        outputs, joined = _parted(pure(with_inputs(arrays)), _is_array)
        with_outputs.append(joined)
        return outputs

    program = jax.make_jaxpr(flat)(*(map(_as_float32, inputs) if widen else inputs))
    return Traced(program, inputs, lambda outputs: finish(with_outputs[0](outputs)))
