"""L2 norms that are right over the whole range of the dtype, in one pass.

The squares are summed at three scales at once, and the sum that neither overflowed nor
underflowed is used (Blue, 1978, without the branches).
"""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_mp._core.dtypes import multiply, real_dtype, upcast
from optax_mp._core.platforms import by_platform, in_slices, opaque, reduce_together
from optax_mp._core.sharding import is_on_a_mesh
from optax_mp._numerics.packing import pack, sum_by_owner

# Powers of two: the scale of the small sum, the scale of the large sum, and the least plain sum
# that can have lost nothing of note to underflow.
_EXPONENTS = {4: (-90, 80, -60), 8: (-700, 600, -600)}
_TILE = (16, 16)  # LLVM unrolls a reduction of 16, but not of 32, which takes three times as long
_TILE_SIZE = _TILE[0] * _TILE[1]
_FOLDS = 8
_SMALL = 8192
_SMALL_BLOCK = 64


class Norm(NamedTuple):
    """The norm `root * scale`. `root` is finite if the input is, even where the product isn't."""

    root: jax.Array
    scale: jax.Array

    @property
    def value(self) -> jax.Array:
        return self.root * self.scale


def _squares(x: jax.Array, dtype: np.dtype) -> list[jax.Array]:
    x = (jnp.abs(x) if jnp.iscomplexobj(x) else upcast(x)).astype(dtype)
    small, large, _ = _EXPONENTS[dtype.itemsize]
    # XLA would rewrite (x * c) * (x * c) as (x * x) * (c * c) if it knew c.
    up, down = opaque(dtype.type(2.0**-small)), opaque(dtype.type(2.0**-large))
    return [jnp.square(x * up), jnp.square(x), jnp.square(x * down)]


def _sums(x: jax.Array, dtype: np.dtype, axes: Any = None, keepdims: bool = False) -> jax.Array:
    return jnp.stack([s.sum(axes, keepdims=keepdims) for s in _squares(x, dtype)], axis=-1)


def _tile_sums(tiles: list[jax.Array]) -> list[jax.Array]:
    """The sums over axis 1 of 3. A short axis that is not the last is vectorized, and accurate."""
    return reduce_together(tiles, tiles[0].dtype.type(0), lax.add, 1)


def _tiled_sums(x: jax.Array, dtype: np.dtype) -> jax.Array:
    flat, whole = x.reshape(-1), x.size - x.size % (2 * _TILE_SIZE)
    pairs = flat[:whole].reshape(-1, 2, *_TILE)
    if x.dtype == jnp.float16:
        # Its squares always fit: the plain sum is tiny only if zero, and inf only if x is.
        halves = _tile_sums([jnp.square(pairs[:, i].astype(dtype)) for i in range(2)])
        sums = jnp.full(3, halves[0].sum() + halves[1].sum())
    else:
        sums = jnp.stack([s.sum() for s in _tile_sums(_squares(pairs.reshape(-1, *_TILE), dtype))])
    return sums + _sums(flat[whole:], dtype) if whole < x.size else sums


def _folded_squares(x: jax.Array, dtype: np.dtype, axis: int) -> list[jax.Array]:
    """`_squares`, with the parts of `axis` added up, where it has even ones.

    A GPU's thread sums 16 elements, and spends as many instructions again on passing its sums on.
    """
    if x.shape[axis] % _FOLDS or in_slices.value:
        return _squares(x, dtype)
    parts = jnp.split(upcast(x), _FOLDS, axis)
    return [functools.reduce(lax.add, each) for each in zip(*(_squares(y, dtype) for y in parts))]


def _joint_sums(x: jax.Array, dtype: np.dtype) -> jax.Array:
    squares = _folded_squares(x, dtype, 0)
    return jnp.stack(reduce_together(squares, dtype.type(0), lax.add, *range(x.ndim)))


@functools.partial(jax.jit, static_argnums=1)
def _large_sums(x: jax.Array, dtype: np.dtype) -> jax.Array:
    if is_on_a_mesh(x):  # plain sums shard well, where the tiles' reshape would gather the leaf
        return _sums(x, dtype)
    variants = {"cpu": _tiled_sums, "accelerator": _joint_sums, "tpu": _sums}
    return by_platform(
        x, **{name: functools.partial(fn, dtype=dtype) for name, fn in variants.items()}
    )


