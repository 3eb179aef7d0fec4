"""Finding, building and choosing the kernels."""

import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

from bigbird_jax.attention import attend, backends
from bigbird_jax.attention.api import attention_path
from bigbird_jax.attention.backends.native import build, library
from bigbird_jax.runtime.errors import UserError
from tests.attention.cases import PATTERN, inputs


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A copy of the C++ that has never been built, and a library that has loaded nothing."""
    copy = shutil.copytree(build.SOURCES, tmp_path / "csrc")
    (copy / "new.h").write_text("// A file that no library was built from.\n")
    monkeypatch.setattr(build, "SOURCES", copy)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv(library.VARIABLE, "")
    cached = library.instruction_set, library._load, library._folder
    for function in cached:
        function.cache_clear()
    yield copy
    for function in cached:
        function.cache_clear()


@pytest.mark.parametrize("name", ["softmax.cc", "simd.h"])
def test_an_edit_to_the_cpp_is_never_served_by_the_library_from_before(sources, name, monkeypatch):
    built = []

    def pretend_to_build(folder):
        built.append(build.library_name("baseline"))
        for instructions in build.instruction_sets():
            (folder / build.library_name(instructions)).touch()

    monkeypatch.setattr(build, "build", pretend_to_build)
    for edit in ("", "", "// An edit.\n"):
        (sources / name).write_text((sources / name).read_text() + edit)
        library._folder.__wrapped__()
    assert len(built) == len(set(built)) == 2


@pytest.mark.usefixtures("sources")
def test_with_no_compiler_attention_is_portable_after_one_warning(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    q, k, v, _ = inputs((40,))
    with pytest.warns(UserWarning, match="portable path.*no-such-compiler") as caught:
        got = [attend(q, k, v, pattern=x).output for x in (None, PATTERN)]
    assert len(caught) == 1
    assert attention_path("float32", 4) == "portable"
    np.testing.assert_array_equal(got[0], attend(q, k, v, fused=False).output)
    child = [sys.executable, "-c", f"import os; print(os.environ['{library.VARIABLE}'])"]
    assert subprocess.check_output(child, env=os.environ, text=True) == "none\n"


def test_a_build_that_does_not_exist_is_refused_by_name(monkeypatch):
    monkeypatch.setenv(library.VARIABLE, "baselin")
    with pytest.raises(UserError, match="Did you mean baseline"):
        library.instruction_set.__wrapped__()


def test_a_new_back_end_is_one_file(tmp_path, monkeypatch):
    (tmp_path / "doubling.py").write_text(
        "from bigbird_jax.attention.backends.portable import Portable\n"
        "class Doubling(Portable):\n"
        "    name, priority = 'doubling', 9\n"
        "    def supports(self, call): return call.head_dim == 3\n"
        "    def output(self, *arguments): return 2 * super().output(*arguments)\n"
        "BACKENDS = (Doubling(),)\n"
    )
    monkeypatch.setattr(backends, "__path__", [*backends.__path__, str(tmp_path)])
    monkeypatch.setattr(backends, "_installed", backends._installed.__wrapped__)
    assert [attention_path("float32", x) for x in (3, 4)] == ["doubling", "native"]
    q, k, v, _ = inputs((40,), dim=3)
    got, plain = (attend(q, k, v, pattern=PATTERN, fused=x).output for x in (True, False))
    np.testing.assert_array_equal(got, 2 * jax.device_get(plain))
