"""All that the package uses of JAX's private interface to cuDNN."""

import importlib
from typing import Any

import jax

# Before these, JAX scales the keys' offsets by the number of query heads. Later ones are untested.
_WITH_OFFSETS = (0, 11, 2), (0, 13)


def _module() -> Any:
    return importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")


def is_at_least(capability: str) -> bool:
    """Whether there is a cuDNN, and an NVIDIA GPU of this compute capability or a later one."""
    try:
        return bool(
            _module().check_cudnn_version() and _module().check_compute_capability(capability)
        )
    except (RuntimeError, ImportError, AttributeError):  # no cuDNN, or a JAX that has moved it
        return False


def takes_offsets() -> bool:
    return _WITH_OFFSETS[0] <= jax.__version_info__ < _WITH_OFFSETS[1] and is_at_least("9.0")


def packed_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    sizes: jax.Array,
    offsets: jax.Array,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    local_window_size: tuple[int, int] | None = None,
) -> jax.Array:
    """Calls cuDNN on packed documents.

    Each row has its documents' `sizes` and `offsets`, with one more offset for the end, filled up
    with -1.
    """
    cudnn = _module()
    return cudnn.dot_product_attention(
        query,
        key,
        value,
        q_seqlen=sizes,
        kv_seqlen=sizes,
        q_offsets=offsets,
        kv_offsets=offsets,
        scale=query.shape[-1] ** -0.5 if scale is None else scale,
        mask_type=cudnn.MaskType.PADDING_CAUSAL if is_causal else cudnn.MaskType.PADDING,
        sliding_window_length=local_window_size and local_window_size[0] + 1,
    )
