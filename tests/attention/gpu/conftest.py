import os

import jax
import pytest

from bigbird_jax.attention.backends.gpu import launch
from tests.attention.native.builds import WARNINGS


@pytest.fixture(autouse=True)
def _kernels(monkeypatch):
    """The real device if there is one, and otherwise the same source under the emulator."""
    monkeypatch.setenv(launch.VARIABLE, "device" if jax.default_backend() == "gpu" else "emulator")
    # Only a GPU's compiler knows `#pragma unroll`.
    compiler = os.environ.get("CXX") or "c++", *WARNINGS, "-Wno-unknown-pragmas"
    monkeypatch.setenv("CXX", " ".join(compiler))
