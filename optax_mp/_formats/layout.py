"""Where each leaf's Adam moments lie."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from optax_mp._core.dtypes import compute_dtype
from optax_mp._core.tables import PathReport, Table, shape_text
from optax_mp._formats.moment_format import MomentFormat
from optax_mp._formats.moments import named
from optax_mp._numerics.packing import offsets

PACKED = "<packed>"  # stands for a path, where the flat arrays are treated like one more leaf


class Slot(NamedTuple):
    """One leaf's place, in elements. `offset` is None if the leaf has arrays of its own."""

    offset: int | None
    size: int
    shape: tuple[int, ...]
    dtype: np.dtype


class Layout(PathReport[Slot]):
    """A mapping from each leaf's path to its `Slot`. `layout` makes one."""

    def __init__(
        self,
        leaves: Mapping[str, Any],
        packed: list[str],
        moments: str,
        alignment: int,
        stacked: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        self.stacked = stacked or {}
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
        storage = self.chosen_for(path)
        return storage if storage.suits(self[path].shape) else storage.for_small_leaves

    def chosen_for(self, path: str) -> MomentFormat:
        """The format of a leaf that is large enough for it."""
        return self.format.for_layers(self.stacked.get(path, ())).for_dtype(self[path].dtype)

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
