"""cuDNN's attention, with the arguments of `jax.nn.dot_product_attention`.

It takes odd lengths, and runs under `vmap`, neither of which JAX's own call does with a mask.
"""

from typing import Any

import jax
import jax.numpy as jnp

from optax_mp._programs import jaxprs


@jax.custom_batching.custom_vmap
def _batched(*arrays: jax.Array) -> tuple[jax.Array, ...]:
    """The arrays, unchanged.

    Under `vmap` each comes out mapped along axis 0, as JAX's rule for cuDNN assumes.
    """
    return arrays


@_batched.def_vmap
def _batch_all(size: int, are_mapped: list[bool], *arrays: jax.Array) -> tuple[Any, Any]:
    mapped = (x if y else jnp.broadcast_to(x, (size, *x.shape)) for x, y in zip(arrays, are_mapped))
    return _batched(*mapped), (True,) * len(arrays)


@jax.custom_vjp
def _batched_alike(*arrays: jax.Array) -> tuple[jax.Array, ...]:
    """`_batched`, which has no reverse derivative, for the arrays and for their cotangents."""
    return _batched(*arrays)


_batched_alike.defvjp(
    lambda *arrays: (_batched(*arrays), _batched(*arrays)[0]),
    lambda first, cotangents: tuple(
        _batched(first, x)[1] if x.dtype != jax.dtypes.float0 else None for x in cotangents
    ),
)


def _padded(x: jax.Array, axis: int, fill: Any = 0) -> jax.Array:
    """Pads the tokens to an even length, which cuDNN's derivative needs."""
    widths = [(0, x.shape[axis] % 2 * (index == axis)) for index in range(x.ndim)]
    return jnp.pad(x, widths, constant_values=fill) if x.shape[axis] % 2 else x


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    mask: jax.Array | None = None,
    bias: jax.Array | None = None,
    lengths: jax.Array | None = None,
    **options: Any,
) -> jax.Array:
    """Calls cuDNN. `lengths` counts each row's visible keys, and goes with no mask and no bias."""
    (batch, queries, heads, _), keys = query.shape, key.shape[1]
    if lengths is not None:
        # cuDNN owes nothing to the gradients of the keys beyond, so those are dropped here.
        is_visible = (jnp.arange(keys)[None] < lengths[:, None])[:, :, None, None]
        key, value = (jnp.where(is_visible, x, 0) for x in (key, value))
    if keys % 2 and mask is None and lengths is None:
        # The key that is added must be hidden, unless it lies in every query's future anyway.
        if bias is not None:
            mask = jnp.ones((1, 1, 1, 1), bool)
        elif not (options.get("is_causal") and queries <= keys):
            lengths = jnp.full(batch, keys, jnp.int32)

    arrays: dict[str, Any] = {
        "query": _padded(query, 1),
        "key": _padded(key, 1),
        "value": _padded(value, 1),
    }
    is_mapped = jaxprs.is_under_vmap()
    for name, x in {"mask": mask, "bias": bias}.items():
        if x is not None:
            leading = (batch, heads) if is_mapped else x.shape[:2]
            whole = jnp.broadcast_to(x, (*leading, queries, keys))
            # The query that is added is dropped. It sees every key, so that it is no NaN.
            arrays[name] = _padded(_padded(whole, 3), 2, fill=name == "mask")
    if lengths is not None:
        arrays["query_seq_lengths"] = jnp.full_like(lengths, queries)
        arrays["key_value_seq_lengths"] = lengths
    if is_mapped:
        arrays = dict(zip(arrays, _batched_alike(*arrays.values())))
    try:
        mixed = jax.nn.dot_product_attention(**arrays, **options, implementation="cudnn")
    except RuntimeError as error:
        error.add_note("attention='cudnn' needs an NVIDIA GPU. 'auto' runs anywhere.")
        raise
    return (_batched_alike(mixed)[0] if is_mapped else mixed)[:, :queries]
