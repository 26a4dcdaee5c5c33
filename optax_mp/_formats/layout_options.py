"""From Adam's arguments to the layout of its moments."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_mp._core import checks, stacks
from optax_mp._core.dtypes import compute_dtype
from optax_mp._core.stacks import Axes, StackedSpec
from optax_mp._core.trees import PyTree
from optax_mp._core.updates import trainable
from optax_mp._formats.layout import PACKED, Layout
from optax_mp._formats.moments import MomentsSpec, chosen

_PACK_BELOW = 8192
_ALIGNMENT = 64


class LayoutOptions(NamedTuple):
    """The checked arguments that, with a tree, decide a layout."""

    moments: str
    pack_below: float
    alignment: int
    stacked: Mapping[str, Axes]

    @classmethod
    def checked(
        cls,
        moments: MomentsSpec,
        mu_dtype: Any,
        pack_below: float | None,
        alignment: int | None,
        stacked: StackedSpec,
    ) -> "LayoutOptions":
        storage = chosen(moments, mu_dtype)
        below = checks.static("pack_below", pack_below, _PACK_BELOW)
        step = checks.count("alignment", checks.static("alignment", alignment, _ALIGNMENT))
        if step % (itemsize := storage.for_small_leaves.dtypes[0].itemsize):
            raise ValueError(
                f"alignment is in bytes, and must be a multiple of {itemsize}, but got {step}."
            )
        return cls(
            storage.name, checks.non_negative("pack_below", below), step, stacks.checked(stacked)
        )

    def of(self, leaves: Mapping[str, Any]) -> Layout:
        packed = [
            path
            for path, x in leaves.items()
            if x.size < self.pack_below and compute_dtype(x.dtype) == np.float32
        ]
        if PACKED in leaves and PACKED not in packed:
            raise ValueError(
                f"Adam's state keeps the name {PACKED!r} for itself. Rename that leaf."
            )
        axes = stacks.axes_of(self.stacked, {path: x.shape for path, x in leaves.items()})
        return Layout(leaves, packed, self.moments, self.alignment, axes)


def layout(
    params: PyTree,
    *,
    moments: MomentsSpec = "float32",
    mu_dtype: jax.typing.DTypeLike | None = None,
    pack_below: float | None = None,
    alignment: int | None = None,
    stacked: StackedSpec = None,
) -> Layout:
    """Describes the state that `scale_by_adam` and `adamw` keep with the same arguments.

    Args:
        params: Arrays, or the result of `jax.eval_shape`.
        moments: How the moments are stored: "float32", "bfloat16", "int8", "int8_columns" or
            "factored".
        mu_dtype: bfloat16 or float16, if the first moment alone has 16 bits.
        pack_below: The moments of leaves with fewer elements than this share two flat arrays. The
            others keep arrays of their own, which shard with their weights. None is 8192;
            `math.inf` packs all.
        alignment: Each packed leaf starts at a multiple of this many bytes. None is 64.
        stacked: For "factored": maps a regular expression to the axes that are layers or experts,
            as a number of leading ones or a tuple. Leading ones are found without it.

    Returns:
        A `Layout`, which maps each leaf's path to its `offset`, `size` and `shape`, and prints as a
        table. The offset is None for a leaf that isn't packed.

    Examples:
        >>> places = omp.layout({"a": jnp.zeros(3), "b": jnp.zeros((2, 5))})
        >>> places["b"].offset, places["b"].size, places.stats()["momentum_bytes"]
        (16, 10, 128)
    """
    options = LayoutOptions.checked(moments, mu_dtype, pack_below, alignment, stacked)
    return options.of(trainable(params))
