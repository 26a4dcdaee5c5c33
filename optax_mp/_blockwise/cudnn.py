"""cuDNN's attention as a kernel. It declines what cuDNN would refuse, in either pass."""

from typing import Any

import jax
import jax.numpy as jnp

from optax_mp._core.dtypes import SIXTEEN_BITS


def _obstacle(query: jax.Array, key: jax.Array, options: dict[str, Any]) -> str | None:
    """JAX checks the size of a head itself, as that depends on the GPU."""
    lengths = query.shape[1], key.shape[1]
    if options.get("local_window_size", (0, 0))[1]:
        return "cuDNN has no window to the right"
    if any(x % 2 for x in lengths):
        return f"cuDNN's derivative needs even lengths, and not {lengths}"
    capability = getattr(jax.local_devices()[0], "compute_capability", None)
    if capability and float(capability) < 8:
        return "cuDNN needs an Ampere GPU or a later one"
    return None


def attention(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> jax.Array:
    if query.dtype not in SIXTEEN_BITS:
        raise TypeError(
            f"attention='cudnn' needs 16-bit operands, but got {query.dtype}. Put autocast around "
            "blockwise: autocast(blockwise(loss, attention='cudnn'))."
        )
    if reason := _obstacle(query, key, options):
        raise NotImplementedError(reason)
    for name in options.keys() & {"mask", "bias"}:
        whole = (*options[name].shape[:2], query.shape[1], key.shape[1])
        options[name] = jnp.broadcast_to(options[name], whole)
    try:
        return jax.nn.dot_product_attention(query, key, value, **options, implementation="cudnn")
    except RuntimeError as error:
        error.add_note("attention='cudnn' needs an NVIDIA GPU. Elsewhere, leave attention= out.")
        raise
