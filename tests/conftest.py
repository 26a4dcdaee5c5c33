import os

import jax
import pytest
from hypothesis import HealthCheck, settings

from optax_mp._core.platforms import simulated_platform

# Most of the suite's time is spent making machine code for tiny programs. These flags make it
# plainly and several times as fast, from the same optimized HLO. It fuses multiplications and
# additions in other places, so tests that compare two programs' bits are marked `usual_codegen`.
if os.environ.get("QUICK_CODEGEN"):
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    if jax.__version_info__ < (0, 11):
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Each program holds memory mappings, of which a process may have only so many."""
    yield
    jax.clear_caches()


@pytest.fixture(params=["cpu", "gpu", "tpu"])
def each_platform(request):
    """Runs a test in the CPU's form of the step, and in the accelerators'."""
    with simulated_platform(request.param):
        yield request.param
