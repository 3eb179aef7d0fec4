"""Finds the compiled kernels, compiles them if need be, and calls them from JAX."""

import ctypes
import functools
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
from jax import Array
from jax.custom_batching import custom_vmap

from bigbird_jax.attention.backends.native import build
from bigbird_jax.attention.derivatives import vary_alike
from bigbird_jax.runtime.errors import UserError, suggest
from bigbird_jax.runtime.files import cache_home

# Names the build to use in place of the fastest, or is "none" for the portable path.
VARIABLE = "BIGBIRD_JAX_KERNELS"
# The shape and the type of each output.
Shapes = tuple[tuple[tuple[int, ...], Any], ...]


@functools.cache
def instruction_set() -> str | None:
    """The build that this process uses, or None if there is none to use."""
    asked = os.environ.get(VARIABLE)
    if asked == "none":
        return None
    try:
        names = runnable()
    except (build.BuildError, OSError) as error:
        # The processes that this one starts then neither try again nor warn again.
        os.environ[VARIABLE] = "none"
        warnings.warn(
            f"Attention takes the slower, portable path, since {error}\n"
            f"Install GCC or Clang for the native kernels, or set {VARIABLE}=none to hide this.",
            stacklevel=1,
        )
        return None
    if asked and asked not in names:
        choices = suggest(asked, [*names, "none"])
        raise UserError(
            f"{VARIABLE} is {asked!r}, which this processor has no build for. {choices}"
        )
    return asked or names[0]


def is_usable() -> bool:
    """Whether the default device is a CPU, and there is a build for it."""
    return jax.default_backend() == "cpu" and instruction_set() is not None


def runnable() -> list[str]:
    """The builds that this processor can run, fastest first."""
    can_run = _load("baseline").bigbird_can_run
    can_run.restype = ctypes.c_bool
    return [name for name in build.instruction_sets() if can_run(name.encode())]


def cache_folder() -> Path:
    """Where the kernels are compiled if the installed ones are missing or out of date."""
    folder = cache_home() / f"jaxlib-{jaxlib.__version__}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def call(
    kernel: str,
    inputs: Sequence[Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    in_place: int = 0,
) -> Sequence[Array]:
    """Runs one of the kernels in csrc/kernels.h. The result has no derivative.

    The last `in_place` inputs are what the first outputs hold when the kernel starts.
    """
    inputs = vary_alike(jax.lax.stop_gradient(list(inputs)))
    shapes = tuple((x.shape, x.dtype) for x in outputs)
    return vary_alike(_batchable(instruction_set(), kernel, shapes, in_place)(*inputs), inputs)


def _batchable(name: str | None, kernel: str, shapes: Shapes, in_place: int) -> Callable[..., Any]:
    """Under `jax.vmap` it is still one call, and an input that the batch shares is not copied."""

    @custom_vmap
    def function(*inputs: Array) -> Any:
        return run(name, kernel, inputs, [jax.ShapeDtypeStruct(*x) for x in shapes], in_place)

    @function.def_vmap
    def _(size: int, is_batched: list[bool], *inputs: Array) -> tuple[Any, list[bool]]:
        stacked = [x if batched else x[None] for x, batched in zip(inputs, is_batched, strict=True)]
        for i in range(len(inputs) - in_place, len(inputs)):
            stacked[i] = jnp.broadcast_to(stacked[i], (size, *stacked[i].shape[1:]))
        larger = tuple(((size, *shape), dtype) for shape, dtype in shapes)
        return _batchable(name, kernel, larger, in_place)(*stacked), [True] * len(shapes)

    return function


def run(
    name: str | None,
    kernel: str,
    inputs: Sequence[Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    in_place: int,
) -> list[Array]:
    """The call through XLA's foreign function interface."""
    aliases = {len(inputs) - in_place + i: i for i in range(in_place)}
    function = jax.ffi.ffi_call(_target(name), outputs, input_output_aliases=aliases)
    return list(function(*inputs, kernel=kernel))


@functools.cache
def _target(name: str) -> str:
    target = f"bigbird_jax_{name}"
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(_load(name).bigbird_kernel))
    return target


@functools.cache
def _load(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(_folder() / build.library_name(name)))


@functools.cache
def _folder() -> Path:
    """Where the libraries of today's sources are: installed, or else in the user's cache."""
    if build.is_built(installed := Path(__file__).parent):
        return installed
    folder = cache_folder()
    if not build.is_built(folder):
        build.check_compiler()
        print("Compiling the attention kernels, once. It takes a minute.", file=sys.stderr)
        build.build(folder)
    return folder
