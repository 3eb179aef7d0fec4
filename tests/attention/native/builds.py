"""Ways to run the kernels: each library through XLA, and driver.cc under other toolchains."""

import contextlib
import fcntl
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

from bigbird_jax.attention.backends.native import build, library

DRIVER = Path(__file__).with_name("driver.cc")
WARNINGS = ("-Wall", "-Wextra", "-Werror")
SANITIZERS = ("-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
LIBRARIES = tuple(build.instruction_sets())
SANITIZED = tuple(f"{name}-clang-sanitized" for name in LIBRARIES)
EMULATED = ("neon-qemu",) if platform.machine() == "x86_64" else ()
# Each of these is compiled anew. One build under sanitizers covers all but the vectors' width.
USUAL = (SANITIZED[len(SANITIZED) // 2], *EMULATED)
BUILDS = [
    *LIBRARIES,
    *(pytest.param(x, marks=pytest.mark.slow) for x in USUAL),
    *(pytest.param(x, marks=pytest.mark.thorough) for x in SANITIZED if x not in USUAL),
]


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            assert not os.environ.get("REQUIRE_TOOLCHAINS"), f"{program} is not installed"
            pytest.skip(f"needs {program}")


@contextlib.contextmanager
def running_on(name, threads=3):
    """Programs that are traced in here run this build."""
    instructions = name.partition("-")[0]
    if name not in EMULATED and instructions not in library.runnable():
        pytest.skip(f"this processor lacks {instructions}")
    if name in LIBRARIES:
        patch = mock.patch.object(library, "instruction_set", return_value=name)
    else:
        patch = mock.patch.object(library, "run", _through_driver)
        _driver.command, _driver.threads = _command(name), threads
    # `attend` is jitted, and would otherwise keep the build that it was first traced with.
    with patch:
        jax.clear_caches()
        yield _driver
    jax.clear_caches()


class _Driver:
    """A test may change `threads` between two runs of one compiled program."""

    command = threads = None

    def __call__(self, kernel, outputs, in_place, *inputs):
        # An output starts as NaN, or as -1, so that whatever is left unwritten shows.
        fresh = [np.full(x.size * 4, 255, np.uint8).view(x.dtype).reshape(x.shape) for x in outputs]
        fresh[:in_place] = inputs[len(inputs) - in_place :]
        done = subprocess.run(
            [*self.command, kernel, str(self.threads)],
            input=_as_bytes(inputs) + _as_bytes(fresh),
            capture_output=True,
        )
        assert done.returncode == 0, done.stderr.decode()
        ends = np.cumsum([x.size for x in outputs])
        parts = np.split(np.frombuffer(done.stdout, np.uint32), ends[:-1])
        return [x.view(y.dtype).reshape(y.shape) for x, y in zip(parts, outputs, strict=True)]


_driver = _Driver()


def _through_driver(name, kernel, inputs, outputs, in_place):
    function = functools.partial(_driver, kernel, outputs, in_place)
    return jax.pure_callback(function, list(outputs), *inputs)


def _as_bytes(arrays):
    parts = [np.int64(len(arrays))]
    for x in map(np.asarray, arrays):
        parts += [np.array([x.itemsize, x.ndim, *x.shape], np.int64), x]
    return b"".join(x.tobytes() for x in parts)


def _command(name):
    if name in EMULATED:
        need("aarch64-linux-gnu-g++", "qemu-aarch64")
        return ["qemu-aarch64", _compiled("aarch64-linux-gnu-g++", "-static")]
    need("clang++")
    return [_compiled("clang++", *SANITIZERS, *build.instruction_sets()[name.partition("-")[0]])]


@functools.cache
def _compiled(compiler, *flags):
    """The driver, which is kept beside the libraries until a source changes."""
    recipe = repr((compiler, flags, WARNINGS, build.library_name(""), DRIVER.read_bytes()))
    path = library.cache_folder() / f"driver-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    with path.with_suffix(".lock").open("w") as lock, tempfile.TemporaryDirectory() as folder:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            objects = {x: Path(folder, f"{x.stem}.o") for x in (DRIVER, *build.kernel_sources())}
            common = [*flags, *WARNINGS, f"-I{build.SOURCES}", "-c"]
            build.compile_all([[*common, x, "-o", y] for x, y in objects.items()], compiler)
            build.compile_all([[*flags, *objects.values(), "-o", path]], compiler)
    return path
