"""Compiling the CUDA kernels, choosing them, and giving way when they are wrong."""

import functools
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bigbird_jax.attention import BlockPattern, FactorisedBias, RelativeBias, attend
from bigbird_jax.attention.api import attention_path
from bigbird_jax.attention.backends import cudnn, gpu
from bigbird_jax.attention.backends.gpu import build, check, launch, nvrtc, passes
from bigbird_jax.attention.backends.native.build import compile_all, xla_headers
from bigbird_jax.runtime.errors import UserError
from tests.attention.cases import inputs
from tests.attention.native.builds import WARNINGS

PATTERN = BlockPattern(64)


@pytest.fixture
def _unchecked(monkeypatch):
    """As in a process that has not used the kernels yet."""
    monkeypatch.setattr(gpu, "_passes_check", functools.cache(gpu._passes_check.__wrapped__))
    monkeypatch.setattr(check, "_both", jax.jit(lambda *x, both=check._both.__wrapped__: both(*x)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "dtype", "head_dim"), [("sm_80", "float16", 64), ("sm_90", "bfloat16", 64)]
)
def test_it_compiles_for_ampere_and_hopper_with_its_sums_in_registers(
    architecture, dtype, head_dim
):
    try:
        nvrtc.library()
    except OSError:
        assert not os.environ.get("REQUIRE_TOOLCHAINS"), "NVRTC is not installed"
        pytest.skip("needs NVRTC, from the lint extra")
    options = [*launch.macros(dtype, head_dim), "--ptxas-options=-v"]
    image, log = nvrtc.compile_kernels(architecture, options)
    assert image.startswith(b"\x7fELF")
    assert "warning" not in log
    assert set(re.findall(rf"entry function '(\w+)' for '{architecture}'", log)) == {*launch.SHARED}
    # An index known only at run time would move an array of sums to the stack, beside the few
    # registers that the compiler spills. No other test would notice.
    stacks = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log)
    assert [int(frame) <= int(spilled) + 8 for frame, spilled in stacks] == [True] * 4


@pytest.mark.slow
def test_the_launcher_compiles_with_no_warning():
    compile_all([["-fsyntax-only", *WARNINGS, "-isystem", xla_headers(), build.LAUNCHER]])


def test_each_call_on_a_gpu_gets_the_kernel_that_suits_it(monkeypatch):
    monkeypatch.setenv(launch.VARIABLE, "")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for module in (gpu, cudnn):
        monkeypatch.setattr(module, "_passes_check", lambda *_: True)
    for path, options in [
        ("cuda", {"pattern": PATTERN}),
        ("cuda", {"pattern": PATTERN, "selector": "bayes", "remainder": True}),
        ("cuda", {"bias": RelativeBias}),
        ("cuda", {"causal": True}),
        ("cudnn", {}),
        ("cudnn", {"pattern": BlockPattern(16)}),
        ("cudnn", {"pattern": PATTERN, "bias": FactorisedBias}),
        ("portable", {"pattern": PATTERN, "mixer": "aft"}),
        ("portable", {"pattern": PATTERN, "fused": False}),
    ]:
        assert attention_path("bfloat16", 64, **options) == path
    for dtype, head_dim in (("float32", 64), ("float16", 60), ("float16", 256)):
        assert attention_path(dtype, head_dim, PATTERN) == "portable"
    monkeypatch.setenv(launch.VARIABLE, "none")
    assert attention_path("bfloat16", 64, PATTERN) == "cudnn"
    monkeypatch.setenv(launch.VARIABLE, "emulater")
    with pytest.raises(UserError, match="Did you mean emulator"):
        attention_path("bfloat16", 64, PATTERN)


@pytest.mark.usefixtures("_unchecked")
@pytest.mark.parametrize("fault", ["away from the reference", "no such compiler"])
def test_a_kernel_that_fails_its_check_gives_way_with_one_warning(fault, monkeypatch):
    def faulty(kernel, *arguments):
        if fault == "no such compiler":
            raise OSError(fault)
        return [x * (1 + (kernel == "backward_columns")) for x in launch.launch(kernel, *arguments)]

    monkeypatch.setattr(passes, "launch", faulty)
    q, k, v = (jnp.asarray(x, jnp.bfloat16) for x in inputs((20,), dim=64)[:3])
    with pytest.warns(UserWarning, match=f"CUDA kernel is not used.*{fault}") as caught:
        got = [jax.jit(functools.partial(attend, causal=True))(q, k, v).output for _ in range(2)]
    assert len(caught) == 1
    assert attention_path("bfloat16", 64, causal=True) != "cuda"
    wanted = attend(q, k, v, causal=True, fused=False).output
    np.testing.assert_allclose(*(np.asarray(x, np.float32) for x in (got[0], wanted)), atol=0.03)


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="a real GPU would not survive it")
def test_the_emulator_refuses_a_kernel_that_leaves_its_shared_memory(monkeypatch):
    monkeypatch.setitem(launch.SHARED, "forward", (4, 0))
    monkeypatch.setattr(gpu, "_passes_check", lambda *_: True)
    q, k, v = (jnp.asarray(x, jnp.bfloat16) for x in inputs((21,), dim=64)[:3])
    with pytest.raises(jax.errors.JaxRuntimeError, match="shared address out of bounds"):
        attend(q, k, v).output.block_until_ready()
