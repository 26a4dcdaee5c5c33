"""The picture of a range report. It is imported on demand, as matplotlib is optional."""

import math

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Pairs of quantiles, from the outside in, each with its line width and label.
_BANDS = ((0, 6, 0.8, "all values"), (1, 5, 2.5, "middle 98%"), (2, 4, 6, "middle 50%"))


def _limits(dtype: np.dtype) -> tuple[float, float, float]:
    info = jnp.finfo(dtype)
    return float(info.smallest_subnormal) / 2, float(info.tiny), float(info.max)


def shade_limits(axes: Axes, dtype: np.dtype, left: float, right: float) -> None:
    """Shades what `dtype` can't hold, between `left` and `right`."""
    zero, tiny, top = _limits(dtype)
    for start, end, colour, label in (
        (left, zero, "tab:red", "becomes zero"),
        (max(zero, left), tiny, "tab:orange", "subnormal"),
        (top, right, "tab:purple", "becomes inf"),
    ):
        if start < end:
            axes.axvspan(start, end, color=colour, alpha=0.2, lw=0, label=label)


def draw(
    spreads: dict[str, np.ndarray | None], dtype: np.dtype, scale: float, total: int
) -> Figure:
    zero, _, top = _limits(dtype)
    rows = [row for row, spread in enumerate(spreads.values()) if spread is not None]
    values = np.array([spread for spread in spreads.values() if spread is not None]).reshape(-1, 7)
    left = min(zero, values.min(initial=1) * min(scale, 1)) / 30
    right = max(top, values.max(initial=1) * max(scale, 1)) * 30
    size = 12, 2 + 0.22 * len(spreads)
    figure, panels = plt.subplots(1, 2, sharey=True, figsize=size, layout="constrained")
    power = math.log2(scale)
    scaled = f"Scaled by 2**{power:.0f}" if power.is_integer() else f"Scaled by {scale:g}"
    for axes, factor, title in zip(panels, (1, scale), ("Unscaled", scaled)):
        shade_limits(axes, dtype, left, right)
        for low, high, width, label in _BANDS:
            axes.hlines(
                rows, values[:, low] * factor, values[:, high] * factor, lw=width, label=label
            )
        axes.plot(values[:, 3] * factor, rows, "k|", label="median")
        axes.set(xscale="log", xlim=(left, right), title=title, xlabel="gradient magnitude")
    panels[0].set_yticks(range(len(spreads)), list(spreads), fontsize=8, parse_math=False)
    panels[0].set_ylim(max(len(spreads), 1) - 0.5, -0.5)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=7)
    shown = "" if len(spreads) == total else f": the worst {len(spreads)} of {total:,} leaves"
    figure.suptitle(f"Gradients against the range of {dtype}{shown}")
    plt.close(figure)  # a notebook would show it twice: once as open, once as the result
    return figure
