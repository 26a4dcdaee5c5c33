import jax
import pytest
from hypothesis import HealthCheck, settings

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
