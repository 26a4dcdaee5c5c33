"""Getting float32 weights into a 16-bit run, and out of it."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_mp._chains import routes
from optax_mp._core import checks, equinox, nnx, search
from optax_mp._core.dtypes import compute_dtype, is_inexact, is_low_precision, is_traced, upcast
from optax_mp._core.sharding import copied_to, on_device
from optax_mp._core.state_arrays import (
    Role,
    StateArray,
    in_role,
    undeclared_classes,
    with_arrays,
)
from optax_mp._core.trees import Leaves, PyTree, by_path, map_named, replace
from optax_mp._core.updates import trainable
from optax_mp._formats.masters import keeping, read
from optax_mp._precision import starting
from optax_mp._state.matching import optimized_part, with_optimized_part
from optax_mp._state.reading import checked_state

_OTHER_PARAMS = "Pass the parameters that the state was made for."


def _kept(state: PyTree, weights: Leaves) -> Leaves:
    kept = dict(in_role(Role.MASTER, state))
    low_precision = {path: x for path, x in weights.items() if path in kept and is_low_precision(x)}
    checks.same_leaves("the 16-bit parameters", low_precision, "the state", kept, _OTHER_PARAMS)
    return kept


def masters_of(state: PyTree, weights: Leaves) -> Leaves:
    """The master of each weight, or the weight itself in 32 bits or more."""
    kept = {path: on_device(x) for path, x in _kept(state, weights).items()}
    return {
        path: read(keeping(kept.get(path)), on_device(x), kept.get(path))
        for path, x in weights.items()
    }


def _upcast_tree(params: PyTree, part: PyTree, values: Leaves) -> PyTree:
    exact = map_named(lambda path, x: values.get(path, upcast(x)) if is_inexact(x) else x, part)
    return with_optimized_part(params, part, exact)


def master_params(state: Any, params: PyTree) -> PyTree:
    """Reads the float32 master weights out of an optimizer state.

    Args:
        state: An optimizer state, a Flax `TrainState` or an `nnx.Optimizer`.
        params: The stored weights.

    Returns:
        A tree like `params` in float32, to export or to evaluate. A leaf with no master is its
        stored weight, upcast.

    Examples:
        >>> weights = jnp.ones(2, jnp.bfloat16)
        >>> omp.master_params(omp.fp32_master(optax.sgd(0.1)).init(weights), weights)
        Array([1., 1.], dtype=float32)
    """
    state = checked_state(state)
    part = optimized_part(state, params)
    return _upcast_tree(params, part, masters_of(state, trainable(part)))


def ema_params(state: Any, params: PyTree) -> PyTree:
    """Reads the moving average of the weights that `track_ema` keeps.

    Args:
        state: An optimizer state, a Flax `TrainState` or an `nnx.Optimizer`.
        params: The stored weights.

    Returns:
        A tree like `params` in float32. A leaf that `track_ema` doesn't see, such as a frozen one,
        is its master or its stored weight.

    Examples:
        >>> weights = jnp.ones(1, jnp.bfloat16)
        >>> omp.ema_params(omp.track_ema(0.99).init(weights), weights)
        Array([1.], dtype=float32)
    """
    state = checked_state(state)
    part = optimized_part(state, params)
    found, weights = in_role(Role.AVERAGE, state), trainable(part)
    if not found:
        unread = ", ".join(undeclared_classes(state, weights))
        raise ValueError(
            "This optimizer keeps no average. Put optax_mp.track_ema(decay) last inside "
            "mixed_precision." + (f" If {unread} holds one, it doesn't say so." if unread else "")
        )
    averages = dict(found)
    if len(averages) < len(found):
        raise ValueError(
            "Several track_emas average the same leaves. Pass the state of the one to read, "
            "such as optax_mp.inner_state(state)[-1], with float32 params from master_params."
        )
    tracked = {path: x for path, x in weights.items() if path in averages}
    checks.same_leaves("the parameters", tracked, "the average", averages, _OTHER_PARAMS)
    # Copies outlive a state that the next step donates.
    copies = {path: jnp.copy(on_device(x)) for path, x in averages.items()}
    return _upcast_tree(params, part, masters_of(state, weights) | copies)


def with_master_params(state: Any, params: PyTree, masters: PyTree) -> tuple[PyTree, Any]:
    """Loads float32 weights into a 16-bit run, with no bit lost wherever there is a master.

    The average of a `track_ema` starts again from them.

    Args:
        state: An optimizer state, a Flax `TrainState` or an `nnx.Optimizer`. It is not changed:
            the result is a new one of the same kind.
        params: The stored weights, which give the dtypes and shardings.
        masters: The new weights, with the paths and shapes of `params`.

    Returns:
        The new `(params, state)`.

    Examples:
        >>> weights = jnp.zeros(1, jnp.bfloat16)
        >>> state = omp.fp32_master(optax.sgd(0.1)).init(weights)
        >>> weights, state = omp.with_master_params(state, weights, jnp.array([1.001]))
        >>> print(weights, omp.master_params(state, weights))
        [1] [1.001]
    """
    optimizer_state = checked_state(state)
    part = optimized_part(optimizer_state, params)
    weights = trainable(part)
    given = trainable(optimized_part(optimizer_state, masters))
    remedy = "Give one float32 array for each floating parameter, in its shape."
    checks.same_leaves("masters", given, "params", weights, remedy)
    kept = _kept(optimizer_state, weights)
    new_weights, new_kept = {}, {}
    for path, weight in weights.items():
        master = copied_to(
            upcast(given[path]).astype(compute_dtype(weight.dtype)), weight, cast=False
        )
        if is_low_precision(weight):
            master, new_kept[path] = keeping(kept.get(path)).write(master, weight.dtype)
        new_weights[path] = master.astype(weight.dtype)

    def loaded(held: StateArray) -> Any:
        values: Any = {Role.MASTER: new_kept, Role.AVERAGE: given}.get(held.role)
        return None if values is None else copied_to(values[held.owner], held.arrays)

    params = with_optimized_part(params, part, replace(part, new_weights))
    state = search.map_records(lambda record: with_arrays(record, loaded), state)
    if hasattr(state, "params") and hasattr(state, "replace"):  # a TrainState holds them too
        state = state.replace(params=params)
    return params, state


def cast(tree: PyTree, dtype: jax.typing.DTypeLike, *, keep: checks.Keep = None) -> PyTree:
    """Casts the floating arrays of `tree` to `dtype`.

    Args:
        tree: Any tree. Integer, boolean and complex arrays stay as they are, and so do Python
            floats, which are settings such as a dropout rate.
        dtype: A floating dtype.
        keep: The paths to leave alone: one or more regular expressions that are searched in the
            path, or a function of the path. An expression that matches nothing is refused.

    Returns:
        A tree like `tree`.

    Examples:
        >>> tree = {"dense": jnp.ones(2), "norm": jnp.ones(2)}
        >>> print(*(x.dtype for x in omp.cast(tree, jnp.bfloat16, keep="norm").values()))
        bfloat16 float32
    """
    target = checks.float_dtype("dtype", dtype)
    kept = checks.kept_paths(keep, list(by_path(tree)))

    def convert(path: str, leaf: Any) -> Any:
        floating = is_inexact(leaf) and leaf.dtype.kind != "c"
        if path in kept or not floating:
            return leaf
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf.update(dtype=target)
        result = jnp.asarray(leaf, target)
        # A GPU's compiler would let whoever upcasts it again, such as `apply_updates`, read the
        # value from before the cast.
        rounds = is_traced(result) and target.itemsize < leaf.dtype.itemsize
        return jax.lax.optimization_barrier(result) if rounds else result

    return map_named(convert, tree)


def without_masters(tx: optax.GradientTransformation, state: PyTree, params: PyTree) -> PyTree:
    """By path, the 16-bit weights that `tx` has no master for, and is not known to freeze."""
    narrow = {p: x for p, x in by_path(params).items() if is_inexact(x) and is_low_precision(x)}
    return {
        path: narrow[path]
        for path, route in (routes.of_optimizer(tx.update, state, params) if narrow else {}).items()
        if path in narrow
        and not any(stage.has_masters for stage in route)
        and not (route and route[-1].freezes)
    }


def cast_and_init(
    tx: optax.GradientTransformation,
    weights: PyTree,
    dtype: jax.typing.DTypeLike,
    *,
    keep: checks.Keep = None,
) -> tuple[PyTree, Any]:
    """Starts a 16-bit run: casts the weights, and starts their masters from the uncast ones.

    `cast` and then `init` would start the masters from the rounded weights, and lose the low bits
    of a pretrained model. It works under `jit`, and on sharded weights.

    Args:
        tx: The optimizer, with `mixed_precision` or `fp32_master` in it if `dtype` has 16 bits.
        weights: Any tree of weights, or an NNX model. It is left as it is.
        dtype: The dtype to store the weights in.
        keep: The paths to leave in their own dtype: one or more regular expressions that are
            searched in the path, or a function of the path.

    Returns:
        `(params, state)`. For an NNX model, a copy with its `nnx.Param`s cast, and an
        `nnx.Optimizer` for those.

    Examples:
        >>> tx = omp.mixed_precision(optax.sgd(0.1))
        >>> params, state = omp.cast_and_init(tx, jnp.array([1.001]), jnp.bfloat16)
        >>> print(params, omp.master_params(state, params))
        [1] [1.001]
    """
    checks.transformation("tx", tx)
    if equinox.has_float_settings(weights):
        eqx = equinox.imported()
        arrays, settings = eqx.partition(weights, lambda x: hasattr(x, "dtype"))
        params, state = cast_and_init(tx, arrays, dtype, keep=keep)
        return eqx.combine(params, settings), state
    model, flax = None, nnx.imported()
    if nnx.is_object(weights):
        graph, weights, others = flax.split(weights, flax.Param, ...)
        model = flax.merge(graph, weights, jax.tree.map(jnp.copy, others), copy=True)
    params = cast(weights, dtype, keep=keep)
    with starting.cast_from(trainable(weights)):
        if model is None:
            state = tx.init(params)
        else:
            flax.update(model, params)
            state = flax.Optimizer(model, tx, wrt=flax.Param)
    checks.has_masters("this optimizer", without_masters(tx, checked_state(state), params))
    params, state = with_master_params(state, params, weights)
    if model is None:
        return params, state
    flax.update(model, params)
    return model, state
