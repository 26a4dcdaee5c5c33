import jax
import pytest

from optax_mp._formats import adam_store
from optax_mp._numerics import noise


@pytest.fixture
def noise_of_0_5(monkeypatch):
    """Rounds by the random bits that releases up to 0.5 drew, so that a run goes on as it did."""
    step = adam_store.step

    def released(x, key, rounding):
        bits = noise.mix(noise.dither_like(x, key))
        return bits << 16 if rounding is noise.Rounding.SECOND_MOMENT else bits

    for module in ("masters", "moment_format"):
        monkeypatch.setattr(f"optax_mp._formats.{module}.noise_like", released)
    # Adam had a key of its own, and not the wrapper's.
    monkeypatch.setattr(adam_store, "step", lambda *args: step(*args[:-1], None))
    jax.clear_caches()
    yield
    jax.clear_caches()
