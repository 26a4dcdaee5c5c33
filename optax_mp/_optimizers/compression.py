"""bfloat16 state for any optimizer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_mp._core import checks, dataflow, probe, search
from optax_mp._core.checks import Keep
from optax_mp._core.trees import PyTree, by_path, map_named, mirror, path_id, replace
from optax_mp._core.updates import as_updates, trainable, upcast_leaves
from optax_mp._core.warn import quietly
from optax_mp._numerics import rounding
from optax_mp._numerics.noise import noise_like, salt
from optax_mp._optimizers import compression_warnings


class CompressedState(NamedTuple):
    """The state of `compress_state`."""

    compression_count: jax.Array
    inner_state: PyTree

    def expanded(self) -> "CompressedState":
        def expanded_leaf(x: Any) -> Any:
            return x.astype(jnp.float32) if _is_bfloat16(x) else x

        return self._replace(inner_state=jax.tree.map(expanded_leaf, self.inner_state))


def _is_bfloat16(x: Any) -> bool:
    return getattr(x, "dtype", None) == jnp.bfloat16


def _copies_of_weights(init: Callable[[PyTree], PyTree], params: PyTree) -> set[str]:
    """The paths in the state whose first value depends on the weights."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
    with quietly():  # the real call has given its warnings
        return {path for path, sources in dataflow.trace(init, shapes).results.items() if sources}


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
        keep: The paths in the state of `inner` to leave in float32: one or more regular expressions
            that are searched in the path, or a function of the path.

    Returns:
        An optax gradient transformation, whose state is a `CompressedState`.

    References:
        Zamirai et al., Revisiting BFloat16 Training, 2020: <https://arxiv.org/abs/2010.06192>

    Examples:
        >>> tx = omp.compress_state(optax.scale_by_adam(), keep="nu")
        >>> adam = tx.init(jnp.ones(3)).inner_state
        >>> print(adam.mu.dtype, adam.nu.dtype)
        bfloat16 float32
    """
    inner = checks.transformation("inner", inner)
    compressed_paths: dict[tuple, set[str]] = {}  # by the state's dtypes, to spare an eager loop

    def in_float32(tree: PyTree) -> PyTree:
        return mirror(tree, upcast_leaves(tree))

    def init(params: PyTree) -> CompressedState:
        state = inner.init(in_float32(params))
        if any(hasattr(substate, "masters") for _, substate in search.walk(state)):
            raise ValueError(
                "The optimizer inside compress_state keeps masters, and would see float32 weights "
                "only. Turn it round: mixed_precision(compress_state(...))."
            )
        shapes = {x.shape for x in trainable(params).values()} - {()}
        kept = checks.kept_paths(keep, list(by_path(state)))
        kept |= _copies_of_weights(inner.init, in_float32(params))

        compressed = {
            path: x.astype(jnp.bfloat16)
            for path, x in by_path(state).items()
            if getattr(x, "dtype", None) == jnp.float32 and x.shape in shapes and path not in kept
        }
        compression_warnings.warn_of_chance_shapes(
            inner.init, in_float32(params), state, compressed
        )
        return CompressedState(jnp.zeros((), jnp.int32), replace(state, compressed))

    def update(
        grads: PyTree, state: CompressedState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, CompressedState]:
        checks.state_type("compress_state", state, CompressedState)
        like = grads if params is None else params
        arrays = by_path(state.inner_state)
        outline = tuple((path, x.dtype) for path, x in arrays.items() if hasattr(x, "dtype"))
        is_new = outline not in compressed_paths
        if is_new:
            # What `inner` itself keeps in bfloat16 stays as it is.
            own = probe.state_shapes(inner.init, in_float32(like))
            found = {
                p for p, x in arrays.items() if _is_bfloat16(x) and not _is_bfloat16(own.get(p))
            }
            compressed_paths[outline] = found
        compressed = compressed_paths[outline]
        old = replace(state.inner_state, {p: arrays[p].astype(jnp.float32) for p in compressed})

        def step(old: PyTree) -> tuple[PyTree, PyTree]:
            return inner.update(
                mirror(like, upcast_leaves(grads)), old, in_float32(params), **extra
            )

        if is_new:
            compression_warnings.warn_of_differences(step, old, compressed)
        updates, new = step(old)
        count = optax.safe_increment(state.compression_count)

        def stored(path: str, x: Any) -> Any:
            return _rounded(x, salt(count, path_id(path))) if path in compressed else x

        return as_updates(like, trainable(updates)), CompressedState(count, map_named(stored, new))

    return optax.GradientTransformationExtraArgs(init, update)
