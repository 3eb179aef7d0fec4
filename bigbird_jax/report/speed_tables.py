"""The tables of time, of its growth with length, and of memory."""

import math

from bigbird_jax.report.arms import Arm
from bigbird_jax.report.exports import Strong, Table
from bigbird_jax.report.quality_tables import gigabytes
from bigbird_jax.report.speed import LINEAR_WITHIN, PARTS, Timing
from bigbird_jax.report.wording import MISSING, figures, number, span, with_margin


def seconds_table(timing: Timing) -> Table:
    """The distribution of each arm's seconds, and its ratio to the baseline's."""
    columns, rows = ["arm", "median", "mean", "skew", "kurtosis", "attention"], []
    for arm in timing.arms:
        x = timing.shapes[arm.name]
        moments = figures(x.median), figures(x.mean), number(x.skew, 2), number(x.kurtosis, 2)
        rows.append([arm.name, *moments, ", ".join(arm.paths) or MISSING])
    note = "From text to text, one paper at a time, without compilation. Kurtosis is the excess."
    if timing.log_ratios:
        columns += [f"ratio to {timing.baseline.name}", "interval", "caution"]
        for row, arm in zip(rows, timing.arms, strict=True):
            row += _ratio(timing, arm)
        if not any(row[-1] for row in rows):
            columns, rows = columns[:-1], [row[:-1] for row in rows]
        note += (
            " A ratio is a geometric mean over papers. Its 95% interval is corrected for every "
            "pair of arms, and allows for variation between runs if some arm has several."
        )
    return Table("Seconds for each summary", columns, rows, note)


def costs_table(timing: Timing) -> Table:
    """Where the time and the memory go."""
    columns = ["arm", "encoding, s", "decoding, s", "tokens in", "tokens out", "training, s"]
    columns += ["compiling, s", "memory, GB", "device memory, GB"]
    rows = [
        [
            arm.name,
            *map(figures, halves(arm) or (None, None)),
            *(number(arm.mean(key), 0) for key in ("input_tokens", "output_tokens")),
            *(figures(arm.cost(key)) for key in ("train_seconds", "compile_seconds")),
            *(number(gigabytes(arm, f"peak_{x}memory_bytes"), 2) for x in ("", "device_")),
        ]
        for arm in timing.arms
    ]
    note = (
        "Encoding, decoding and tokens are means for a summary. Decoding is all the rest of its "
        "time, tokenizing included. Memory is the peak of a whole run, training included."
    )
    return Table("Encoding, decoding, training and memory", columns, rows, note)


def growth_table(timing: Timing) -> Table:
    """The exponent of each part of the time."""
    rows = []
    for name, parts in timing.growth.items():
        encoding = parts["encoding"]
        (*_, before, last), (*_, earlier, latest) = encoding.lengths, encoding.seconds
        rows.append(
            [
                name,
                span(encoding.lengths[0], last, 0),
                *(with_margin(growth.exponent, 2) for growth in parts.values()),
                number(math.log(latest / earlier) / math.log(last / before), 2),
                MISSING if timing.flaw else encoding.verdict,
            ]
        )
    columns = ["arm", "tokens", *PARTS, "encoding, last step", "encoding's growth"]
    note = (
        "The exponent b of seconds = a * tokens ^ b, with 95% intervals, Bonferroni-corrected for "
        f"the table. Linear means that the interval ends at {1 + LINEAR_WITHIN} or below. Fixed "
        "costs flatten the short end, so the slope between the two longest cuts is given too."
    )
    return Table("The fitted exponents", columns, rows, note)


def halves(arm: Arm) -> tuple[float, float] | None:
    """The mean seconds of a summary that go to encoding, and those that do not."""
    encoding, whole = arm.mean("encode_seconds"), arm.mean("seconds")
    return None if encoding is None or whole is None else (encoding, whole - encoding)


def _ratio(timing: Timing, arm: Arm) -> list[str]:
    if (x := timing.log_ratios.get(arm.name)) is None:
        return [MISSING, MISSING, ""]
    interval = MISSING
    # Two papers, or two seeds, can give a margin that is finite and yet overflows.
    if x.margin < math.log(1000):
        interval = f"{figures(math.exp(x.low))} to {figures(math.exp(x.high))}"
    caution = Strong("fused against unfused") if timing.mixes_kernels(arm) else ""
    return [figures(math.exp(x.value)), interval, caution]
