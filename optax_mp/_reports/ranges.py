"""How float32 gradients would fare in 16 bits."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_mp._core import checks
from optax_mp._core.checks import Number
from optax_mp._core.dtypes import is_traced
from optax_mp._core.tables import Report, Table
from optax_mp._core.trees import PyTree
from optax_mp._core.updates import trainable

_HEADROOM = 8  # later gradients, and those of the activations, can be larger than these
_QUANTILES = (0, 0.01, 0.25, 0.5, 0.75, 0.99, 1)


class LeafRange(NamedTuple):
    """Shares of a leaf's non-zero values, and quantiles of their finite, unscaled magnitudes."""

    nonzero: int
    underflow: float
    subnormal: float
    overflow: float
    quantiles: np.ndarray | None


def _measure(leaf: jax.Array, dtype: np.dtype, scale: float) -> LeafRange:
    values = np.asarray(leaf).ravel()
    if np.iscomplexobj(values):
        values = np.concatenate([values.real, values.imag])
    sizes = np.abs(values[values != 0]).astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        stored = (sizes * scale).astype(dtype).astype(np.float64)
    fates = (
        stored == 0,
        (stored > 0) & (stored < float(jnp.finfo(dtype).tiny)),
        ~np.isfinite(stored),
    )
    zero, subnormal, infinite = (float(fate.sum() / max(sizes.size, 1)) for fate in fates)
    finite = sizes[np.isfinite(sizes)]
    quantiles = np.quantile(finite, _QUANTILES) if finite.size else None
    return LeafRange(sizes.size, zero, subnormal, infinite, quantiles)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class RangeReport(Report):
    """What `range_report` found. `leaves` maps each path to that leaf's own shares."""

    leaves: dict[str, LeafRange]
    dtype: np.dtype
    scale: float

    def _share(self, fate: str) -> float:
        count = sum(leaf.nonzero for leaf in self.leaves.values())
        return sum(getattr(x, fate) * x.nonzero for x in self.leaves.values()) / max(count, 1)

    @property
    def underflow(self) -> float:
        """The share of all non-zero values that would become zero."""
        return self._share("underflow")

    @property
    def subnormal(self) -> float:
        """The share that would become subnormal, and so lose precision."""
        return self._share("subnormal")

    @property
    def overflow(self) -> float:
        """The share that would become inf, or is not finite already."""
        return self._share("overflow")

    @property
    def suggested_scale(self) -> float:
        """The largest power of two that keeps every value a factor of 8 below overflow.

        It is 1 if all values are zero, or if a dtype with float32's range holds them unscaled.
        """
        tops = [x.quantiles[-1] for x in self.leaves.values() if x.quantiles is not None]
        if not tops:
            return 1.0
        room = math.log2(float(jnp.finfo(self.dtype).max) / _HEADROOM) - math.log2(max(tops))
        ceiling = 126 if jnp.finfo(self.dtype).maxexp < 128 else 0
        return 2.0 ** max(min(math.floor(room), ceiling), -126)

    def worst_first(self) -> list[str]:
        """The paths, ordered by overflow, then underflow, then subnormals."""
        shares = {p: (x.overflow, x.underflow, x.subnormal) for p, x in self.leaves.items()}
        return sorted(shares, key=shares.__getitem__, reverse=True)

    def _table(self) -> Table:
        rows = []
        for path in self.worst_first():
            leaf = self.leaves[path]
            largest = "-" if leaf.quantiles is None else f"{leaf.quantiles[-1]:.1e}"
            shares = (f"{share:.1%}" for share in (leaf.underflow, leaf.subnormal, leaf.overflow))
            rows.append((path, f"{leaf.nonzero:,}", largest, *shares))
        summary = (
            f"In all: {self.underflow:.2%} zero, {self.subnormal:.2%} subnormal, "
            f"{self.overflow:.2%} inf. Suggested scale: 2**{math.log2(self.suggested_scale):.0f}"
        )
        header = "leaf", "non-zero", "largest", "to zero", "subnormal", "to inf"
        return Table(f"Gradients in {self.dtype} at scale {self.scale:g}", header, rows, summary)

    def plot(self, max_leaves: int = 40) -> Any:
        """A matplotlib figure of each leaf's magnitudes, before and after scaling.

        "After" is at the report's scale or, if that is 1, at the suggested one. Of a larger tree
        it shows the `max_leaves` worst leaves.
        """
        try:
            from optax_mp._reports.range_plot import draw
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                "Plotting needs matplotlib: pip install matplotlib. The table prints without it."
            ) from error
        worst = set(self.worst_first()[: checks.count("max_leaves", max_leaves)])
        spreads = {path: x.quantiles for path, x in self.leaves.items() if path in worst}
        scale = self.suggested_scale if self.scale == 1 else self.scale
        return draw(spreads, self.dtype, scale, len(self.leaves))


def range_report(
    grads: PyTree, dtype: jax.typing.DTypeLike = jnp.float16, *, scale: Number = 1.0
) -> RangeReport:
    """Tells what share of the non-zero gradients would become zero, subnormal or inf in `dtype`.

    Args:
        grads: Unscaled gradients, computed in float32.
        dtype: The dtype that they are meant to fit.
        scale: The loss scale to try.

    Returns:
        A `RangeReport`, which prints as a table, suggests a loss scale and draws a plot.

    Examples:
        >>> report = omp.range_report({"w": jnp.array([1e-9, 1e-3, 0.0])})
        >>> report.underflow, report.suggested_scale == 2**22
        (0.5, True)
    """
    target, leaves = checks.float_dtype("dtype", dtype), trainable(grads)
    factor = checks.number("scale", scale, lambda x: 0 < x < math.inf, "positive and finite")
    for path, leaf in leaves.items():
        if is_traced(leaf):
            raise TypeError("range_report reads the gradients on the host, so call it outside jit.")
        if leaf.dtype == jnp.float16:
            raise TypeError(
                f"The gradient {path!r} is float16, so what didn't fit is already lost. Compute "
                "the gradients in float32, from optax_mp.master_params(state, params)."
            )
    measured = {path: _measure(x, target, float(factor)) for path, x in leaves.items()}
    return RangeReport(measured, target, float(factor))
