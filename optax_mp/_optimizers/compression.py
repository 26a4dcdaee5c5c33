"""bfloat16 state for any optimizer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_mp._core import checks, search
from optax_mp._core.checks import Keep
from optax_mp._core.trees import PyTree, by_path, map_named, mirror, path_id
from optax_mp._core.updates import as_updates, trainable, wide_leaves
from optax_mp._numerics import rounding
from optax_mp._numerics.noise import noise_like, salt


class CompressedState(NamedTuple):
    """The state of `compress_state`."""

    compression_count: jax.Array
    inner_state: PyTree


def _is_compressed(x: Any) -> bool:
    return getattr(x, "dtype", None) == jnp.bfloat16


def expanded(inner_state: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.astype(jnp.float32) if _is_compressed(x) else x, inner_state)


def _dependent(jaxpr: Any, inputs: list[bool]) -> list[bool]:
    """For each result, whether it is computed from an input that is marked."""
    marked = {id(var) for var, mark in zip(jaxpr.invars, inputs) if mark}
    for equation in jaxpr.eqns:
        marks = [id(var) in marked for var in equation.invars]
        results = [any(marks)] * len(equation.outvars)
        if equation.primitive.name == "jit":
            results = _dependent(equation.params["jaxpr"].jaxpr, marks)
        marked |= {id(var) for var, mark in zip(equation.outvars, results) if mark}
    return [id(var) in marked for var in jaxpr.outvars]


def _copies_of_weights(init: Callable[[PyTree], PyTree], params: PyTree) -> set[str]:
    """The paths in the state whose first value depends on the weights."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
    traced, state = jax.make_jaxpr(init, return_shape=True)(shapes)
    marks = _dependent(traced.jaxpr, [True] * len(traced.jaxpr.invars))
    marked = jax.tree.unflatten(jax.tree.structure(state), marks)
    return {path for path, mark in by_path(marked).items() if mark}


@jax.jit
def _rounded(x: jax.Array, key: jax.Array) -> jax.Array:
    return rounding.stochastic(x.astype(jnp.float32), jnp.dtype(jnp.bfloat16), noise_like(x, key))


def compress_state(
    inner: optax.GradientTransformation, *, keep: Keep = None
) -> optax.GradientTransformationExtraArgs:
    """Stores the state of any optimizer in bfloat16, rounded stochastically. It still sees float32.

    The arrays that are shaped like a parameter are compressed, but for those whose first value
    depends on the weights: they are copies of the weights, whose steps bfloat16 would lose.

    Args:
        inner: The optimizer. This goes inside `mixed_precision`, not around it.
        keep: Paths in the state of `inner` to leave in float32, given as in `cast`.

    Examples:
        >>> tx = omp.compress_state(optax.scale_by_adam(), keep="nu")
        >>> adam = tx.init(jnp.ones(3)).inner_state
        >>> print(adam.mu.dtype, adam.nu.dtype)
        bfloat16 float32
    """
    inner = checks.transformation("inner", inner)

    def wide(tree: PyTree) -> PyTree:
        return mirror(tree, wide_leaves(tree))

    def init(params: PyTree) -> CompressedState:
        state = inner.init(wide(params))
        if any(hasattr(link, "masters") for _, link in search.walk(state)):
            raise ValueError(
                "The optimizer inside compress_state keeps masters, and would see float32 weights "
                "only. Turn it round: mixed_precision(compress_state(...))."
            )
        shapes = {x.shape for x in trainable(params).values()} - {()}
        kept = checks.kept_paths(keep, list(by_path(state)))
        kept |= _copies_of_weights(inner.init, wide(params))

        def stored(path: str, x: Any) -> Any:
            suits = getattr(x, "dtype", None) == jnp.float32 and x.shape in shapes
            return x.astype(jnp.bfloat16) if suits and path not in kept else x

        return CompressedState(jnp.zeros((), jnp.int32), map_named(stored, state))

    def update(
        grads: PyTree, state: CompressedState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, CompressedState]:
        checks.state_type("compress_state", state, CompressedState)
        compressed = {path for path, x in by_path(state.inner_state).items() if _is_compressed(x)}
        like = grads if params is None else params
        updates, new = inner.update(
            mirror(like, wide_leaves(grads)), expanded(state.inner_state), wide(params), **extra
        )
        count = optax.safe_increment(state.compression_count)

        def stored(path: str, x: Any) -> Any:
            return _rounded(x, salt(count, path_id(path))) if path in compressed else x

        return as_updates(like, trainable(updates)), CompressedState(count, map_named(stored, new))

    return optax.GradientTransformationExtraArgs(init, update)
