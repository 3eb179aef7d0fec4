"""Compiles the kernels for one GPU with NVRTC, which JAX's CUDA build installs."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p
from pathlib import Path

from bigbird_jax.attention.backends.gpu.build import SOURCES

# CUDA 12 comes first, since its machine code also loads under the drivers of CUDA 13.
NAMES = ("libnvrtc.so.12", "libnvrtc.so.13")


def compile_kernels(architecture: str, options: Sequence[str]) -> tuple[bytes, str]:
    """The machine code for an architecture such as sm_90, and the compiler's log."""
    nvrtc, program = library(), c_void_p()
    source = (SOURCES / "attention.cu").read_bytes()
    flags = ["--std=c++17", f"--gpu-architecture={architecture}", f"-I{SOURCES}", *options]
    arguments = (c_char_p * len(flags))(*(flag.encode() for flag in flags))

    def fetch(what: str) -> bytes:
        size = c_size_t()
        nvrtc[f"nvrtcGet{what}Size"](program, byref(size))
        result = ctypes.create_string_buffer(size.value)
        nvrtc[f"nvrtcGet{what}"](program, result)
        return result.raw

    nvrtc.nvrtcCreateProgram(byref(program), source, b"attention.cu", 0, None, None)
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(flags), arguments)
        log = fetch("ProgramLog").rstrip(b"\0").decode()
        if status:
            raise RuntimeError(f"NVRTC could not compile it for {architecture}:\n{log[:2000]}")
        return fetch("CUBIN"), log
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


@functools.cache
def library() -> ctypes.CDLL:
    """The one that pip installed, or else the system's."""
    for name in NAMES:
        for path in (x for site in sys.path for x in Path(site).glob(f"nvidia/*/lib/{name}")):
            # NVRTC opens this one by name, and does not look beside itself.
            for builtins in path.parent.glob(f"libnvrtc-builtins.so{path.suffix}.*"):
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path))
    for name in NAMES:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name)
    raise OSError("NVRTC is not installed. It comes with pip install 'jax[cuda12]'.")
