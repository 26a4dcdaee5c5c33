"""Where each leaf's Adam moments lie."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from optax_mp._core import checks
from optax_mp._core.tables import PathReport, Table, shape_text
from optax_mp._core.trees import PyTree, real_dtype, trainable, wide_dtype
from optax_mp._formats import codes
from optax_mp._numerics.packing import offsets

MOMENTS = ("float32", "int8")
_PACK_BELOW = 8192
_ALIGNMENT = 64


class Slot(NamedTuple):
    """One leaf's place, in elements. `offset` is None if the leaf has arrays of its own."""

    offset: int | None
    size: int
    shape: tuple[int, ...]
    dtype: np.dtype


class Layout(PathReport[Slot]):
    """A mapping from each leaf's path to its `Slot`. `layout` makes one."""

    def __init__(
        self, leaves: Mapping[str, Any], packed: list[str], moments: str, alignment: int
    ) -> None:
        self.moments, self.alignment, self.packed = moments, alignment, packed
        self.block = alignment if moments == "int8" else alignment // 4
        *starts, self.packed_size = offsets([leaves[path].size for path in packed], self.block)
        start_of = dict(zip(packed, starts))
        slots = {
            path: Slot(start_of.get(path), x.size, x.shape, wide_dtype(x.dtype))
            for path, x in leaves.items()
        }
        super().__init__(slots)

    @property
    def fingerprint(self) -> str:
        """A name that changes with any path, shape or offset."""
        text = ";".join(f"{p}:{shape_text(s.shape)}:{s.offset}" for p, s in self.items())
        return f"{self.moments}_{self.alignment}_{hashlib.sha256(text.encode()).hexdigest()[:16]}"

    def quantized(self, dtype: np.dtype) -> bool:
        """float64 and complex leaves are never cut to 8 bits."""
        return self.moments == "int8" and dtype == np.float32

    def stats(self) -> dict[str, Any]:
        """Counts of leaves and elements, and the bytes of the moments as allocated."""
        arrays = [(s.shape, s.dtype) for s in self.values() if s.offset is None]
        arrays.append(((self.packed_size,), np.dtype(np.float32)))
        first = second = 0
        for shape, dtype in arrays:
            size = math.prod(shape)
            if self.quantized(dtype):
                each = size + 4 * math.prod(codes.groups_shape(shape))
                first, second = first + each, second + each
            else:
                first += size * dtype.itemsize
                second += size * real_dtype(dtype).itemsize
        unused = self.packed_size - sum(self[path].size for path in self.packed)
        padding = 2 * unused * self.alignment // self.block
        return {
            "leaves": len(self),
            "elements": sum(slot.size for slot in self.values()),
            "momentum_bytes": first,
            "variance_bytes": second,
            "padding_bytes": padding,
            "utilization": 1 - padding / (first + second) if first else 1.0,
        }

    def _table(self) -> Table:
        rows = [
            (
                path,
                shape_text(s.shape),
                f"{s.size:,}",
                "own" if s.offset is None else f"{s.offset:,}",
            )
            for path, s in self.items()
        ]
        stats = self.stats()
        summary = (
            f"{len(self):,} leaves ({len(self.packed):,} packed), {stats['elements']:,} elements, "
            f"{stats['momentum_bytes'] + stats['variance_bytes']:,} bytes, "
            f"{stats['utilization']:.1%} used"
        )
        return Table(
            f"Adam moments, {self.moments}", ("leaf", "shape", "size", "offset"), rows, summary
        )


class LayoutOptions(NamedTuple):
    """The checked arguments that, with a tree, decide a layout."""

    moments: str
    pack_below: float
    alignment: int

    @classmethod
    def checked(
        cls, moments: str, pack_below: float | None, alignment: int | None
    ) -> "LayoutOptions":
        moments = checks.choice("moments", moments, MOMENTS)
        below = checks.static("pack_below", pack_below, _PACK_BELOW)
        step = checks.count("alignment", checks.static("alignment", alignment, _ALIGNMENT))
        if moments == "float32" and step % 4:
            raise ValueError(f"alignment is in bytes, and must be a multiple of 4, but got {step}.")
        return cls(moments, checks.non_negative("pack_below", below), step)

    def of(self, leaves: Mapping[str, Any]) -> Layout:
        packed = [
            path
            for path, x in leaves.items()
            if x.size < self.pack_below and wide_dtype(x.dtype) == np.float32
        ]
        return Layout(leaves, packed, self.moments, self.alignment)


def layout(
    params: PyTree,
    *,
    moments: str = "float32",
    pack_below: float | None = None,
    alignment: int | None = None,
) -> Layout:
    """Describes the state that `scale_by_adam` and `adamw` keep with the same arguments.

    Args:
        params: Arrays, or the result of `jax.eval_shape`.
        moments: As in `scale_by_adam`.
        pack_below: As in `scale_by_adam`.
        alignment: As in `scale_by_adam`.

    Example:
        >>> places = omp.layout({"a": jnp.zeros(3), "b": jnp.zeros((2, 5))})
        >>> places["b"].offset, places["b"].size, places.stats()["momentum_bytes"]
        (16, 10, 128)
    """
    return LayoutOptions.checked(moments, pack_below, alignment).of(trainable(params))
