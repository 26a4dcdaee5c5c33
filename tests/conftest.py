import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

from optax_mp._core.platforms import simulated_platform

# Most of the suite's time is spent making machine code for tiny programs. These flags make it
# plainly and several times as fast, from the same optimized HLO. It fuses multiplications and
# additions in other places, so tests that compare two programs' bits are marked `usual_codegen`.
if os.environ.get("QUICK_CODEGEN"):
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    os.environ["XLA_FLAGS"] += " --xla_cpu_parallel_codegen_split_count=1"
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


MAPPINGS = Path("/proc/self/maps")


def pytest_collection_finish():
    """Tracing makes millions of small objects, and Python would search them all again and again."""
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Modules share programs for as long as they can: Linux allows a process 65,530 mappings."""
    yield
    if MAPPINGS.exists() and MAPPINGS.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(params=["cpu", "gpu", "tpu"])
def each_platform(request):
    """Runs a test in the CPU's form of the step, and in the accelerators'."""
    with simulated_platform(request.param):
        yield request.param


@pytest.fixture
def three_bands(monkeypatch):
    """Each band of an attention is a program. A first, a middle and a last one show all."""
    monkeypatch.setattr("optax_mp._blockwise.attentions._BANDS", 3)