def _small_sums(leaves: Sequence[jax.Array], dtype: np.dtype) -> jax.Array:
    """One reduction for all the leaves, which have one dtype, instead of one each."""
    if leaves[0].dtype == jnp.bfloat16:
        # XLA's CPU back end would launch a kernel to upcast each leaf, but not to move its bits.
        bits = [lax.bitcast_convert_type(x, np.uint16) for x in leaves]
        flat = pack(bits, _SMALL_BLOCK, bits[0].dtype).view(jnp.bfloat16)
    else:
        flat = pack(leaves, _SMALL_BLOCK, leaves[0].dtype)
    tiles = flat.reshape(-1, _TILE[0], _SMALL_BLOCK // _TILE[0])
    rows = jnp.stack(_tile_sums(_squares(tiles, dtype)), axis=-1).sum(1)
    return sum_by_owner(rows, [x.size for x in leaves], _SMALL_BLOCK)


def _from_sums(sums: jax.Array) -> Norm:
    small, large, least = (sums.dtype.type(2.0**e) for e in _EXPONENTS[sums.dtype.itemsize])
    low, plain, high = sums[..., 0], sums[..., 1], sums[..., 2]
    tiny, huge = plain < least, jnp.isinf(plain)
    root = jnp.sqrt(jnp.where(tiny, low, jnp.where(huge, high, plain)))
    return Norm(root, jnp.where(tiny, small, jnp.where(huge, large, 1)))


def normalized(x: jax.Array, norm: Norm) -> jax.Array:
    """`x` over its norm. Zero stays zero, with a finite derivative."""
    x, zero = upcast(x), norm.root == 0
    scaled = multiply(x, 1 / norm.scale)
    # The select keeps XLA from joining the two factors, whose product could overflow or underflow.
    return multiply(jnp.where(zero, x, scaled), 1 / jnp.where(zero, 1, norm.root))


def _root_tangent(x: jax.Array, dx: jax.Array, norm: Norm) -> jax.Array:
    """The terms whose sum is the tangent of `norm.root`."""
    return multiply(jnp.real(jnp.conj(normalized(x, norm)) * upcast(dx)), 1 / norm.scale)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def axis_norms(x: jax.Array, axes: tuple[int, ...]) -> Norm:
    """The norms over `axes`, which stay in the shape with length one."""
    return _from_sums(_sums(x, real_dtype(x.dtype), axes, keepdims=True))


@axis_norms.defjvp
def _axis_norms_jvp(axes: tuple[int, ...], primals: Any, tangents: Any) -> tuple[Norm, Norm]:
    norm = axis_norms(*primals, axes)
    root = _root_tangent(primals[0], tangents[0], norm).sum(axes, keepdims=True)
    return norm, Norm(root, jnp.zeros_like(norm.scale))


def _tiled_row_sums(x: jax.Array, dtype: np.dtype) -> jax.Array:
    if x.shape[-1] % _TILE[0]:
        return _sums(x, dtype, -1, keepdims=True)
    tiles = _squares(x.reshape(-1, _TILE[0], x.shape[-1] // _TILE[0]), dtype)
    return jnp.stack([s.sum(-1) for s in _tile_sums(tiles)], -1).reshape(*x.shape[:-1], 1, 3)


def _joint_row_sums(x: jax.Array, dtype: np.dtype) -> jax.Array:
    sums = reduce_together(_folded_squares(x, dtype, -1), dtype.type(0), lax.add, x.ndim - 1)
    return jnp.stack(sums, -1)[..., None, :]


@jax.custom_jvp
def _row_norms(x: jax.Array) -> Norm:
    dtype = real_dtype(x.dtype)
    plain = functools.partial(_sums, dtype=dtype, axes=-1, keepdims=True)
    if is_on_a_mesh(x):
        return _from_sums(plain(x))
    cpu, gpu = (functools.partial(fn, dtype=dtype) for fn in (_tiled_row_sums, _joint_row_sums))
    return _from_sums(by_platform(x, cpu=cpu, accelerator=gpu, tpu=plain))


@_row_norms.defjvp
def _row_norms_jvp(primals: Any, tangents: Any) -> tuple[Norm, Norm]:
    return jax.jvp(lambda x: axis_norms(x, (x.ndim - 1,)), primals, tangents)


@jax.jit
def row_norms(x: jax.Array) -> Norm:
    """`axis_norms` along the last axis, in one pass over a large array."""
    return _row_norms(x)


@jax.custom_jvp
def _leaf_norms(leaves: list[jax.Array]) -> Norm:
    dtype = max((real_dtype(x.dtype) for x in leaves), default=np.dtype(np.float32))
    small: dict[np.dtype, list[int]] = collections.defaultdict(list)
    large: list[int] = []
    for index, x in enumerate(leaves):
        (small[x.dtype] if x.size < _SMALL else large).append(index)
    sums = [_small_sums([leaves[i] for i in alike], dtype) for alike in small.values()]
    sums += [_large_sums(leaves[i], dtype)[None] for i in large]
    if not sums:
        return _from_sums(jnp.zeros((0, 3), dtype))
    order = np.argsort([*itertools.chain(*small.values()), *large])
    return _from_sums(jnp.concatenate(sums)[order])


@_leaf_norms.defjvp
def _leaf_norms_jvp(primals: Any, tangents: Any) -> tuple[Norm, Norm]:
    norms = _leaf_norms(*primals)
    roots = [
        _root_tangent(x, dx, Norm(root, scale)).sum()
        for x, dx, root, scale in zip(*primals, *tangents, *norms)
    ]
    return norms, Norm(jnp.array(roots, norms.root.dtype), jnp.zeros_like(norms.scale))


@jax.jit
def leaf_norms(leaves: list[jax.Array]) -> Norm:
    """Each leaf's norm, as vectors."""
    return _leaf_norms(leaves)


@jax.jit
def total(norms: Norm) -> Norm:
    """The global norm, from the norms of the leaves."""
    scale = jnp.max(norms.scale, initial=2.0 ** _EXPONENTS[norms.scale.dtype.itemsize][0])
    return Norm(axis_norms(norms.root * (norms.scale / scale), (0,)).value[0], scale)


def global_norm(leaves: list[jax.Array]) -> Norm:
    """One norm over all leaves."""
    return total(leaf_norms(leaves))


@jax.custom_jvp
def safe_sqrt(x: jax.Array) -> jax.Array:
    """A square root whose derivative at zero is zero."""
    return jnp.sqrt(x)


@safe_sqrt.defjvp
def _safe_sqrt_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    root = safe_sqrt(*primals)
    return root, tangents[0] * jnp.where(root > 0, 0.5 / jnp.where(root > 0, root, 1), 0)
