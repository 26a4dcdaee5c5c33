"""The optimizer step and the whole train step, as the accelerators' compilers make them."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks import contenders, transformer, workloads
from benchmarks.accelerators import compilers, instructions
from benchmarks.accelerators.compilers import Compiled
from benchmarks.accelerators.report import Report
from benchmarks.contenders import APPLIED, BY_HAND, STEPS, Contender
from benchmarks.harness import table_row
from benchmarks.workloads import abstract

# Large enough that a TPU keeps neither matrix on the chip.
TREE = {"square": (8192, 8192), "wide": (4096, 16384), "vector": (4096,)}
_FEW_ROWS = {"matrix": (1000, 16384)}  # a GPU sums these columns in another way
_CONTROL_FLOW = {"conditional", "while", "scatter"}


class Row(NamedTuple):
    contender: Contender
    moved: float | None = None  # the bounds, in bytes a parameter
    temporaries: float | None = None
    devices: int = 1
    explicit: bool = False
    shapes: workloads.Shapes = TREE  # on each device


# The bounds that are not the limit plus a half, with 0.25 of temporaries. None has no bounds.
_ON_GPU = {
    "remainder, int8 moments": (22, 0.5),
    "stochastic, int8 moments": (18, 0.5),
    "remainder, factored": (16.5, 0.25),
    "stochastic, factored": (12.5, 0.25),
    "remainder, int8_columns": None,
    "stochastic, int8_columns": None,
}
# On an H100: the most instructions a parameter, and the least estimated speed over optax by hand.
_ISSUED = {
    "full": (100, 0.9),
    "remainder": (130, 1.0),
    "stochastic": (110, 1.2),
    "remainder, bfloat16 moments": (105, 1.45),
    "stochastic, bfloat16 moments": (85, 1.8),
    "stochastic, int8 moments": (175, 1.3),
    "stochastic, factored": (100, 2.25),
}
_ON_TPU = {
    "remainder, factored": None,
    "stochastic, factored": None,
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
    for name, devices in (("1000 rows", 1), ("on 8 devices", 8)):
        few_rows = rows["stochastic, factored"]._replace(devices=devices, shapes=_FEW_ROWS)
        rows[f"stochastic, factored, {name}"] = few_rows
    for master in ("full", "remainder", "stochastic"):
        accumulating = contenders.ours(None, master=master, accumulate=4)
        rows[f"{master}, accumulate=4"] = Row(accumulating, None, 2.25)
    if not on_gpu:  # inside a branch, a TPU passes one leaf's float32 master through memory
        rows["remainder, accumulate=4"] = rows["remainder, accumulate=4"]._replace(temporaries=4.25)
    return rows


def compile_optimizer(
    contender: Contender, shapes: workloads.Shapes, mesh: Any, options: dict | None = None
) -> Compiled:
    params = abstract(shapes, contender.dtype)
    grads = abstract(shapes, contender.grad_dtype or contender.dtype)
    state = jax.eval_shape(contender.init, params)
    return compilers.compile_step(contender.step, mesh, params, state, grads, options=options)


def _compile_row(report: Report, row: Row) -> tuple[Compiled, instructions.Estimate | None]:
    shapes = {k: (x[0] * row.devices, *x[1:]) if x[1:] else x for k, x in row.shapes.items()}
    mesh = compilers.mesh(report.platform, row.devices, row.explicit)
    if not report.on_gpu or row.devices > 1 or row.shapes != TREE or row.contender.limit is None:
        return compile_optimizer(row.contender, shapes, mesh), None
    with tempfile.TemporaryDirectory() as name:
        options = instructions.dump_options(Path(name))
        compiled = compile_optimizer(row.contender, shapes, mesh, options)
        return compiled, instructions.estimate(compiled.program, Path(name))


def optimizer_steps(report: Report) -> None:
    columns = "moved", "limit", "temporaries", "kernels", "instructions", "ps", "times optax"
    report.table("the optimizer step, for each parameter; times are estimated", "step", *columns)
    picoseconds = {}
    for name, row in _rows(report.on_gpu).items():
        if report.bounded_only and row.temporaries is None and name != BY_HAND:
            continue
        compiled, estimate = _compile_row(report, row)
        count, cost, times = workloads.size(row.shapes), compiled.program.cost(), ["", "", ""]
        report.moved[name] = cost.traffic / count
        if report.on_gpu and row.moved is not None:
            found = compiled.program.opcodes & _CONTROL_FLOW
            report.holds(f"{name} has {sorted(found)}", not found)
        if estimate is not None:
            picoseconds[name] = 1e12 * estimate.seconds / count
            speed, (most, least) = (
                picoseconds[BY_HAND] / picoseconds[name],
                _ISSUED.get(name, (None, 0)),
            )
            issued = report.figure(
                f"the instructions of {name}", estimate.instructions / count, most
            )
            if least:
                report.holds(f"{name} is {speed:.2f} times optax, below {least}", speed >= least)
            times = [issued, f"{picoseconds[name]:.2f}", f"{speed:.2f}"]
        table_row(
            name,
            report.figure(f"the traffic of {name}", report.moved[name], row.moved),
            row.contender.limit or "",
            report.figure(
                f"the temporaries of {name}", compiled.temporaries / count, row.temporaries
            ),
            cost.kernels,
            *times,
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


def train_peak(
    contender: Contender, size: transformer.Size, platform: str, devices: int = 1
) -> float:
    """In GB on each device, with 2048 tokens on each."""
    mesh = compilers.mesh(platform, devices)
    params = abstract(transformer.shapes(size), contender.dtype)
    state = jax.eval_shape(contender.init, params)
    tokens = jax.ShapeDtypeStruct((2 * mesh.size, 1025), jnp.int32)
    step = contender.train_step(transformer.loss_function(size))
    return compilers.compile_step(step, mesh, params, state, tokens).peak / 1e9


def train_steps(report: Report) -> None:
    if report.bounded_only and not report.on_gpu:
        return  # a TPU's compiler takes minutes
    report.table("a whole train step's memory on each device", "model", "step", "GB")
    bound = None
    if not report.bounded_only:
        peak = train_peak(STEPS[BY_HAND], transformer.BILLION, report.platform)
        table_row("1B, one device", BY_HAND, f"{peak:.2f}")
    # Each needs no more than the one before, but for 10 MB of counters and partial sums.
    for name, saving in ((APPLIED, 0), ("full", -0.01), ("remainder", 1), ("stochastic", 1)):
        peak = train_peak(STEPS[name], transformer.BILLION, report.platform)
        cell = report.figure(f"the peak of {name}", peak, bound and bound - saving)
        table_row("1B, one device", name, cell)
        bound = peak
    for name in () if report.bounded_only else (BY_HAND, "full", "stochastic"):
        peak = train_peak(STEPS[name], transformer.SEVEN_BILLION, report.platform, 8)
        table_row("7B, eight devices", name, f"{peak:.2f}")
