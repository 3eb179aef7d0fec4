"""How fast the arms are, among runs that one kind of machine timed on one sample of papers."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats

from bigbird_jax.report.arms import Arm, grouped, standing_for
from bigbird_jax.report.inference import ALPHA, Effect, Estimate, Family
from bigbird_jax.report.runs import Run
from bigbird_jax.report.wording import BUSY
from bigbird_jax.runtime import steal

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
class Shape:
    """Of a distribution of seconds. Kurtosis is the excess over a normal distribution's."""

    median: float
    mean: float
    skew: float | None
    kurtosis: float | None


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
        if self.exponent.high < 1 - LINEAR_WITHIN:
            return "less than linear"
        if self.exponent.high <= 1 + LINEAR_WITHIN:
            return "linear"
        return "more than linear" if self.exponent.low > 1 else "undecided"


class Timing:
    """Times that can be compared with one another."""

    def __init__(self, arms: Sequence[Arm]) -> None:
        self.arms = list(arms)
        self.hardware, self.is_quick, self.is_busy = _conditions(arms[0].first)
        self.flaw = "quick_compile was on" if self.is_quick else BUSY if self.is_busy else ""
        """Why these times say nothing of speed, if they do not."""
        self.seconds = {
            arm.name: np.array([[x["seconds"] for x in run.papers] for run in arm.runs]).clip(TICK)
            for arm in arms
        }
        self.shapes = {name: shape(x.ravel()) for name, x in self.seconds.items()}

        named = [arm for name in ("full", "bigbird") for arm in standing_for(name, arms)]
        self.baseline = (named or arms)[0]
        fixed = [arm.name for arm in arms if not arm.has_model]
        family = Family({name: np.log(x) for name, x in self.seconds.items()}, fixed)
        self.log_ratios: dict[str, Effect] = {
            arm.name: family.difference(arm.name, self.baseline.name)
            for arm in arms
            if arm is not self.baseline and not self.flaw
        }

        trials = {
            arm.name: [x for run in arm.runs for x in run.result.get("length_trial") or ()]
            for arm in arms
        }
        trials = {name: each for name, each in trials.items() if _by_paper(each)}
        alpha = ALPHA / (len(trials) * len(PARTS) or 1)
        self.growth = {
            name: {part: fit_growth(each, keys, alpha) for part, keys in PARTS.items()}
            for name, each in trials.items()
        }

    @property
    def title(self) -> str:
        """The hardware, and whether these are real timings."""
        return self.hardware + ", with quick_compile" * self.is_quick + ", busy" * self.is_busy

    def mixes_kernels(self, arm: Arm) -> bool:
        """Whether comparing this arm with the baseline sets fused attention against unfused."""
        return bool(arm.paths) and has_mixed_kernels([arm, self.baseline])


def timings(arms: Sequence[Arm]) -> list[Timing]:
    """The runs, parted by hardware and flaw. Real timings lead, those of the most transformers."""

    def rank(timing: Timing) -> tuple[bool, int, int]:
        transformers = sum(arm.first.system == "transformer" for arm in timing.arms)
        return bool(timing.flaw), -transformers, -len(timing.arms)

    groups: dict[tuple[str, bool, bool], list[Arm]] = {}
    for arm in arms:
        for conditions, runs in grouped(arm.runs, _conditions).items():
            groups.setdefault(conditions, []).append(Arm(arm.name, tuple(runs)))
    return sorted(map(Timing, groups.values()), key=rank)


def flaws(timings: Sequence[Timing]) -> str:
    """What spoiled any of these times, as a clause; empty if nothing did."""
    return ", or ".join(dict.fromkeys(timing.flaw for timing in timings if timing.flaw))


def hardware(run: Run) -> str:
    """The machine in words. Runs with the same words were timed on the same kind of machine."""
    facts = run.environment
    if "backend" not in facts:
        return f"the unrecorded hardware of {run.label}"
    cores = facts.get("cores")
    words = f"{facts.get('cpu') or 'an unnamed CPU'}, {cores} core{'s' * (cores != 1)}"
    if facts["backend"] != "cpu" or facts.get("device_count", 1) > 1:
        words = f"{facts.get('device_count', 1)} x {facts.get('device')} ({words})"
    if facts.get("other_hardware"):
        return f"the mixed hardware of {run.label} ({words}; {facts['other_hardware']})"
    processes = facts.get("process_count", 1)
    return words + f", {processes} processes" * (processes > 1)


def has_mixed_kernels(arms: Sequence[Arm]) -> bool:
    """Whether some of their runs used a fused kernel and some did not."""
    return len({path == "portable" for arm in arms for path in arm.paths}) > 1


def shape(seconds: np.ndarray) -> Shape:
    """Skew and kurtosis are corrected for the sample's size, and need four times that differ."""
    skew = kurtosis = None
    if len(seconds) >= 4 and np.ptp(seconds) > 1e-9 * seconds.max():
        skew, kurtosis = (float(f(seconds, bias=False)) for f in (stats.skew, stats.kurtosis))
    return Shape(float(np.median(seconds)), float(seconds.mean()), skew, kurtosis)


def fit_growth(trial: Sequence[dict[str, Any]], keys: Sequence[str], alpha: float) -> Growth:
    """Least squares on logarithms. Seeds time the same cuts again, so they are averaged first."""
    # Imported late: it is slow to load, and not every study has a length trial.
    from statsmodels.regression.linear_model import OLS

    papers = _by_paper(trial)
    points = [
        (number, length, np.mean([math.log(max(TICK, sum(x[k] for k in keys))) for x in repeats]))
        for number, timings in enumerate(papers)
        for length, repeats in grouped(timings, lambda x: x["input_tokens"]).items()
    ]
    paper_N, length_N, log_seconds_N = map(np.array, zip(*points, strict=True))
    fit = OLS(log_seconds_N, np.c_[np.log(length_N), np.eye(len(papers))[paper_N]]).fit()
    margin = float(np.ptp(fit.conf_int(alpha)[0])) / 2 if fit.df_resid else math.inf
    lengths = np.unique(length_N).tolist()
    seconds = [math.exp(log_seconds_N[length_N == length].mean()) for length in lengths]
    return Growth(lengths, seconds, Estimate(float(fit.params[0]), margin))


def loess(x: np.ndarray, y: np.ndarray) -> np.ndarray | None:
    """[points, 2]: Cleveland's robust local lines through the data, if there are enough."""
    if len(np.unique(x)) < 6:
        return None
    from statsmodels.nonparametric.smoothers_lowess import lowess

    with np.errstate(all="ignore"):
        curve = lowess(y, x, frac=2 / 3, delta=0.01 * np.ptp(x))
    return curve[np.isfinite(curve[:, 1])]


def frontier(points: Mapping[str, tuple[float, float]]) -> list[str]:
    """Of (seconds, score) points, those that no other matches in both and beats in one."""
    return [
        name
        for name, (seconds, score) in sorted(points.items(), key=lambda item: item[1])
        if not any(x <= seconds and y >= score for x, y in {*points.values()} - {(seconds, score)})
    ]


def _conditions(run: Run) -> tuple[str, bool, bool]:
    is_quick = bool(run.settings.get("quick_compile"))
    return hardware(run), is_quick, not is_quick and steal.is_busy(run.result.get("stolen_share"))


def _by_paper(trial: Sequence[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """The timings of each paper that was timed at more than one length."""
    papers = grouped(trial, lambda timing: timing["id"]).values()
    return [each for each in papers if len({x["input_tokens"] for x in each}) > 1]
