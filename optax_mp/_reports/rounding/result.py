"""What `rounding_report` returns."""

import dataclasses
import math
from typing import TYPE_CHECKING

import numpy as np

from optax_mp._core.tables import Report, Table
from optax_mp._reports.rounding.rows import Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _percent(error: float) -> str:
    return f"{100 * error:.3g}%" if math.isfinite(error) else "not finite"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class RoundingReport(Report):
    """What `rounding_report` found.

    Attributes:
        error: The greatest distance of a result or a gradient from float32's, over its norm; inf
            if one is not finite.
        worst: Which one that is, such as "the gradient of norm/scale".
        keep: Patterns to add to `autocast`'s `keep`. It is empty for a sound model.
        error_with_keep: The error of a run with those patterns added.
        share_with_keep: The share of the matmuls' arithmetic that is still downcast then.
        tolerance: As it was given.
        dtype: That of the autocast.
        groups: The rows, worst first. Each has its `name`, its number of `layers`, how many of them
            are `kept`, its `share` of the arithmetic, the `error` that it causes alone, its
            `greatest_input` and `greatest_result`, and the share of those that `underflow`.
        interrupted: Whether it was cut short, so that rows or a `keep` may be missing.
    """

    error: float
    worst: str
    keep: list[str]
    error_with_keep: float
    share_with_keep: float
    tolerance: float
    dtype: np.dtype
    groups: list[Row]
    interrupted: bool

    def plot(self, max_groups: int = 40) -> "Figure":
        """Each group's range beside the dtype's, for the worst groups. It needs matplotlib."""
        from optax_mp._reports.rounding.plot import draw

        return draw(self.groups[:max_groups], self.dtype, len(self.groups))

    def _verdict(self) -> str:
        error, tolerance = f"{_percent(self.error)} in {self.worst}", _percent(self.tolerance)
        if self.error <= self.tolerance:
            return f"The error is {error}, within the tolerance of {tolerance}. Nothing to keep."
        if self.interrupted and not self.keep:
            return f"The error is {error}. The search for the matmuls to keep was interrupted."
        mend = (
            f"With keep={self.keep} added it is {_percent(self.error_with_keep)}, and "
            f"{self.share_with_keep:.1%} of the arithmetic stays lowered."
        )
        if self.error_with_keep <= self.tolerance:
            return f"The error is {error}, above the tolerance of {tolerance}.\n{mend}"
        return (
            f"The error is {error}, and the tolerance of {tolerance} can't be reached.\n{mend}\n"
            "The rest comes from an inner autocast, from what preserve_dtypes stores in 16 bits, "
            "or from float32's own rounding. Report on the first, turn the second off, or raise "
            "the tolerance."
        )

    def _table(self) -> Table:
        rows = [
            (
                x.name,
                str(x.layers),
                f"{x.share:.1%}",
                _percent(x.error),
                f"{x.greatest_input:.3g}",
                f"{x.greatest_result:.3g}",
                f"{x.underflow:.2%}",
                "" if not x.kept else "all" if x.kept == x.layers else f"{x.kept} of {x.layers}",
            )
            for x in self.groups
        ]
        header = "matmuls", "layers", "share", "error alone", "max input", "max result"
        title = f"Rounding to {self.dtype}, against float32" + ", interrupted" * self.interrupted
        table = Table(title, (*header, "underflow", "keep"), rows, self._verdict())
        return table.without_empty_columns()
