"""The picture of what each mode keeps, against what its step moves."""

from pathlib import Path

import jax
from matplotlib.figure import Figure

from benchmarks import workloads
from benchmarks.accelerators.report import Report
from benchmarks.accelerators.steps import TREE
from benchmarks.contenders import BY_HAND, STEPS
from benchmarks.workloads import abstract

# Each mode's label, and where that goes, in points from its lowest marker.
_SHOWN = {
    BY_HAND: ("optax by hand", (-12, -4, "right")),
    "full": ("full", (0, 14, "center")),
    "remainder": ("remainder", (0, -18, "center")),
    "stochastic": ("stochastic", (0, -18, "center")),
    "remainder, bfloat16 moments": ("remainder,\nbfloat16", (0, -30, "center")),
    "stochastic, bfloat16 moments": ("stochastic,\nbfloat16", (0, -30, "center")),
    "stochastic, int8 moments": ("stochastic, 8 bits\n(TPU: int8_columns)", (24, 24, "center")),
    "stochastic, factored": ("stochastic,\nfactored", (0, -30, "center")),
}
_ON_TPU = {"stochastic, int8 moments": "stochastic, int8_columns"}


def _kept(name: str) -> float:
    """The bytes of the weights and the state, for each parameter."""
    params = abstract(TREE, STEPS[name].dtype)
    arrays = jax.tree.leaves((params, jax.eval_shape(STEPS[name].init, params)))
    return sum(x.size * x.dtype.itemsize for x in arrays) / workloads.size(TREE)


def save(reports: list[Report], path: Path) -> None:
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes, kept, columns = figure.subplots(), list(map(_kept, _SHOWN)), []
    for report in reports:
        names = _SHOWN if report.on_gpu else [_ON_TPU.get(name, name) for name in _SHOWN]
        columns.append([report.moved[name] for name in names])
        marker, fill = ("o", "full") if report.on_gpu else ("s", "none")
        axes.plot(kept, columns[-1], marker, fillstyle=fill, markersize=9, label=report.platform)
    for (label, (*offset, side)), x, moved in zip(_SHOWN.values(), kept, zip(*columns)):
        axes.annotate(label, (x, min(moved)), offset, textcoords="offset points", ha=side)
    axes.set(xlim=(2, 15), ylim=(0, 38), title="AdamW on bfloat16 weights, as compiled")
    axes.set(xlabel="bytes kept a parameter", ylabel="bytes moved a parameter in a step")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
    print(f"\nPlot: {path}")
