"""Timing several ways of doing one piece of work, in turns, once their results agree."""

import collections
import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bigbird_jax.bench.process import BenchmarkFailed, say

# A sample holds as many calls as fill this time, since waiting for a device has a cost of its own.
SHORTEST_SAMPLE = 0.01
# Idle threads spin for a while, and would take cores from whoever is timed next.
PAUSE = 0.03
# A part of a benchmark: its table, and the ratios between its rows.
Part = tuple[dict[str, Any], list[dict[str, Any]]]


@dataclasses.dataclass(frozen=True)
class Entry:
    """One way of doing the work."""

    start: Callable[[], Any]
    wait: Callable[[Any], Any] = jax.block_until_ready
    """Returns what `start` returned, once the device has finished."""

    def __call__(self) -> Any:
        return self.wait(self.start())


class Race:
    """Entries join one by one, and each runs once as it does, which also compiles it."""

    def __init__(self, work: str, without: Collection[str] = ()) -> None:
        self.work, self._without = work, without
        self._entries: dict[str, Entry] = {}
        self._rows: dict[str, dict[str, Any]] = {}

    def add(self, name: str, entry: Entry, **details: Any) -> Any:
        """Enters it, with further fields for its row of the table, and returns its result."""
        say(f"{self.work}: preparing {name}")
        result = entry()
        self._entries[name] = entry
        self._rows[name] = {"name": name, "missing": None, "seconds": None, **details}
        return result

    def add_peer(self, name: str, build: Callable[[], Entry], check: Callable[[Any], None]) -> None:
        """A peer that cannot run here is shown as missing. `check` sees the result of any other."""
        row = self._rows[name] = {"name": name, "missing": "left out", "seconds": None}
        if name.split()[0] in self._without:
            return
        try:
            result = self.add(name, build())
        except ModuleNotFoundError as error:
            row["missing"] = f"{error.name} is not installed"
        except Exception as error:
            say(f"Warning: {name} cannot run here: {error!r}")
            row["missing"] = f"{type(error).__name__}: {error}".splitlines()[0][:120]
        else:
            check(result)

    def run(self, repeats: int) -> dict[str, Any]:
        """The table of times. Every round times each entry once, and starts with another."""
        names = collections.deque(self._entries)
        samples: dict[str, list[float]] = {name: [] for name in names}
        for number in range(repeats):
            say(f"{self.work}: round {number + 1} of {repeats}")
            for name in names:
                samples[name].append(sample(self._entries[name]))
            names.rotate(-1)
        for name in names:
            self._rows[name]["seconds"] = spread(samples[name])
        return {"work": self.work, "entries": list(self._rows.values())}

    def run_beside_matmul(
        self, repeats: int, flops: int, length: int, precision: str
    ) -> dict[str, Any]:
        """`run`, with a floor: the time of so many operations at the rate of one large product."""
        side = length // 2 if jax.default_backend() == "cpu" else 2 * length
        matrix = jax.random.normal(jax.random.key(0), (side, side), precision)
        self.add("large product", Entry(functools.partial(jax.jit(jnp.matmul), matrix, matrix)))
        table = self.run(repeats)
        rate = 2 * side**3 / table["entries"].pop()["seconds"]["median"]
        return table | {
            "floor": {"flops": flops, "flops_per_second": rate, "seconds": flops / rate}
        }

    def median(self, name: str) -> float | None:
        """An entry's median seconds, or None if it is missing."""
        seconds = self._rows.get(name, {}).get("seconds")
        return seconds["median"] if seconds else None

    def speed_over(self, ours: str, peer: str) -> dict[str, Any]:
        """How many times as fast as the peer ours is."""
        return self._ratio(f"speed of {ours} over {peer}", self.median(peer), self.median(ours))

    def time_over(self, ours: str, other: str) -> dict[str, Any]:
        """How many times as long as the other ours takes."""
        text = f"time of {ours} over {other}"
        paths = [self._rows.get(name, {}).get("path") for name in (ours, other)]
        if all(paths) and paths[0] != paths[1]:
            text += f" (unlike paths: {paths[0]} over {paths[1]})"
        return self._ratio(text, self.median(ours), self.median(other))

    def share_of_rate(
        self, ours: str, floor_seconds: float, rate: str = "matmul rate"
    ) -> dict[str, Any]:
        """Our speed as a share of the machine's, at which our work would take `floor_seconds`."""
        return self._ratio(f"{ours}'s share of the {rate}", floor_seconds, self.median(ours))

    def _ratio(self, text: str, top: float | None, bottom: float | None) -> dict[str, Any]:
        value = None if top is None or bottom is None else top / bottom
        return {"ratio": f"{self.work}: {text}", "value": value}


def sample(entry: Entry) -> float:
    """Seconds for one call."""

    def mean_of(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            entry.start()
        entry()
        return (time.perf_counter() - start) / calls

    time.sleep(PAUSE)
    once = mean_of(1)
    return once if once >= SHORTEST_SAMPLE else mean_of(math.ceil(SHORTEST_SAMPLE / once))


def spread(samples: list[float]) -> dict[str, Any]:
    """The median, the extremes, and all the samples."""
    return {
        "median": statistics.median(samples),
        "min": min(samples),
        "max": max(samples),
        "samples": samples,
    }


def tolerance(precision: str) -> float:
    """The relative error that rounding can explain. Accelerators round float32 products too."""
    if precision == "float32":
        return 1e-3 if jax.default_backend() == "cpu" else 1e-2
    return 0.15 if precision == "int8" else 5e-2


def check_close(what: str, theirs: Any, ours: Any, precision: str) -> None:
    """Stops the benchmark unless each array is within rounding of ours, by its norm."""
    for a, b in zip(jax.tree.leaves(theirs), jax.tree.leaves(ours), strict=True):
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        error = np.linalg.norm(a - b) / np.linalg.norm(b) if a.shape == b.shape else math.inf
        # Written so that a NaN fails too.
        if not error <= tolerance(precision):
            raise BenchmarkFailed(
                f"{what} differs from ours by {error:.2g}, where {tolerance(precision)} is "
                "allowed, so their times cannot be compared."
            )
