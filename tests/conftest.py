import gc
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

from benchmarks import cudnn_stand_ins
from optax_mp._core.platforms import simulated_platform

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


@pytest.fixture(params=["cpu", "gpu"], ids=["here", "as on a GPU"])
def also_as_on_a_gpu(request):
    """For a test whose tolerance depends on the platform."""
    with simulated_platform(request.param):
        yield


@pytest.fixture
def on_a_cpu():
    """For a test of what a CPU's compiler makes: its budgets in bytes, or its very bits."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def cudnn(on_a_cpu):
    """A reference behind JAX's own interface to cuDNN, which "auto" takes for an H100's."""
    with cudnn_stand_ins.computing_on_a_cpu(), simulated_platform("gpu"):
        yield


@pytest.fixture
def three_bands(monkeypatch):
    """Each band of an attention is a program. A first, a middle and a last one show all."""
    monkeypatch.setattr("optax_mp._fusion.plans._BANDS", 3)
