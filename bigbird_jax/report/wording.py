"""Numbers and lists, as the report writes them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from bigbird_jax.report.inference import Estimate
from bigbird_jax.runtime import steal

FROZEN_NOTE = (
    "the training time is the head's alone. The frozen encoder also read each training paper once, "
    "for all the runs that share it, which takes as long as a summary does."
)
BUSY = f"the virtual machine's host took over {steal.TOLERATED:.0%} of the CPU time"
MISSING = "-"


def number(value: float | None, digits: int, sign: str = "") -> str:
    """With so many decimals, or a dash where there is no finite number."""
    if value is None or not math.isfinite(value):
        return MISSING
    return f"{value:{sign}z,.{digits}f}"


def figures(value: float | None) -> str:
    """To three significant figures, with no exponent."""
    if not value or not math.isfinite(value):
        return number(value, 0)
    return number(value, max(0, 2 - math.floor(math.log10(abs(value)))))


def with_margin(estimate: Estimate | None, digits: int) -> str:
    """Such as "39.2 ± 1.8"."""
    if estimate is None:
        return MISSING
    margin = f" ± {number(estimate.margin, digits)}" if math.isfinite(estimate.margin) else ""
    return number(estimate.value, digits) + margin


def span(low: float, high: float, digits: int, sign: str = "") -> str:
    """Such as "-0.4 to +1.2"."""
    if not math.isfinite(high - low):
        return MISSING
    return f"{number(low, digits, sign)} to {number(high, digits, sign)}"


def listed(items: Iterable[str], joint: str = "and") -> str:
    """Such as "a, b and c"."""
    *others, last = items
    return f"{', '.join(others)} {joint} {last}" if others else last


def overlap_note(count: int) -> str:
    """The warning for so many scored papers that the models could learn from."""
    return (
        f"{count:,} of the scored papers are also in the training set, which flatters the scores "
        "of any trained model."
    )


def limit_note(results: Mapping[str, Mapping[str, Any]]) -> str:
    """How many of each run's summaries were cut, from its result, by label."""
    each = listed(f"{k} ({x['hit_limit']} of {x['num_examples']})" for k, x in results.items())
    return f"Summaries that hit the limit decode.max_length, and were scored as cut: {each}."


def versions_note(labels_by_version: Mapping[int, Iterable[str]]) -> str:
    """The warning for runs that read and split their text differently."""
    each = "; ".join(f"version {k} for {listed(x)}" for k, x in sorted(labels_by_version.items()))
    return (
        f"Scores under different versions of the text handling do not compare: {each}. To score a "
        "run again with the same weights, delete its result.json and run the grid."
    )


def other_documents_note(labels: Iterable[str]) -> str:
    """The warning for runs whose weights were kept although their training documents changed."""
    return (
        "Trained, wholly or in part, on other documents than data.source gives now: "
        f"{listed(labels)}. They were read under an earlier version of the text handling, and the "
        "files may also have been edited since."
    )


def busy_note(stolen_shares: Mapping[str, float]) -> str:
    """The warning for these runs, by label."""
    each = listed(f"{label} ({share:.0%})" for label, share in stolen_shares.items())
    return f"The times of {each} say nothing of speed: {BUSY}. Scores are not affected."
