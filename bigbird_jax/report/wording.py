"""Numbers, lists and users' text, as the report writes them."""

import math
import re
from collections.abc import Iterable

from bigbird_jax.report.inference import Estimate

MISSING = "-"
LONGEST_LIST = 8
# Controls but tab and newline, overrides of the text's direction, and what is no character.
UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """The text with each control character spelt out, as Python escapes it."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """Printable text, with one space for each run of white space."""
    return " ".join(printable(text).split())


def number(value: float | None, digits: int, sign: str = "") -> str:
    """With so many decimals, or a dash where there is no finite number."""
    if value is None or not math.isfinite(value):
        return MISSING
    return f"{value:{sign}z,.{digits}f}"


def significant(value: float | None) -> str:
    """To three significant figures, with no exponent."""
    if not value or not math.isfinite(value):
        return number(value, 0)
    return number(value, max(0, 2 - math.floor(math.log10(abs(value)))))


def with_margin(estimate: Estimate | None, digits: int, sign: str = "") -> str:
    """Such as "39.2 ± 1.8"."""
    if estimate is None:
        return MISSING
    margin = f" ± {number(estimate.margin, digits)}" if math.isfinite(estimate.margin) else ""
    return number(estimate.value, digits, sign) + margin


def counted(count: int, noun: str) -> str:
    """Such as "1 seed" or "3 seeds"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(items: Iterable[object]) -> str:
    """Such as "a, b and c". A long list ends with how many more there are."""
    texts = list(map(str, items))
    if len(texts) > LONGEST_LIST + 1:
        texts[LONGEST_LIST:] = [f"{len(texts) - LONGEST_LIST} more"]
    *others, last = texts
    return f"{', '.join(others)} and {last}" if others else last
