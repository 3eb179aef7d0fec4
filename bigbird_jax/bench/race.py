"""Timing several ways of doing one piece of work, in turns, once their results agree."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from bigbird_jax.bench.process import BenchmarkFailed, say

# A sample holds as many calls as fill this time, since waiting for a device has a cost of its own.
SHORTEST_SAMPLE = 0.01
# Idle threads spin for a while, and would take cores from whoever is timed next.
PAUSE = 0.03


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
        self._entries: dict[str, Entry | str] = {}
        self._details: dict[str, dict[str, Any]] = {}
        self._seconds: dict[str, list[float]] = {}

    def add(self, name: str, entry: Entry, **details: Any) -> Any:
        """The entry's result."""
        say(f"{self.work}: preparing {name}")
        result = entry()
        self._entries[name], self._details[name] = entry, details
        return result

    def add_peer(self, name: str, build: Callable[[], Entry], check: Callable[[Any], None]) -> None:
        """A peer that cannot run here is shown as missing. `check` sees the result of any other."""
        if name in self._without:
            self._entries[name] = "left out"
            return
        try:
            result = self.add(name, build())
        except ModuleNotFoundError as error:
            self._entries[name] = f"{error.name} is not installed"
        except Exception as error:
            say(f"Warning: {name} cannot run here: {error!r}")
            self._entries[name] = f"{type(error).__name__}: {error}".splitlines()[0][:120]
        else:
            check(result)

    def run(self, repeats: int) -> dict[str, Any]:
        """The table of times. Every round times each entry once, and starts with another."""
        entries = [(name, x) for name, x in self._entries.items() if isinstance(x, Entry)]
        self._seconds = {name: [] for name, _ in entries}
        for number in range(repeats):
            say(f"{self.work}: round {number + 1} of {repeats}")
            first = number % len(entries)
            for name, entry in entries[first:] + entries[:first]:
                self._seconds[name].append(sample(entry))
        rows = [
            {"name": name, "missing": entry, "seconds": None}
            if isinstance(entry, str)
            else {"name": name, "missing": None, "seconds": spread(self._seconds[name])}
            | self._details[name]
            for name, entry in self._entries.items()
        ]
        return {"work": self.work, "entries": rows}

    def ratio(self, name: str, other: str) -> float | None:
        """One median time over another, or None if either is missing."""
        if name not in self._seconds or other not in self._seconds:
            return None
        return statistics.median(self._seconds[name]) / statistics.median(self._seconds[other])

    def speed_target(self, ours: str, peer: str, factor: float) -> dict[str, Any]:
        """Whether ours is that many times as fast."""
        text = f"{self.work}: speed of {ours} over {peer}"
        return target(text, self.ratio(peer, ours), "at least", factor)

    def time_target(self, ours: str, other: str, factor: float) -> dict[str, Any]:
        """Whether ours takes no more than that many times as long."""
        text = f"{self.work}: time of {ours} over {other}"
        paths = [self._details.get(name, {}).get("path") for name in (ours, other)]
        if all(paths) and paths[0] != paths[1]:
            text += f" (unlike paths: {paths[0]} over {paths[1]})"
        return target(text, self.ratio(ours, other), "at most", factor)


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


def target(text: str, value: float | None, relation: str, bound: float) -> dict[str, Any]:
    """A figure beside the bound that it should be "at least" or "at most"."""
    status = "not measured"
    if value is not None:
        status = (
            "met" if (value >= bound if relation == "at least" else value <= bound) else "missed"
        )
    return {"target": text, "value": value, "relation": relation, "bound": bound, "status": status}


def tolerance(precision: str) -> float:
    """The relative error that rounding can explain. Accelerators round float32 products too."""
    if precision == "float32":
        return 1e-3 if jax.default_backend() == "cpu" else 1e-2
    return 5e-2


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
