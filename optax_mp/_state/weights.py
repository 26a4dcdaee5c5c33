"""Getting float32 weights into a 16-bit run, and out of it."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optax_mp._core import checks, search
from optax_mp._core.sharding import copied_to
from optax_mp._core.trees import (
    Leaves,
    PyTree,
    by_path,
    is_inexact,
    map_named,
    replace,
    trainable,
    wide_dtype,
    widen,
)
from optax_mp._formats import masters as formats
from optax_mp._precision.master_step import MasterState
from optax_mp._state import wiring


def _kept(state: Any, weights: Leaves) -> Leaves:
    kept = wiring.masters(search.optimizer_state(state))
    narrow = {path: x for path, x in weights.items() if path in kept and formats.is_narrow(x)}
    remedy = "Pass the parameters that the state was made for."
    checks.same_leaves("the 16-bit parameters", narrow, "the state", kept, remedy)
    return kept


def master_params(state: Any, params: PyTree) -> PyTree:
    """The weights in float32, as a tree like `params`: the masters, where there are any.

    Args:
        state: An optimizer state, a Flax `TrainState` or an `nnx.Optimizer`.
        params: The stored weights.

    Example:
        >>> weights = jnp.ones(2, jnp.bfloat16)
        >>> omp.master_params(omp.fp32_master(optax.sgd(0.1)).init(weights), weights)
        Array([1., 1.], dtype=float32)
    """
    weights = trainable(params)
    kept = _kept(state, weights)
    masters = {path: formats.read(x, kept.get(path)) for path, x in weights.items()}
    return map_named(lambda p, x: masters.get(p, widen(x) if is_inexact(x) else x), params)


def with_master_params(state: Any, params: PyTree, masters: PyTree) -> tuple[PyTree, Any]:
    """`(params, state)` set from float32 weights, with no bit lost wherever there is a master.

    Args:
        state: An optimizer state, a Flax `TrainState` or an `nnx.Optimizer`. It is not changed:
            the result is a new one of the same kind.
        params: The stored weights, which give the dtypes and shardings.
        masters: The new weights, with the paths and shapes of `params`.

    Example:
        >>> weights = jnp.zeros(1, jnp.bfloat16)
        >>> state = omp.fp32_master(optax.sgd(0.1)).init(weights)
        >>> weights, state = omp.with_master_params(state, weights, jnp.array([1.001]))
        >>> print(weights, omp.master_params(state, weights))
        [1] [1.001]
    """
    weights, given = trainable(params), trainable(masters)
    remedy = "Give one float32 array for each floating parameter, in its shape."
    checks.same_leaves("masters", given, "params", weights, remedy)
    kept, new_weights, new_kept = _kept(state, weights), {}, {}
    for path, weight in weights.items():
        master = copied_to(given[path].astype(wide_dtype(weight.dtype)), weight, cast=False)
        if formats.is_narrow(weight):
            dtype = kept[path].dtype if path in kept else None
            master, beside = formats.write(master, weight.dtype, dtype)
            if path in kept:
                new_kept[path] = copied_to(beside, kept[path])
        new_weights[path] = master

    def load(labels: tuple, node: Any) -> Any:
        if isinstance(node, MasterState):
            return node._replace(masters=replace(node.masters, new_kept))
        return node

    params, state = replace(params, new_weights), search.map_links(load, state)
    if hasattr(state, "params") and hasattr(state, "replace"):  # a TrainState holds them too
        state = state.replace(params=params)
    return params, state


def cast(
    tree: PyTree,
    dtype: jax.typing.DTypeLike,
    *,
    keep: str | Sequence[str] | Callable[[str], bool] | None = None,
) -> PyTree:
    """Casts the floating leaves of `tree` to `dtype`.

    Args:
        tree: Any tree. Integer, boolean and complex leaves stay as they are.
        dtype: A floating dtype.
        keep: The paths to leave alone: one or more regular expressions that are searched in the
            path, or a function of the path. An expression that matches nothing is refused.

    Example:
        >>> tree = {"dense": jnp.ones(2), "norm": jnp.ones(2)}
        >>> print(*(x.dtype for x in omp.cast(tree, jnp.bfloat16, keep="norm").values()))
        bfloat16 float32
    """
    target, paths = checks.float_dtype("dtype", dtype), list(by_path(tree))
    if callable(keep):
        kept = set(filter(keep, paths))
    else:
        patterns = [keep] if isinstance(keep, (str, re.Pattern)) else keep or []
        kept = {path for pattern in patterns for path in checks.matches("keep", pattern, paths)}

    def convert(path: str, leaf: Any) -> Any:
        floating = isinstance(leaf, float) or (is_inexact(leaf) and leaf.dtype.kind != "c")
        if path in kept or not floating:
            return leaf
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf.update(dtype=target)
        return jnp.asarray(leaf, target)

    return map_named(convert, tree)
