"""What `attention=` names, and the conditions under which each kernel takes an attention."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from optax_mp._attention import layouts
from optax_mp._attention.frames import Frame
from optax_mp._attention.terms import Terms
from optax_mp._core import platforms
from optax_mp._core.dtypes import SIXTEEN_BITS
from optax_mp._fusion import cudnn_internals, meshes
from optax_mp._fusion.meshes import Split
from optax_mp._programs import costs, precision
from optax_mp._programs.graph import Node

_LEAST_TOKENS = 16
_MOST_ROWS = 2**16 - 1  # a kernel's grid has a block for each


class Kernel(NamedTuple):
    """The user's `function`, or else cuDNN. With "auto" it `is_optional`."""

    function: Callable | None = None
    is_optional: bool = False


def checked(attention: Callable | str | None) -> Kernel | None:
    if attention is None:
        return None
    if callable(attention):
        return Kernel(attention)
    if isinstance(attention, str) and attention in ("auto", "cudnn"):
        return Kernel(is_optional=attention == "auto")
    raise ValueError(
        "attention must be None, 'auto', 'cudnn' or a function like jax.nn.dot_product_attention, "
        f"but got {attention!r}."
    )


def here(kernel: Kernel | None, inputs: Any) -> Kernel | None:
    """The kernel for this trace. For "auto" that is None, unless the trace is for a GPU."""
    is_off = kernel and kernel.is_optional and platforms.traced_for(inputs) != "gpu"
    return None if is_off else kernel


def label(scores: Node) -> str:
    """Tells an attention from the others, in the same way in each trace."""
    return f"{'/'.join(scores.site.scopes)} at {scores.source_line}"


def dtype_of(frame: Frame) -> Any:
    """The kernel's dtype: that of the autocast around it, unless the model has chosen one."""
    own, downcast_to = frame.operands[0].value.dtype, precision.downcast_to.value
    return downcast_to if downcast_to is not None and own == jnp.float32 else own


def is_kept(scores: Node, value_matmul: Node) -> bool:
    is_open = all(
        precision.KEPT_SCOPE not in x.site.scopes and precision.has_open_precision(x.equation)
        for x in (scores, value_matmul)
    )
    return not is_open or label(scores) in precision.kept_attentions.value


def band_arguments(frame: Frame, own: Terms) -> dict[str, Any]:
    right, left = -own.band.first, own.band.last
    found: dict[str, Any] = {} if right else {"is_causal": True}
    if left < frame.queries.size - 1 or 0 < right < frame.keys.size - 1:
        found["local_window_size"] = left, right
    return found


def _head_size(frame: Frame, index: int) -> int:
    return math.prod(layouts.sizes(frame.operands[index].features))


def _rows(frame: Frame) -> int:
    return math.prod(layouts.sizes(frame.batch[:-1]))


def split_of(frame: Frame) -> Split | None:
    query, layout = frame.operands[0]
    typed: dict[str, str] = {}
    for factors, names in zip(layout, query.aval.sharding.spec):
        of_heads = any(x.holds(y) for x in factors[:1] for y in (frame.batch[-1], *frame.groups))
        for name in (names,) if isinstance(names, str) else names or ():
            typed[name] = "heads" if of_heads else "batch"
    return meshes.split_of(costs.mesh_of(query), _rows(frame), frame.batch[-1].size, typed)


def _not_known_to_work(frame: Frame) -> str | None:
    """Why "auto" leaves an attention in XLA, if it does.

    With "cudnn", JAX's own checks have the last word.
    """
    size = _head_size(frame, 1)
    if not cudnn_internals.is_at_least("8.0"):
        return "there is no cuDNN, or the GPU is older than an Ampere"
    is_a_hopper = cudnn_internals.is_at_least("9.0") and not cudnn_internals.is_at_least("10.0")
    if size % 8 or size > (256 if is_a_hopper else 128):
        return f"cuDNN takes no heads of size {size} on this GPU"
    if min(frame.queries.size, frame.keys.size) < _LEAST_TOKENS or _rows(frame) > _MOST_ROWS:
        return "it has too few tokens, or too many rows"
    return None


def _obstacle_to_cudnn(frame: Frame, own: Terms, is_optional: bool) -> str | None:
    if (dtype := dtype_of(frame)) not in SIXTEEN_BITS:
        if is_optional:
            return f"it computes in {dtype}"
        raise TypeError(
            f"attention='cudnn' needs 16-bit operands, but got {dtype}. Put autocast around "
            "blockwise, or pass it the attention: autocast(loss, attention='cudnn')."
        )
    if band_arguments(frame, own).get("local_window_size", (0, 0))[1]:
        return "cuDNN has no window to the right"
    if split_of(frame) is None:
        return "an axis of the mesh divides neither its batch nor the heads of its keys"
    return _not_known_to_work(frame) if is_optional else None


def obstacle(kernel: Kernel, frame: Frame, own: Terms, matmuls: tuple[Node, Node]) -> str | None:
    """Why the kernel can't take this attention. A function may still decline it when called."""
    if _head_size(frame, 1) != _head_size(frame, 2):
        return "its values have another size than its keys"
    if dtype_of(frame) != frame.operands[0].value.dtype and is_kept(*matmuls):
        return "it is kept in float32"
    return None if kernel.function else _obstacle_to_cudnn(frame, own, kernel.is_optional)
