"""The optimizer step and the whole train step, as the accelerators' compilers make them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks import contenders, transformer, workloads
from benchmarks.accelerators import compilers
from benchmarks.accelerators.compilers import Compiled
from benchmarks.accelerators.report import Report
from benchmarks.contenders import APPLIED, BY_HAND, STEPS, Contender
from benchmarks.harness import table_row

# Large enough that a TPU keeps neither matrix on the chip.
TREE = {"square": (8192, 8192), "wide": (4096, 16384), "vector": (4096,)}
_CONTROL_FLOW = {"conditional", "while", "scatter"}


class Row(NamedTuple):
    contender: Contender
    moved: float | None = None  # the bounds, in bytes a parameter
    temporaries: float | None = None
    devices: int = 1
    explicit: bool = False


# The bounds that are not the limit plus a half, with 0.25 of temporaries. None has no bounds.
_ON_GPU = {
    "remainder, int8 moments": (22, 0.5),
    "stochastic, int8 moments": (18, 0.5),
    "remainder, int8_columns": None,
    "stochastic, int8_columns": None,
}
_ON_TPU = {
    "stochastic, compress_state(optax.adamw)": (30, 2),
    "remainder, int8 moments": None,
    "stochastic, int8 moments": None,
    "remainder, int8_columns": (None, 2),
    "stochastic, int8_columns": (30, 2),
}


def _rows(on_gpu: bool) -> dict[str, Row]:
    rows = {}
    for name, contender in STEPS.items():
        usual = None if name.startswith("optax") else (contender.limit + 0.5, 0.25)
        rows[name] = Row(contender, *(_ON_GPU if on_gpu else _ON_TPU).get(name, usual) or ())
    rows["full, on 8 devices"] = rows["full"]._replace(devices=8)
    rows["full, on 8 Explicit devices"] = rows["full"]._replace(devices=8, explicit=True)
    for master in ("full", "remainder", "stochastic"):
        accumulating = contenders.ours(None, master=master, accumulate=4)
        rows[f"{master}, accumulate=4"] = Row(accumulating, None, 2.25)
    if not on_gpu:  # inside a branch, a TPU passes one leaf's float32 master through memory
        rows["remainder, accumulate=4"] = rows["remainder, accumulate=4"]._replace(temporaries=4.25)
    return rows


def abstract(shapes: workloads.Shapes, dtype: Any) -> Any:
    return {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}


def compile_optimizer(contender: Contender, shapes: workloads.Shapes, mesh: Any) -> Compiled:
    params = abstract(shapes, contender.dtype)
    grads = abstract(shapes, contender.grad_dtype or contender.dtype)
    state = jax.eval_shape(contender.init, params)
    return compilers.compile_step(contender.step, mesh, params, state, grads)


def optimizer_steps(report: Report) -> None:
    title = "the optimizer step, in bytes a parameter on each device"
    report.table(title, "step", "moved", "limit", "temporaries", "kernels", "compile, s")
    for name, row in _rows(report.on_gpu).items():
        if report.bounded_only and row.temporaries is None:
            continue
        shapes = {
            k: (shape[0] * row.devices, *shape[1:]) if shape[1:] else shape
            for k, shape in TREE.items()
        }
        mesh = compilers.mesh(report.platform, row.devices, row.explicit)
        compiled = compile_optimizer(row.contender, shapes, mesh)
        cost, count = compiled.program.cost(), workloads.size(TREE)
        report.moved[name] = cost.traffic / count
        if report.on_gpu and row.moved is not None:
            found = compiled.program.opcodes & _CONTROL_FLOW
            report.holds(f"{name} has {sorted(found)}", not found)
        table_row(
            name,
            report.figure(f"the traffic of {name}", report.moved[name], row.moved),
            row.contender.limit or "",
            report.figure(
                f"the temporaries of {name}", compiled.temporaries / count, row.temporaries
            ),
            cost.kernels,
            f"{compiled.seconds:.1f}",
        )


def many_leaves(report: Report) -> None:
    if not report.on_gpu:
        return  # a TPU's compiler takes minutes
    shapes = workloads.gpt(blocks=6 if report.bounded_only else 12)
    report.table(
        f"a transformer's {len(shapes)} leaves",
        "step",
        "kernels",
        "times optax",
        "compile, s",
        "times optax",
    )
    both = {
        name: compile_optimizer(STEPS[name], shapes, compilers.mesh("H100"))
        for name in (BY_HAND, "full")
    }
    for name, compiled in both.items():
        kernels = compiled.program.cost().kernels
        ratio = kernels / both[BY_HAND].program.cost().kernels
        bounded = report.figure(
            "the kernels over optax's", ratio, None if name == BY_HAND else 1.25
        )
        table_row(
            name,
            kernels,
            bounded,
            f"{compiled.seconds:.1f}",
            f"{compiled.seconds / both[BY_HAND].seconds:.2f}",
        )


def _train_peak(contender: Contender, size: transformer.Size, mesh: Any) -> float:
    """In GB on each device, with 2048 tokens on each."""
    params = abstract(transformer.shapes(size), contender.dtype)
    state = jax.eval_shape(contender.init, params)
    tokens = jax.ShapeDtypeStruct((2 * mesh.size, 1025), jnp.int32)
    step = contender.train_step(transformer.loss_function(size))
    return compilers.compile_step(step, mesh, params, state, tokens).peak / 1e9


def train_steps(report: Report) -> None:
    if report.bounded_only and not report.on_gpu:
        return  # a TPU's compiler takes minutes
    report.table("a whole train step's memory on each device", "model", "step", "GB")
    mesh, bound = compilers.mesh(report.platform), None
    if not report.bounded_only:
        peak = _train_peak(STEPS[BY_HAND], transformer.BILLION, mesh)
        table_row("1B, one device", BY_HAND, f"{peak:.2f}")
    # Each needs no more than the one before, but for 10 MB of counters and partial sums.
    for name, saving in ((APPLIED, 0), ("full", -0.01), ("remainder", 1), ("stochastic", 1)):
        peak = _train_peak(STEPS[name], transformer.BILLION, mesh)
        cell = report.figure(f"the peak of {name}", peak, bound and bound - saving)
        table_row("1B, one device", name, cell)
        bound = peak
    mesh = compilers.mesh(report.platform, 8)
    for name in () if report.bounded_only else (BY_HAND, "full", "stochastic"):
        peak = _train_peak(STEPS[name], transformer.SEVEN_BILLION, mesh)
        table_row("7B, eight devices", name, f"{peak:.2f}")
