"""A run's costs: wall-clock time, with compilation kept apart, and peak memory."""

import contextlib
import dataclasses
import re
import resource
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from bigbird_jax.runtime import files, steal

QUICK_COMPILE = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
# Processes summarize different papers, so a compiler that shared out its tuning would wait forever.
COMPILE_ALONE = {"xla_gpu_shard_autotuning": False}


@dataclasses.dataclass
class Span:
    """Seconds, known once the `with` block that made it has ended."""

    seconds: float = 0.0


class Clock:
    """A run's one timer. What `compiled` functions spend compiling counts in no span.

    Clocks that are given the same `turns` file never have a span open at the same time, except
    while they compile. The wait for a turn counts nowhere.
    """

    def __init__(self, quick_compile: bool = False, turns: Path | None = None) -> None:
        self._turns, self._turn = turns, contextlib.ExitStack()
        self._depth, self._uncounted = 0, 0.0
        self.seconds = {"train_seconds": 0.0, "data_seconds": 0.0, "compile_seconds": 0.0}
        self._ticks: dict[str, float] = dict.fromkeys(steal.COUNTS, 0)
        self._earlier_peaks: dict[str, float] = {}
        self._compiler_options = _supported(QUICK_COMPILE) if quick_compile else {}
        if jax.distributed.is_initialized():
            self._compiler_options |= _supported(COMPILE_ALONE)

    @contextlib.contextmanager
    def measure(self, total: str | None = None) -> Iterator[Span]:
        """Times a block, which must wait for its results, and adds it to the named total."""
        if not self._depth:
            self._take_turn()
        self._depth += 1
        span, start = Span(), time.perf_counter() - self._uncounted
        try:
            yield span
            span.seconds = time.perf_counter() - self._uncounted - start
        finally:
            self._depth -= 1
            if not self._depth:
                self._turn.close()
        if total is not None:
            self.seconds[total] += span.seconds

    def compiled(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """`jax.jit(function, **options)`, compiled on the clock for each new set of shapes."""
        jitted = jax.jit(function, **options)
        programs: dict[tuple[Any, ...], Any] = {}

        def call(*arguments: Any) -> Any:
            shapes = tuple((x.shape, x.dtype) for x in jax.tree.leaves(arguments))
            if shapes not in programs:
                # Work still queued on the device would otherwise finish on compilation's time.
                jax.block_until_ready(arguments)
                self._turn.close()
                start = time.perf_counter()
                programs[shapes] = jitted.lower(*arguments).compile(self._compiler_options)
                self.seconds["compile_seconds"] += time.perf_counter() - start
                if self._depth:
                    self._take_turn()
                self._uncounted += time.perf_counter() - start
            return programs[shapes](*arguments)

        return call

    def costs(self) -> dict[str, float]:
        """The totals, CPU ticks and peaks of memory so far. 0 where there is nothing to count."""
        peaks = {k: max(x, self._earlier_peaks.get(k, 0)) for k, x in _peak_memory().items()}
        return {**self.seconds, **self._ticks, **peaks}

    def resume(self, costs: dict[str, float]) -> None:
        """Goes on from an earlier process's `costs`."""
        self._earlier_peaks = costs
        self.seconds = {name: total + costs[name] for name, total in self.seconds.items()}
        # A checkpoint need not hold these.
        self._ticks = {name: total + costs.get(name, 0) for name, total in self._ticks.items()}

    def _take_turn(self) -> None:
        if self._turns is not None:
            self._turn.enter_context(files.locked(self._turns, wait=True))
        self._turn.callback(self._count_ticks, steal.ticks())

    def _count_ticks(self, before: dict[str, int]) -> None:
        for name, now in steal.ticks().items():
            self._ticks[name] += max(0, now - before[name])


def _peak_memory() -> dict[str, int]:
    # Linux carries ru_maxrss over from the parent process, but not VmHWM.
    status = Path("/proc/self/status")
    if status.exists() and (own := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        host = int(own[1]) * 1024
    else:
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        host *= 1 if sys.platform == "darwin" else 1024
    device = max((x.memory_stats() or {}).get("peak_bytes_in_use", 0) for x in jax.local_devices())
    return {"peak_memory_bytes": host, "peak_device_memory_bytes": device}


def _supported(options: dict[str, Any]) -> dict[str, Any]:
    """Those of the options that this version of XLA has."""
    supported, nothing = {}, jax.jit(lambda: 0).lower()
    for name, value in options.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            nothing.compile({name: value})
            supported[name] = value
    return supported
