"""How fast the arms are, among runs that one kind of machine timed on one sample of papers."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from bigbird_jax.report.arms import Arm, grouped
from bigbird_jax.report.inference import ALPHA, Estimate, Scores, critical_t
from bigbird_jax.report.runs import Run
from bigbird_jax.report.wording import counted, one_line
from bigbird_jax.runtime import steal

T = TypeVar("T")
# The parts of a summary's time, as sums of the length trial's timings.
PARTS = {
    "encoding": ("encode_seconds",),
    "decoding": ("decode_seconds",),
    "whole summary": ("encode_seconds", "decode_seconds"),
}
# An exponent that is shown to be no further than this above 1 counts as linear.
LINEAR_WITHIN = 0.15
# The clock's tick, which keeps the logarithm of a time finite.
TICK = 1e-9


@dataclasses.dataclass(frozen=True)
class Growth:
    """Seconds against input tokens, for the same papers cut to several lengths."""

    lengths: list[int]
    seconds: list[float]
    """The geometric mean at each length."""
    exponent: Estimate
    """b, in seconds = a * tokens ** b, where each paper has its own a."""

    @property
    def verdict(self) -> str:
        """What the exponent's interval allows one to say."""
        excess, margin = self.exponent.value - 1, self.exponent.margin
        if excess + margin <= LINEAR_WITHIN:
            return "less than linear" if excess + margin < -LINEAR_WITHIN else "linear"
        return "more than linear" if excess > margin else "undecided"


class Timing:
    """Times that can be compared. `flaw` is why they say nothing of speed, if they do not."""

    def __init__(self, arms: Sequence[Arm], baseline: Arm) -> None:
        self.arms, self.baseline = list(arms), baseline if baseline in arms else arms[0]
        self.hardware, self.flaw = _conditions(arms[0].first)
        # A run with batches times only its first papers alone.
        self._timed_P = np.isfinite(np.vstack([arm.scores("seconds") for arm in arms])).all(0)
        self.seconds = {arm: self.scores(arm, "seconds").clip(TICK) for arm in arms}
        self.medians = {arm: float(np.median(x)) for arm, x in self.seconds.items()}
        fixed = [arm for arm in arms if not arm.first.has_model]
        logs = Scores({arm: np.log(x) for arm, x in self.seconds.items()}, fixed)
        others = [] if self.flaw else [arm for arm in arms if arm != self.baseline]
        self.log_ratios = {x: logs.contrast({x: 1, self.baseline: -1}, len(others)) for x in others}
        trials = {arm: papers for arm in arms if (papers := _length_trial(arm))}
        alpha = ALPHA / (len(trials) * len(PARTS) or 1)
        self.growth = {
            arm: {part: fit_growth(papers, keys, alpha) for part, keys in PARTS.items()}
            for arm, papers in trials.items()
        }

    def scores(self, arm: Arm, key: str) -> np.ndarray:
        """As `Arm.scores`, of the papers that every arm timed."""
        return arm.scores(key)[:, self._timed_P]

    def moments(self, arm: Arm) -> dict[str, float | None]:
        """Of its seconds. Skew and excess kurtosis allow for the sample's size, and need four."""
        # Imported late: it is slow to load, and the terminal's table does not need it.
        from scipy import stats

        seconds = self.seconds[arm].ravel()
        has_shape = len(seconds) >= 4 and np.ptp(seconds) > 1e-9 * seconds.max()
        return {"median": self.medians[arm], "mean": float(seconds.mean())} | {
            f.__name__: float(f(seconds, bias=False)) if has_shape else None
            for f in (stats.skew, stats.kurtosis)
        }


def timings(arms: Sequence[Arm], baseline: Arm) -> list[Timing]:
    """The timed runs, parted by hardware and flaw. Sound times of the most attention arms lead."""
    groups: dict[tuple[str, str], list[Arm]] = {}
    for arm in arms:
        timed = [run for run in arm.runs if any(x.get("seconds") is not None for x in run.papers)]
        for conditions, runs in grouped(timed, _conditions).items():
            groups.setdefault(conditions, []).append(dataclasses.replace(arm, runs=tuple(runs)))
    return sorted(
        (Timing(each, baseline) for each in groups.values()),
        key=lambda x: (bool(x.flaw), -sum(a.first.has_graph for a in x.arms), -len(x.arms)),
    )


def hardware(run: Run) -> str:
    """The machine in words. Runs with the same words were timed on the same kind of machine."""
    facts = run.environment
    if "backend" not in facts:
        return one_line(f"the unrecorded hardware of {run}")
    words = f"{facts.get('cpu') or 'an unnamed CPU'}, {counted(facts.get('cores') or 1, 'core')}"
    if facts["backend"] != "cpu" or facts.get("device_count", 1) > 1:
        words = f"{facts.get('device_count', 1)} x {facts.get('device')} ({words})"
    if facts.get("other_hardware"):
        return one_line(f"the mixed hardware of {run} ({words}; {facts['other_hardware']})")
    processes = facts.get("process_count", 1)
    return f"{words}, {processes} processes" if processes > 1 else words


def fit_growth(papers: Sequence[Sequence[dict]], keys: Sequence[str], alpha: float) -> Growth:
    """Least squares on logarithms. Seeds time the same cuts again, so they are averaged first."""
    points = [
        (number, length, np.mean([math.log(max(TICK, sum(x[k] for k in keys))) for x in repeats]))
        for number, timings in enumerate(papers)
        for length, repeats in grouped(timings, lambda x: x["input_tokens"]).items()
    ]
    paper_N, length_N, log_seconds_N = map(np.array, zip(*points, strict=True))
    design_NxK = np.c_[np.log(length_N), np.eye(len(papers))[paper_N]]
    (slope, *_), squares, _, _ = np.linalg.lstsq(design_NxK, log_seconds_N)
    freedom, margin = len(points) - len(papers) - 1, math.inf
    if freedom:
        variance = squares[0] / freedom * np.linalg.inv(design_NxK.T @ design_NxK)[0, 0]
        margin = critical_t(alpha, freedom) * math.sqrt(variance)
    lengths = np.unique(length_N).tolist()
    seconds = [math.exp(log_seconds_N[length_N == length].mean()) for length in lengths]
    return Growth(lengths, seconds, Estimate(float(slope), margin))


def frontier(points: Mapping[T, tuple[float, float]]) -> list[T]:
    """Of (seconds, score) points, those that no other matches in both and beats in one."""
    return [
        name
        for name, (seconds, score) in sorted(points.items(), key=lambda item: item[1])
        if not any(x <= seconds and y >= score for x, y in {*points.values()} - {(seconds, score)})
    ]


def _conditions(run: Run) -> tuple[str, str]:
    flaw = "quick_compile was on" if run.settings["quick_compile"] else ""
    if not flaw and steal.is_busy(run.result.get("stolen_share")):
        flaw = f"the virtual machine's host took over {steal.TOLERATED:.0%} of the CPU time"
    return hardware(run), flaw


def _length_trial(arm: Arm) -> list[list[dict[str, Any]]]:
    """The timings of each paper that was timed at more than one length."""
    trial = (x for run in arm.runs for x in run.result.get("length_trial") or ())
    papers = grouped(trial, lambda timing: timing["id"]).values()
    return [each for each in papers if len({x["input_tokens"] for x in each}) > 1]
