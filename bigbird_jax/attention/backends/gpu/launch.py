"""Loads the kernels for the default device, or for the emulator, and launches them from JAX."""

import ctypes
import functools
import os
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from jax import Array

from bigbird_jax.attention.backends.gpu import build, nvrtc
from bigbird_jax.attention.backends.native.build import compile_all, xla_headers
from bigbird_jax.attention.backends.native.library import cache_folder
from bigbird_jax.attention.derivatives import vary_alike
from bigbird_jax.runtime.errors import UserError, suggest

VARIABLE = "BIGBIRD_JAX_CUDA"
# The platform on which the kernels are used, for each value of that variable.
PLATFORMS = {"device": "gpu", "emulator": "cpu", "none": None}
TILE, THREADS = 64, 128
# The fields of `Arguments` in csrc/arguments.h, in their order. The scale comes last.
ARRAYS = (
    *("q", "k", "v", "query_bits", "key_bits", "pairs", "start", "bias", "columns", "global_rows"),
    *("cell_rows", "cell_columns", "first_cells", "head", "rows", "d_output", "statistics"),
    *("parts", "output", "log_weight", "d_q", "d_k", "d_v", "d_bias"),
)
NUMBERS = (
    *("heads", "key_heads", "queries", "keys", "block_size", "causal", "reach", "pairs_batch"),
    *("pairs_heads", "slots", "num_global", "part_size", "parts_only"),
)
# Each kernel's shared memory: a number of tiles, and some more bytes.
SHARED = {
    "forward": (5, 0),
    "block_weights": (3, 0),
    "backward_rows": (6, 0),
    "backward_columns": (6, 1024),
}


def mode() -> str:
    """A key of `PLATFORMS`."""
    asked = os.environ.get(VARIABLE) or "device"
    if asked not in PLATFORMS:
        raise UserError(f"{VARIABLE} cannot be {asked!r}. {suggest(asked, PLATFORMS)}")
    return asked


def macros(dtype: str, head_dim: int) -> list[str]:
    """What chooses a build of csrc/attention.cu."""
    return [f"-DBIGBIRD_BFLOAT16={int(dtype == 'bfloat16')}", f"-DBIGBIRD_HEAD_DIM={head_dim}"]


def launch(
    kernel: str,
    jobs: int,
    arrays: dict[str, Array],
    numbers: dict[str, int],
    scale: float,
    outputs: dict[str, jax.ShapeDtypeStruct],
) -> list[Array]:
    """Runs `jobs` blocks of threads. An array that is left out is null, and a number 0."""
    q, names = arrays["q"], [*arrays, *outputs]
    tiles, more = SHARED[kernel]
    tile_bytes = 2 * TILE * (64 if q.shape[3] <= 64 else 128)
    words = [*(numbers.get(name, 0) for name in NUMBERS), np.float32(scale).view(np.int32)]

    def place(name: str) -> int:
        return names.index(name) if name in names else -1

    inputs = vary_alike(jax.lax.stop_gradient(list(arrays.values())))
    # Under `jax.vmap` it is still one call, and an input that the batch shares is not copied.
    function = jax.ffi.ffi_call("bigbird_jax_cuda", [*outputs.values()], vmap_method="expand_dims")
    results = function(
        *inputs,
        module=_module(mode(), q.dtype.name, q.shape[3]),
        kernel=kernel,
        jobs=np.int32(jobs),
        threads=np.int32(THREADS),
        shared_bytes=np.int32(tiles * tile_bytes + more),
        rank=np.int32(outputs[names[-1]].ndim),
        zeroed=np.int32(place("d_bias")),
        places=np.array([place(name) for name in ARRAYS], np.int32),
        numbers=np.array(words, np.int32),
    )
    return vary_alike(list(results), inputs)


@functools.cache
def _module(mode: str, dtype: str, head_dim: int) -> str:
    """Compiles the kernels, and returns the name under which the launcher keeps them."""
    name, chosen = f"{mode}-{dtype}-{head_dim}", macros(dtype, head_dim)
    if mode == "emulator":
        driver, image = str(_built(build.EMULATOR, chosen)), b""
    else:
        driver, (image, _) = "libcuda.so.1", nvrtc.compile_kernels(_architecture(), chosen)
    size = ctypes.c_size_t(len(image))
    if not _launcher().bigbird_add_module(name.encode(), os.fsencode(driver), image, size):
        raise OSError(f"CUDA's driver, {driver}, cannot be loaded.")
    return name


def _architecture() -> str:
    device = jax.local_devices()[0]
    major, _, minor = device.compute_capability.partition(".")
    if not major.isdigit() or int(major) < 8:
        raise RuntimeError(f"it needs NVIDIA's Ampere or later, not {device.device_kind}.")
    return f"sm_{major}{minor}"


@functools.cache
def _launcher() -> ctypes.CDLL:
    library = ctypes.CDLL(str(_built(build.LAUNCHER)))
    library.bigbird_add_module.restype = ctypes.c_bool
    handlers = {"CUDA": library.bigbird_launch, "cpu": library.bigbird_launch_on_cpu}
    for platform, handler in handlers.items():
        jax.ffi.register_ffi_target("bigbird_jax_cuda", jax.ffi.pycapsule(handler), platform)
    return library


def _built(source: Path, chosen: Sequence[str] = ()) -> Path:
    """The library of today's sources: installed, or else in the user's cache."""
    if (installed := Path(__file__).with_name(build.library_name(source, chosen))).exists():
        return installed
    return build.build(source, cache_folder(), compile_all, xla_headers(), chosen)
