import jax
import pytest

from bigbird_jax.attention.backends.gpu import launch


@pytest.fixture(autouse=True)
def _kernels(monkeypatch):
    """The real device if there is one, and otherwise the same source under the emulator."""
    monkeypatch.setenv(launch.VARIABLE, "device" if jax.default_backend() == "gpu" else "emulator")
