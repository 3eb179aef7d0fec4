"""Keeping a process off the accelerator, which the processes that it starts need."""

import contextlib
import sys
from collections.abc import Iterator

import jax
import jax.extend.backend
from jax._src import xla_bridge


@contextlib.contextmanager
def accelerator_left_free() -> Iterator[None]:
    """Inside, JAX sees only the CPU. Afterwards it can still start on any device.

    Even tracing shapes starts JAX's back ends, and they take a TPU whole, or most of a GPU's
    memory, until the process ends. If that has already happened, there is only a warning.
    """
    if xla_bridge.backends_are_initialized():
        if (platform := jax.default_backend()) != "cpu":
            print(
                f"Warning: this process has already used JAX and holds the {platform.upper()}, so "
                "the runs may find it taken or full. Start the grid before any other use of JAX, "
                "or with `python -m experiments.grid`.",
                file=sys.stderr,
            )
        yield
        return
    platforms = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", "cpu")
    try:
        yield
    finally:
        jax.extend.backend.clear_backends()
        jax.config.update("jax_platforms", platforms)
