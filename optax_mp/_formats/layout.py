"""Where each leaf's Adam moments lie."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_mp._core import checks
from optax_mp._core.dtypes import compute_dtype
from optax_mp._core.tables import PathReport, Table, shape_text
from optax_mp._core.trees import PyTree
from optax_mp._core.updates import trainable
from optax_mp._formats.moment_format import MomentFormat
from optax_mp._formats.moments import MomentsSpec, chosen, named
from optax_mp._numerics.packing import offsets

PACKED = "<packed>"  # stands for a path, where the flat arrays are treated like one more leaf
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
        self.moments = moments
        self.format = named(moments)
        self.alignment = alignment
        self.packed = packed
        self.block = alignment // self.format_of(PACKED).dtypes[0].itemsize
        *starts, self.packed_size = offsets([leaves[path].size for path in packed], self.block)
        start_of = dict(zip(packed, starts))
        slots = {
            path: Slot(start_of.get(path), x.size, x.shape, compute_dtype(x.dtype))
            for path, x in leaves.items()
        }
        super().__init__(slots)
        self.own = [path for path in leaves if path not in start_of]

    @property
    def fingerprint(self) -> str:
        """A name that changes with any path, shape or offset."""
        text = ";".join(f"{p}:{shape_text(s.shape)}:{s.offset}" for p, s in self.items())
        digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
        return f"{self.moments}_{self.alignment}_{digest[:16]}"

    def format_of(self, path: str) -> MomentFormat:
        """The format of a leaf's moments, or of the flat arrays."""
        if path == PACKED:
            return self.format.for_small_leaves
        storage = self.format.for_dtype(self[path].dtype)
        return storage if storage.suits(self[path].shape) else storage.for_small_leaves

    def quantized(self, dtype: np.dtype) -> bool:
        """Whether the moments of a leaf of `dtype` are quantized."""
        return self.format.for_dtype(dtype).has_scales

    def stats(self) -> dict[str, Any]:
        """`leaves`, `elements`, `momentum_bytes`, `variance_bytes`, `padding_bytes`, `utilization`.

        The bytes are as allocated.
        """
        sizes = [self.format_of(path).pair_bytes(self[path].shape) for path in self.own]
        sizes.append(self.format_of(PACKED).pair_bytes((self.packed_size,)))
        first, second = map(sum, zip(*sizes))
        unused = self.packed_size - sum(self[path].size for path in self.packed)
        padding = unused * sum(dtype.itemsize for dtype in self.format_of(PACKED).dtypes)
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
        cls, moments: MomentsSpec, mu_dtype: Any, pack_below: float | None, alignment: int | None
    ) -> "LayoutOptions":
        storage = chosen(moments, mu_dtype)
        below = checks.static("pack_below", pack_below, _PACK_BELOW)
        step = checks.count("alignment", checks.static("alignment", alignment, _ALIGNMENT))
        if step % (itemsize := storage.for_small_leaves.dtypes[0].itemsize):
            raise ValueError(
                f"alignment is in bytes, and must be a multiple of {itemsize}, but got {step}."
            )
        return cls(storage.name, checks.non_negative("pack_below", below), step)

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
        return Layout(leaves, packed, self.moments, self.alignment)


def layout(
    params: PyTree,
    *,
    moments: MomentsSpec = "float32",
    mu_dtype: jax.typing.DTypeLike | None = None,
    pack_below: float | None = None,
    alignment: int | None = None,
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

    Returns:
        A `Layout`, which maps each leaf's path to its `offset`, `size` and `shape`, and prints as a
        table. The offset is None for a leaf that isn't packed.

    Examples:
        >>> places = omp.layout({"a": jnp.zeros(3), "b": jnp.zeros((2, 5))})
        >>> places["b"].offset, places["b"].size, places.stats()["momentum_bytes"]
        (16, 10, 128)
    """
    return LayoutOptions.checked(moments, mu_dtype, pack_below, alignment).of(trainable(params))
