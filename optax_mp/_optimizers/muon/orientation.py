"""Which way a matrix is stored. The factor for its shape depends on that."""

import re
from collections.abc import Iterable

from optax_mp._core import checks
from optax_mp._numerics.matrix_axes import MatrixAxes


def checked(kernel_order: str | None) -> bool | None:
    """Whether the outputs come first, or None if the user hasn't said."""
    if kernel_order is None:
        return None
    return checks.choice("kernel_order", kernel_order, ("in_out", "out_in")) == "out_in"


def refuse_unknown(paths: Iterable[str], out_first: bool | None) -> None:
    """Refuses a matrix whose name suggests that its outputs come first: `layers/0/weight`,
    PyTorch's `q_proj.weight`, or a cell's `weight_ih`.
    """
    for path in paths if out_first is None else ():
        if re.search(r"(^|[/._])weight(_\w+)?$", path):
            raise ValueError(
                f"Muon can't tell which way {path!r} is stored. Pass kernel_order='out_in' for "
                "(out, in), as Equinox and PyTorch store a weight, or 'in_out' for (in, out)."
            )


def last_two(rank: int, out_first: bool) -> MatrixAxes:
    matrix_axes = MatrixAxes.last_two(rank)
    return MatrixAxes(matrix_axes.outputs, matrix_axes.inputs) if out_first else matrix_axes
