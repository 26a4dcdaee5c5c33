"""The picture of a rounding report."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

from optax_mp._reports.range_plot import shade_limits
from optax_mp._reports.rounding.rows import Row


def draw(groups: list[Row], dtype: np.dtype, total: int) -> Figure:
    figure, axes = plt.subplots(figsize=(11, 2 + 0.3 * len(groups)), layout="constrained")
    seen = [x for group in groups for x in group.ranges if x.count]
    left = min((x.least for x in seen), default=1) / 30
    right = max((x.greatest for x in seen), default=1) * 30
    if dtype == jnp.float16:  # bfloat16's limits are float32's, and would dwarf the values
        left, right = min(left, 1e-9), max(right, 1e6)
    shade_limits(axes, dtype, left, right)
    for side, (label, colour) in enumerate((("inputs", "tab:blue"), ("results", "tab:green"))):
        shown = {row + 0.3 * side - 0.15: x.ranges[side] for row, x in enumerate(groups)}
        shown = {height: x for height, x in shown.items() if x.count}
        least, greatest = [x.least for x in shown.values()], [x.greatest for x in shown.values()]
        axes.hlines(list(shown), least, greatest, lw=3, color=colour, label=label)
        means = [x.total / x.count for x in shown.values()]
        axes.plot(means, list(shown), "k|", label="mean" if side else None)
    labels = [f"{x.name} (keep)" if x.kept else x.name for x in groups]
    axes.set_yticks(range(len(groups)), labels, fontsize=8, parse_math=False)
    axes.set(xscale="log", xlim=(left, right), ylim=(max(len(groups), 1) - 0.5, -0.5))
    axes.set_xlabel("magnitude in the float32 run, from least to greatest")
    figure.legend(loc="outside lower center", ncols=6)
    part = "" if len(groups) == total else f": the worst {len(groups)} of {total:,} groups"
    figure.suptitle(f"Matmuls against the range of {dtype}{part}")
    plt.close(figure)  # a notebook would show it twice: once as open, once as the result
    return figure
