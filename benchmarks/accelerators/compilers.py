"""XLA's GPU and TPU compilers, for devices that are described but not present."""

import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

from benchmarks import cudnn_stand_ins
from benchmarks.accelerators.hlo import Program
from benchmarks.accelerators.instructions import BYTES_A_SECOND
from benchmarks.arithmetic import seconds_on_an_h100
from optax_mp._programs.costs import peak_bytes

PLATFORMS = ("H100", "TPU")

# The figures in XLA's own description of the device.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  memory_bandwidth: 3352320000000 device_memory_size: 84942979072 l2_cache_size: 52428800
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0" cub_version: "3.1.2"
}
"""


@functools.cache
def _devices(platform: str) -> list[Any]:
    if platform == "H100":
        found = topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology="1x1x8")
    else:
        found = topologies.get_topology_desc("v6e:2x4", "tpu")
    return found.devices


def mesh(platform: str, devices: int = 1, explicit: bool = False) -> jax.sharding.Mesh:
    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    return jax.sharding.Mesh(np.array(_devices(platform)[:devices]), ("x",), axis_types=(kind,))


def placed(tree: Any, on: jax.sharding.Mesh) -> Any:
    """The shapes of `tree`, with each matrix, or stack of them, cut by rows over the mesh.

    What already lies on the mesh stays as it is.
    """

    def place(x: Any) -> jax.ShapeDtypeStruct:
        if getattr(getattr(x, "sharding", None), "mesh", None) == on:
            return x
        cut = x.ndim >= 2 and x.shape[-2] % on.size == 0
        spec = jax.P(*[None] * (x.ndim - 2), "x") if cut else jax.P()
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(on, spec))

    return jax.tree.map(place, tree)


class Compiled(NamedTuple):
    """A program, with its bytes on each device. `seconds` includes tracing and lowering."""

    program: Program
    temporaries: int
    peak: int
    seconds: float


def _processor_seconds() -> float:
    """Of this process and its assemblers. Other work on the machine hardly moves it."""
    return sum(os.times()[:4])


def compile_step(
    step: Callable,
    on: jax.sharding.Mesh,
    *arguments: Any,
    carry: int = 2,
    options: dict | None = None,
) -> Compiled:
    """Compiles `step`, whose results replace its first `carry` arguments, which are donated."""
    arguments = placed(arguments, on)
    outputs = jax.tree.map(lambda x: x.sharding, arguments[:carry]) or None
    jax.clear_caches()  # so that no step gains from what another has traced
    start = _processor_seconds()
    with jax.sharding.use_abstract_mesh(on.abstract_mesh):
        jitted = jax.jit(step, donate_argnums=range(carry), out_shardings=outputs)
        # An Explicit mesh names its platform "gpu", which JAX can't resolve without one.
        platform = "tpu" if on.devices.flat[0].platform == "tpu" else "cuda"
        compiled = jitted.trace(*arguments).lower(lowering_platforms=(platform,)).compile(options)
    seconds = _processor_seconds() - start
    temporaries = compiled.memory_analysis().temp_size_in_bytes
    return Compiled(Program(compiled.as_text()), temporaries, peak_bytes(compiled), seconds)


def estimated_seconds(compiled: Compiled, step: Callable, *arguments: Any) -> float:
    """On an H100: the time to move the bytes, and that of the matmuls at their peak rate."""
    moving = compiled.program.cost().traffic / BYTES_A_SECOND
    return moving + seconds_on_an_h100(step, *arguments)


def cudnn_calls(fn: Callable, *arguments: Any, devices: int = 1) -> list[str]:
    """The cuDNN kernels that `fn` calls, lowered for an H100. Compiling them takes a device."""
    folder = tempfile.TemporaryDirectory()
    with folder, cudnn_stand_ins.an_h100():
        lowered = jax.jit(fn).lower(*placed(arguments, mesh("H100", devices)))
        text = lowered.as_text()
        if devices > 1:  # the partitioner makes the calls, before the compiler asks for a device
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                lowered.compile({"xla_dump_to": folder.name, "xla_dump_hlo_pass_re": "spmd"})
            (partitioned,) = Path(folder.name).glob("*after_spmd_partitioner.txt")
            text = partitioned.read_text()
    return sorted(set(re.findall(r"__cudnn\$\w+", text)))
