"""The CPU time that a virtual machine's host keeps from it, which makes any arm look slow."""

import os
from collections.abc import Mapping
from pathlib import Path

STAT = Path("/proc/stat")
COUNTS = ("stolen_ticks", "wanted_ticks")
# A minute of one core. Over less, a moment's bad luck would pass for a busy host.
FEWEST_TICKS = 6000
# Above this share, a run's times are compared with no others. It is low because a full host slows
# a run by far more than it steals: its guests also share cores, caches and memory.
TOLERATED = 0.02


def ticks() -> dict[str, int]:
    """The stolen and the wanted time of this process's cores since boot, in hundredths of a second.

    Both are 0 without Linux's counters.
    """
    stolen = wanted = 0
    if hasattr(os, "sched_getaffinity") and os.access(STAT, os.R_OK):
        cores = {f"cpu{number}" for number in os.sched_getaffinity(0)}
        for name, *counts in filter(None, map(str.split, STAT.read_text().splitlines())):
            if name in cores and len(counts) >= 8:
                user, nice, system, _idle, _iowait, irq, softirq, steal = map(int, counts[:8])
                stolen += steal
                wanted += user + nice + system + irq + softirq + steal
    return dict(zip(COUNTS, (stolen, wanted), strict=True))


def share(counts: Mapping[str, float]) -> float | None:
    """Of the CPU time that was wanted, the share that was stolen, if there was enough to tell."""
    stolen, wanted = (counts[name] for name in COUNTS)
    return stolen / wanted if wanted >= FEWEST_TICKS else None


def is_busy(stolen_share: float | None) -> bool:
    """Whether a run with this share was slowed too much for its times to count."""
    return stolen_share is not None and stolen_share > TOLERATED
