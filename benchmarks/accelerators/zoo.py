"""`blockwise` and `step_in_backward` on the models of `benchmarks.zoo`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_mp as omp
from benchmarks import harness
from benchmarks.accelerators import compilers
from benchmarks.accelerators.in_backward import CLIP
from benchmarks.accelerators.report import Report
from benchmarks.harness import table_row
from benchmarks.step import RATE
from benchmarks.zoo import frameworks, preferences
from benchmarks.zoo.models import MODELS
from benchmarks.zoo.parts import Model, Size

BOTH = "blockwise and step_in_backward"


class Costs(NamedTuple):
    """In GB and seconds, for each device."""

    peak: float
    seconds: float
    collectives: float
    temporaries: float


def _cut(x: jax.ShapeDtypeStruct, axis: int | None, mesh: Any) -> jax.ShapeDtypeStruct:
    spec = jax.P() if axis is None else jax.P(*[None] * axis, "x")
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))


def _costs(model: Model, size: Size, tool: str = "", devices: int = 1, inner: Any = None) -> Costs:
    """Each weight is sharded along its longest axis, and the batch along its first."""
    inner = inner or omp.adamw(RATE, moments="factored", stacked=model.stacked)
    tx = omp.mixed_precision(optax.chain(CLIP, inner), master="stochastic")
    loss = omp.autocast(omp.blockwise(model.loss) if "blockwise" in tool else model.loss)

    def step(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any]:
        return harness.applying(tx)(
            params, state, omp.value_and_grad(loss, state)(params, tokens)[1]
        )

    mesh = compilers.mesh("H100", devices)
    shapes = jax.eval_shape(lambda: omp.cast(model.init(jax.random.key(0)), jnp.bfloat16))
    params = jax.tree.map(lambda x: _cut(x, int(np.argmax(x.shape)), mesh), shapes)
    state = jax.tree.map(
        lambda x, where: x.update(sharding=where),
        jax.eval_shape(tx.init, params),
        omp.state_shardings(tx, params),
    )
    tokens = _cut(jax.ShapeDtypeStruct((size.batch, size.tokens + 1), jnp.int32), 0, mesh)
    fn: Callable = omp.step_in_backward(step) if "step_in_backward" in tool else step
    compiled = compilers.compile_step(fn, mesh, params, state, tokens)
    cost, matmuls = compiled.program.cost(), compilers.seconds_on_an_h100(fn, params, state, tokens)
    seconds = cost.traffic / compilers.BYTES_A_SECOND + matmuls / devices
    return Costs(compiled.peak / 1e9, seconds, cost.exchanged / 1e9, compiled.temporaries / 1e9)


def table(report: Report) -> None:
    if not report.on_gpu or report.bounded_only:
        return
    tools, size = ("blockwise", "step_in_backward", BOTH), Size(tokens=4096)
    title = "1B models on eight devices, 4096 tokens each: peak GB, seconds, collectives' GB"
    report.table(title, "model", "plain", *tools)
    for name, build in MODELS.items():
        plain, *others = (_costs(build(size), size, tool, 8) for tool in ("", *tools))
        # Both together have no bound: they raise two peaks, as docs/devices.md says.
        for tool, own in zip(tools[:2], others):
            report.holds(f"{tool} raises the peak of {name}", own.peak <= plain.peak)
            helps = own.peak < 0.99 * plain.peak or own.seconds <= 1.01 * plain.seconds
            report.holds(f"{tool} adds work to {name}, and saves nothing", helps)
        table_row(name, *("{:.2f}, {:.3f}, {:.1f}".format(*x[:3]) for x in (plain, *others)))


def _layers_on_axis_1(report: Report) -> None:
    size = Size(vocabulary=32000, batch=1, tokens=1024)
    model = frameworks.linen(size)
    gradient = 2 * optax.tree.size(jax.eval_shape(model.init, jax.random.key(0))) / 1e9
    optimizers = {"optax.adamw": optax.adamw(RATE), "factored": None}
    optimizers["Muon"] = omp.muon(stacked=model.stacked, route={"Dense_0/kernel$": "adamw"})
    for name in ["optax.adamw"] if report.bounded_only else optimizers:
        plain, own = (_costs(model, size, x, 1, optimizers[name]) for x in ("", "step_in_backward"))
        kept = report.figure(f"what {name} keeps", 1 - (plain.peak - own.peak) / gradient, 0.3)
        table_row(f"layers on axis 1, {name}: the share of the gradient that still counts", kept)


def targets(report: Report) -> None:
    if not report.on_gpu:
        return
    report.table("on one device", "what", "ratio")
    _layers_on_axis_1(report)
    if report.bounded_only:
        return
    cut, whole = (_costs(preferences.dpo(Size(), x), Size(), "blockwise") for x in (True, False))
    cell = report.figure("DPO's peak", cut.peak / whole.peak, 1.1)
    table_row("DPO's peak with the logits cut in two, over that with the losses cut", cell)
    sizes = (Size(32000, 256, 2, batch=1, tokens=n) for n in (65536, 131072))
    short, long = (_costs(frameworks.linen(x), x, "blockwise").temporaries for x in sizes)
    cell = report.figure("the temporaries under a mask", long / short, 2.2)
    table_row("a mask above the layers: the temporaries at 131,072 tokens over 65,536", cell)
