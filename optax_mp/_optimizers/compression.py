"""bfloat16 state for any optimizer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_mp._chains import following, protocol
from optax_mp._chains.protocol import Result, Step
from optax_mp._core import checks, probe
from optax_mp._core.checks import Keep
from optax_mp._core.state_arrays import Kind, of_kind
from optax_mp._core.trees import PyTree, by_path, map_named, mirror, path_id, replace
from optax_mp._core.updates import as_updates, select, trainable, upcast_leaves
from optax_mp._numerics import rounding
from optax_mp._numerics.noise import Rounding, noise_like, salt
from optax_mp._optimizers import compressible


class CompressedState(NamedTuple):
    """The state of `compress_state`."""

    compression_count: jax.Array
    inner_state: PyTree

    def kind(self) -> Kind:
        return Kind.COMPRESSION

    def expanded(self) -> "CompressedState":
        def expanded_leaf(x: Any) -> Any:
            return x.astype(jnp.float32) if _is_bfloat16(x) else x

        return self._replace(inner_state=jax.tree.map(expanded_leaf, self.inner_state))


def _is_bfloat16(x: Any) -> bool:
    return getattr(x, "dtype", None) == jnp.bfloat16


@jax.jit
def _rounded(x: jax.Array, key: jax.Array) -> jax.Array:
    return rounding.stochastic(
        x.astype(jnp.float32), jnp.dtype(jnp.bfloat16), noise_like(x, key, Rounding.FIRST_MOMENT)
    )


def compress_state(
    inner: optax.GradientTransformation, *, keep: Keep = None
) -> optax.GradientTransformationExtraArgs:
    """Stores the state of any optimizer in bfloat16, rounded stochastically. It still sees float32.

    It compresses the moments: the running statistics that are shaped like a parameter. Copies of
    the weights or of the gradient, arrays that are subtracted from each other, and preconditioners
    stay in float32.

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
    # By the state's outline, to spare an eager loop: the paths that arrive compressed, and those
    # that leave so. A saved state may have compressed more than `init` does today.
    known: dict[tuple, tuple[set[str], set[str]]] = {}

    def in_float32(tree: PyTree) -> PyTree:
        return mirror(tree, upcast_leaves(tree))

    def moments_of(state: PyTree, weights: PyTree) -> set[str]:
        """The paths to compress, in a state that `inner` has made for these float32 weights."""
        kept = checks.kept_paths(keep, list(by_path(state)))
        return compressible.moments(inner, weights, state) - kept

    def init(params: PyTree) -> CompressedState:
        weights = in_float32(params)
        state = inner.init(weights)
        if of_kind(state, Kind.MASTERS):
            raise ValueError(
                "The optimizer inside compress_state keeps masters, and would see float32 weights "
                "only. Turn it round: mixed_precision(compress_state(...))."
            )
        arrays = by_path(state)
        compressed = {p: arrays[p].astype(jnp.bfloat16) for p in moments_of(state, weights)}
        return CompressedState(jnp.zeros((), jnp.int32), replace(state, compressed))

    def update(step: Step) -> Result:
        grads, state, params, extra, counts, norms, _ = step
        checks.state_type("compress_state", state, CompressedState)
        checks.has_masters("compress_state", params)
        like = grads if params is None else params
        weights, arrays = in_float32(like), by_path(state.inner_state)
        outline = tuple((p, x.shape, x.dtype) for p, x in arrays.items() if hasattr(x, "dtype"))
        is_new = outline not in known
        if is_new:
            # What `inner` itself keeps in bfloat16 stays as it is.
            own = probe.state_shapes(inner.init, weights)
            rounded = {
                p for p, x in arrays.items() if _is_bfloat16(x) and not _is_bfloat16(own.get(p))
            }
        else:
            rounded, compressed = known[outline]
        old = replace(state.inner_state, {p: arrays[p].astype(jnp.float32) for p in rounded})
        if is_new:
            compressed = rounded & moments_of(old, weights)
            compressible.refuse_sensitive(inner, weights, old, compressed, extra)
            known[outline] = rounded, compressed
        # The selection comes after the rounding, so `inner` steps as if each step counted.
        upcast = Step(
            mirror(like, upcast_leaves(grads)), old, in_float32(params), extra, None, norms
        )
        updates, new, _ = protocol.run(inner.update, upcast)
        count = optax.safe_increment(state.compression_count)

        def stored(path: str, x: Any) -> Any:
            return _rounded(x, salt(count, path_id(path))) if path in compressed else x

        new = CompressedState(count, map_named(stored, new))
        return Result(as_updates(like, trainable(updates)), select(counts, new, state))

    return following.optimizer(init, update)
