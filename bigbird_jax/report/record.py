"""report.json: the page's answers and statistics at full precision, for scripts."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from bigbird_jax.report.answers import answers
from bigbird_jax.report.quality_tables import redundancy
from bigbird_jax.report.speed import Timing
from bigbird_jax.report.trial import Trial


def sample_record(trial: Trial, timings: Sequence[Timing]) -> dict[str, Any]:
    """All that is known of one sample of papers."""
    record = {
        "split": trial.split,
        "papers": trial.num_papers,
        "seeds": {arm.name: [run.seed for run in arm.runs] for arm in trial.arms},
        "answers": answers(trial, timings),
        "means": {measure.key: each for measure, each in trial.means.items()},
        "against": {
            baseline: {measure.key: trial.against(baseline, measure) for measure in trial.families}
            for baseline in trial.baselines
        },
        "factors": {measure.key: trial.factors(measure) for measure in trial.families},
        "redundancy": redundancy(trial),
        "timings": [
            {
                "hardware": timing.hardware,
                "quick_compile": timing.is_quick,
                "busy_host": timing.is_busy,
                "attention_paths": {arm.name: arm.paths for arm in timing.arms},
                "seconds": timing.shapes,
                "baseline": timing.baseline.name,
                "log_ratios": timing.log_ratios,
                "growth": timing.growth,
            }
            for timing in timings
        ],
    }
    return _plain(record)


def _plain(value: Any) -> Any:
    """As strict JSON holds it: an infinite margin is null."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _plain(x) for key, x in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
