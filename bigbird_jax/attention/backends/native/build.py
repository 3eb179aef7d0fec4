"""Compiles the kernels: one shared library for each instruction set.

It imports only the standard library, since setup.py loads it before anything is installed.
"""

import concurrent.futures
import fcntl
import hashlib
import importlib.util
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

SOURCES = Path(__file__).parent / "csrc"
# The one file that knows XLA. It is compiled for the baseline processor in every library.
ENTRY_POINT = SOURCES / "ffi.cc"
FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-pthread")
LIBRARY_FLAGS = ("-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden")


class BuildError(Exception):
    """The kernels cannot be compiled here."""


def instruction_sets() -> dict[str, tuple[str, ...]]:
    """The builds for this kind of processor, fastest first, with the compiler's flags for each."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return {"baseline": ()}
    avx2 = ("-mavx2", "-mfma")
    return {"avx512": (*avx2, "-mavx512f", "-mavx512bw"), "avx2": avx2, "baseline": ()}


def kernel_sources() -> list[Path]:
    """The files that are compiled anew for each instruction set."""
    return [path for path in sorted(SOURCES.glob("*.cc")) if path != ENTRY_POINT]


def library_name(instruction_set: str) -> str:
    """The name holds a digest of the sources, so a library from before an edit is never loaded."""
    digest = hashlib.sha256()
    for path in [Path(__file__), *sorted(SOURCES.glob("*.h")), *sorted(SOURCES.glob("*.cc"))]:
        digest.update(path.read_bytes())
    return f"kernels-{digest.hexdigest()[:12]}-{platform.machine()}-{instruction_set}.so"


def is_built(folder: Path) -> bool:
    """Whether the folder has every library of today's sources."""
    return all((folder / library_name(name)).exists() for name in instruction_sets())


def xla_headers() -> Path:
    """The folder of XLA's headers. A library works with that version of JAX and later ones."""
    jaxlib = importlib.util.find_spec("jaxlib")
    if jaxlib is None or jaxlib.origin is None:
        raise BuildError("jaxlib, which holds XLA's headers, is not installed.")
    return Path(jaxlib.origin).parent / "include"


def compile_all(commands: list[list[str | Path]], compiler: str | None = None) -> None:
    """Runs the C++ compiler with each list of arguments, on all cores. $CXX names the compiler."""
    program = shlex.split(compiler or os.environ.get("CXX") or "c++")

    def run(arguments: list[str | Path]) -> None:
        try:
            command = [*program, *FLAGS, *arguments]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
        except OSError as error:
            raise BuildError(f"the C++ compiler {program[0]} cannot be started.") from error
        if done.returncode:
            raise BuildError(f"the C++ compiler {program[0]} failed:\n{done.stderr[-4000:]}")

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(run, commands))


def check_compiler() -> None:
    """Raises `BuildError` at once if there is no compiler."""
    compile_all([["--version"]])


def build(folder: Path) -> None:
    """Writes the libraries into `folder`, unless another process has or does so meanwhile."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "kernels.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_built(folder):
            _compile_into(folder)


def _compile_into(folder: Path) -> None:
    """Each library appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        objects = Path(temporary)
        common = [*LIBRARY_FLAGS, "-isystem", str(xla_headers()), "-c"]
        steps: list[list[str | Path]] = [[*common, ENTRY_POINT, "-o", objects / "entry.o"]]
        links: list[list[str | Path]] = []
        for name, flags in instruction_sets().items():
            own = {source: objects / f"{name}-{source.stem}.o" for source in kernel_sources()}
            steps += [[*common, *flags, source, "-o", path] for source, path in own.items()]
            # The entry point comes first, so that its copies of shared inline functions are kept.
            links += [["-shared", objects / "entry.o", *own.values(), "-o", objects / name]]
        compile_all(steps)
        compile_all(links)
        for name in instruction_sets():
            (objects / name).replace(folder / library_name(name))
