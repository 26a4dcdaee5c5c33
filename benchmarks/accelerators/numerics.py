"""The H100's own programs, run on the CPU, against the programs that the tests run."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import exactness
from benchmarks.accelerators import on_cpu
from benchmarks.accelerators.report import Report


def check(report: Report) -> None:
    if not report.on_gpu:
        return
    print("\nH100: its own programs, run on the CPU\n")

    def require(condition: bool, claim: str) -> None:
        holds = report.holds(f"it is false that {claim}", bool(condition))
        print(f"{'checked' if holds else 'FAILED'}: {claim}", flush=True)

    control = on_cpu.jit(lambda x: (x * 2).astype(jnp.float16).astype(jnp.float32) + 1)
    require(control(np.float32([1e5, 1])).tolist() == [200001, 3], "the method sees a dropped cast")
    checks = exactness.Checks("gpu", on_cpu.jit, require)
    for name in exactness.MODES:
        checks.mode(name)
        jax.clear_caches()
    checks.casts_in_the_same_program()
