"""Adam and AdamW, with the moments of small leaves packed into flat arrays."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_mp._core import checks
from optax_mp._core.checks import Number
from optax_mp._core.platforms import fence
from optax_mp._core.sharding import on_auto_axes, placed_like
from optax_mp._core.trees import PyTree, as_updates, multiply, path_id, trainable
from optax_mp._formats import adam_store, codes
from optax_mp._formats.adam_store import PACKED, AdamState, Moments
from optax_mp._formats.layout import LayoutOptions
from optax_mp._numerics.norms import safe_sqrt
from optax_mp._numerics.packing import block_owners, pack, unpack, unstack
from optax_mp._numerics.rounding import salt, straight_through
from optax_mp._optimizers.descent import descend, on_wide_leaves

_LARGEST_ROOT = 1e19  # its square is a finite float32


class _Rates(NamedTuple):
    b1: Any
    b2: Any
    one_minus_b1: Any  # taken in double precision where b1 is a Python float, as optax does
    one_minus_b2: Any


def _average(
    first: jax.Array, second: jax.Array, grad: jax.Array, rates: _Rates
) -> tuple[jax.Array, jax.Array]:
    square = jnp.real(grad * jnp.conj(grad))
    return (
        multiply(grad, rates.one_minus_b1) + multiply(first, rates.b1),
        multiply(square, rates.one_minus_b2) + multiply(second, rates.b2),
    )


@jax.jit
def _advance(
    stored: Moments, grad: jax.Array, rates: _Rates, key: jax.Array | None
) -> tuple[Moments, jax.Array, jax.Array]:
    """The new moments as they are stored, and as floats."""
    if key is None:
        grad = placed_like(grad.astype(stored.first.dtype), stored.first)
        first, second = _average(stored.first, stored.second, grad, rates)
        return Moments(first, second, None), first, second

    def in_8_bits(stored: Moments, grad: jax.Array, rates: _Rates, key: jax.Array) -> Any:
        # An infinite second moment would take the codes of its whole group with it.
        grad = jnp.where(jnp.isinf(grad), grad, jnp.clip(grad, -_LARGEST_ROOT, _LARGEST_ROOT))
        exact = _average(*stored.decoded(), grad, rates)
        stored = Moments(*codes.encode_moments(*exact, key))
        # Stepping by the codes, not by the exact moments, keeps those out of memory.
        return stored, *map(straight_through, exact, stored.decoded())

    like = (stored, stored.first, stored.first)
    return on_auto_axes(in_8_bits, stored, grad.astype(jnp.float32), rates, key, like=like)


@jax.jit
def _direction(first: jax.Array, second: jax.Array, gains: jax.Array, eps: Number) -> jax.Array:
    """`gains` holds the two bias corrections along its last axis."""
    root = safe_sqrt(multiply(second, gains[..., 1])) + jnp.asarray(eps, second.dtype)
    return multiply(first, gains[..., 0]) / jnp.where(root == 0, 1, root).astype(first.dtype)


def scale_by_adam(
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    *,
    moments: str = "float32",
    pack_below: float | None = None,
    alignment: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam's direction `m̂ / (sqrt(v̂) + eps)` (Kingma and Ba, 2015), for gradients of any dtype.

    Args:
        b1: The decay of the first moment.
        b2: The decay of the second moment.
        eps: Added to the root of the second moment.
        moments: "float32", or "int8" for about a quarter of the memory.
        pack_below: Leaves with fewer elements share two flat arrays. The others keep arrays of
            their own, which shard with their weights. None is 8192; `math.inf` packs all.
        alignment: Each packed leaf starts at a multiple of this many bytes. None is 64.

    Example:
        >>> tx = omp.scale_by_adam()
        >>> grads = jnp.array([1e-4, -300], jnp.float16)
        >>> print(tx.update(grads, tx.init(grads))[0].round(3))
        [ 1. -1.]
    """
    b1, b2 = checks.decay_rate("b1", b1), checks.decay_rate("b2", b2)
    eps = checks.non_negative("eps", checks.full_precision("eps", eps))
    packing = LayoutOptions.checked(moments, pack_below, alignment)

    def init(params: PyTree) -> AdamState:
        return adam_store.fresh(params, packing.of(trainable(params)))

    def update(
        grads: PyTree, state: AdamState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, AdamState]:
        checks.state_type("scale_by_adam", state, AdamState)
        leaves = trainable(grads)
        weights = leaves if params is None else trainable(params)
        checks.gradients_fit(leaves, weights)
        places = packing.of(weights)
        stored, joined_at = adam_store.read(state, places)
        count, rates = optax.safe_increment(state.count), _Rates(b1, b2, 1 - b1, 1 - b2)
        ages = (count - joined_at).astype(float)
        gains = jnp.stack([1 / (1 - jnp.asarray(b, float) ** ages) for b in (b1, b2)], axis=-1)

        def step(path: str, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
            key = None if stored[path].grid is None else salt(count, path_id(path))
            stored[path], first, second = _advance(stored[path], grad, rates, key)
            return first, second

        is_own = np.array([slot.offset is None for slot in places.values()], bool)
        updates = {
            path: _direction(*step(path, leaves[path]), gain, eps)
            for path, gain in zip(itertools.compress(places, is_own), unstack(gains[is_own]))
        }
        if places.packed:
            small = [leaves[path] for path in places.packed]
            flat = pack(small, places.block, np.dtype(np.float32))
            owners = block_owners([x.size for x in small], places.block)
            # Unfenced, the powers would be taken for each block, not for each leaf.
            by_block = fence(gains[~is_own], count)[owners]
            direction = _direction(*step(PACKED, flat), by_block.repeat(places.block, 0), eps)
            updates.update(zip(places.packed, unpack(direction, small, places.block)))
        state = adam_store.write(state._replace(count=count), places, stored, joined_at)
        return as_updates(grads, updates, params), state

    return optax.GradientTransformationExtraArgs(init, update)


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    *,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any = None,
    moments: str = "float32",
    pack_below: float | None = None,
    alignment: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

    The update is `-learning_rate * (adam + weight_decay * weights)`, as in `optax.adamw`. The
    arguments not listed here are those of `scale_by_adam`.

    Args:
        learning_rate: A number or a schedule.
        weight_decay: A number or a schedule.
        mask: A tree of booleans like the parameters, or a function that returns one. Only the
            leaves marked True decay.

    Example:
        >>> tx, weights = omp.adamw(0.1, weight_decay=0.5), jnp.array([2.0])
        >>> print(tx.update(jnp.array([7.0]), tx.init(weights), weights)[0].round(3))
        [-0.2]
    """
    adam = scale_by_adam(b1, b2, eps, moments=moments, pack_below=pack_below, alignment=alignment)
    return on_wide_leaves("adamw", descend(adam, learning_rate, weight_decay, mask))
