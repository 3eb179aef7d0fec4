"""The `scaling` benchmark: how each arm's time and memory grow, and where it overtakes `full`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bigbird_jax.bench import process
from bigbird_jax.bench.settings import ScalingSettings

NOTES = [
    "Each point is one forward call of attention with T5's bias, in a process of its own. Its "
    "memory is the inputs, plus the rise in resident memory or the compiler's plan, whichever is "
    "larger; on an accelerator, the plan.",
    "Exponents and overtaking use each point's fastest call, since points cannot take turns.",
    "The encoder's time is that of a first call, and its memory is the peak of the whole process, "
    "or of the accelerator.",
]

# A figure at each length.
Curve = dict[int, float]


def run(settings: ScalingSettings) -> dict[str, Any]:
    """The points, and the growth of each arm."""
    if settings.model:
        # A wrong name should be refused before the long wait.
        process.call(f"{__name__}:check_model", settings.model)
    lengths = sorted(settings.lengths)
    points = [
        _measure("attention", settings, arm, length)
        for length in lengths
        for arm in settings.arms
        if arm != "full" or length <= settings.full_up_to
    ]
    linear = [arm for arm in settings.arms if arm != "full"]
    encoders = [_measure("encoder", settings, arm, lengths[-1]) for arm in linear if settings.model]

    growth, fitted = {}, [n for n in lengths if n >= settings.fit_from]
    for arm in settings.arms:
        time, memory = curve(points, arm, fastest), curve(points, arm, memory_of)
        # An arm that died at some length must not be judged on the others.
        over = [n for n in fitted if n in time] if arm == "full" else fitted
        growth[arm] = {
            "time_exponent": exponent(time, over),
            "memory_exponent": exponent(memory, over),
            "overtakes_full_at": overtakes(time, curve(points, "full", fastest)),
        }
    return {"points": points, "encoders": encoders, "growth": growth, "notes": NOTES}


def check_model(name: str) -> None:
    """Refuses a checkpoint that cannot be read."""
    # Imported late, so that showing any benchmark's results needs only JAX's own stack.
    from bigbird_jax.models.pretrained import find_pretrained

    find_pretrained(name)


def fastest(point: dict[str, Any]) -> float:
    """The seconds of a point's fastest call."""
    return point["seconds"]["min"]


def memory_of(point: dict[str, Any]) -> float:
    """Bytes that a call of attention needs."""
    return point["memory_bytes"]


def peak_of(point: dict[str, Any]) -> float:
    """The most bytes held on the device that ran an encoder."""
    return point["peak_device_memory_bytes"] or point["peak_memory_bytes"]


def curve(points: list[dict[str, Any]], arm: str, figure: Callable[[Any], float]) -> Curve:
    """One figure of the arm's finished points."""
    return {x["length"]: figure(x) for x in points if x["arm"] == arm and not x["failed"]}


def exponent(values: Curve, lengths: list[int]) -> float | None:
    """The least-squares slope on log-log axes. None without all of two or more lengths."""
    if len(lengths) < 2 or not values.keys() >= set(lengths):
        return None
    return float(np.polyfit(np.log(lengths), np.log([values[n] for n in lengths]), 1)[0])


def overtakes(seconds: Curve, full: Curve) -> int | None:
    """The least measured length from which an arm is always the faster, if there is one."""
    first = None
    for length in sorted(seconds.keys() & full.keys(), reverse=True):
        if seconds[length] >= full[length]:
            break
        first = length
    return first


def _measure(what: str, settings: ScalingSettings, arm: str, length: int) -> dict[str, Any]:
    process.say(f"{what} of {arm} at {length:,} tokens")
    point = {"arm": arm, "length": length, "failed": None}
    try:
        return point | process.call(f"bigbird_jax.bench.point:{what}", settings, arm, length)
    except process.BenchmarkFailed as error:
        return point | {"failed": str(error)}
