"""Wall-clock time that waits for the device and keeps compilation apart."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

QUICK_COMPILE = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}


@dataclasses.dataclass
class Span:
    """Seconds, known once the `with` block that made it has ended."""

    seconds: float = 0.0


class Clock:
    """A run's one timer. What `compiled` functions spend compiling counts in no span."""

    def __init__(self, quick_compile: bool = False) -> None:
        self.compile_seconds = 0.0
        self._compiler_options = _known(QUICK_COMPILE) if quick_compile else {}

    @contextlib.contextmanager
    def measure(self) -> Iterator[Span]:
        """Times a block, which must wait for its results, as `jax.device_get` does."""
        span, start, compiling = Span(), time.perf_counter(), self.compile_seconds
        yield span
        span.seconds = time.perf_counter() - start - (self.compile_seconds - compiling)

    def compiled(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """`jax.jit(function, **options)`, compiled on the clock for each new set of shapes."""
        jitted = jax.jit(function, **options)
        programs: dict[tuple[Any, ...], Any] = {}

        def call(*arguments: Any) -> Any:
            shapes = tuple((x.shape, x.dtype) for x in jax.tree.leaves(arguments))
            if shapes not in programs:
                # Work still queued on the device would otherwise finish on compilation's time.
                jax.block_until_ready(arguments)
                start = time.perf_counter()
                programs[shapes] = jitted.lower(*arguments).compile(self._compiler_options)
                self.compile_seconds += time.perf_counter() - start
            return programs[shapes](*arguments)

        return call


def _known(options: dict[str, Any]) -> dict[str, Any]:
    """Those of the options that this version of XLA has."""
    known, nothing = {}, jax.jit(lambda: 0).lower()
    for name, value in options.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            nothing.compile({name: value})
            known[name] = value
    return known
