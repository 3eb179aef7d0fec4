"""Telling a line break that only wraps a paragraph from one that ends a heading or a paragraph."""

import itertools
import math
import re

# Text is wrapped at a width between these. Longer lines are paragraphs, and shorter ones a list.
NARROWEST, WIDEST = 25, 200
# In a proportional font, a full line may hold this much less than the longest ones do.
LEAST_FULL = 0.75
_COMPLETE = re.compile(r"""[.!?]["')\]\u201d\u2019]*$""")
# As around a formula or a quotation that was set apart.
_GAP_IN_SENTENCE = re.compile(r"(?<=[,:;])\n\n+(?=[a-z])")
_LIST_ITEM = re.compile(r"[-*\u2022] ")


def is_complete(sentence: str) -> bool:
    """Whether it ends as a sentence does, which a heading does not."""
    return bool(_COMPLETE.search(sentence.rstrip()[-8:]))


def unwrap(text: str) -> str:
    """The text with each hard-wrapped paragraph on one line. Other line breaks stay.

    A break only wraps if the sentence goes on in lower case, or if the text is wrapped and the
    next word would not have fitted on the line.
    """
    if not re.search("[.!?]", text):
        # Lines with no full stop among them are a list, such as a paper's highlights.
        return text
    lines = _GAP_IN_SENTENCE.sub("\n", text).split("\n")
    pairs = list(itertools.pairwise(line.strip() for line in lines))
    margin, pieces = _margin(pairs), lines[:1]
    for (line, following), whole in zip(pairs, lines[1:], strict=True):
        is_before_heading = (
            is_complete(line) and not is_complete(following) and len(following) < margin / 2
        )
        is_full = _needed_width(line, following) >= margin and not is_before_heading
        if is_full or _goes_on(line, following):
            is_in_compound = line.endswith("-") and line[-2:-1].isalnum()
            pieces[-1] = pieces[-1].rstrip()
            pieces += ["" if is_in_compound else " ", whole.lstrip()]
        else:
            pieces += ["\n", whole]
    return "".join(pieces)


def _goes_on(line: str, following: str) -> bool:
    return bool(line) and following[:1].islower() and not is_complete(line)


def _needed_width(line: str, following: str) -> int:
    """How long the line would be with the next word on it, or 0 if no word could follow."""
    if not line or not following or _LIST_ITEM.match(following):
        return 0
    return len(line) + 1 + len(following.split(maxsplit=1)[0])


def _margin(pairs: list[tuple[str, str]]) -> float:
    """The width from which the next word goes on a new line. Infinite if nothing is wrapped."""
    lengths = sorted(len(line) for line, _ in pairs if line)
    width = lengths[len(lengths) * 19 // 20] if lengths else 0
    if not NARROWEST <= width <= WIDEST or not any(is_complete(line) for _, line in pairs):
        return math.inf
    # Lines that surely wrap show where the margin is, so that a long heading is still a heading.
    sure = sorted(_needed_width(*pair) for pair in pairs if _goes_on(*pair))
    margin = max(LEAST_FULL * width, sure[len(sure) // 20] if len(sure) >= 20 else 0)
    unfinished = sum(_needed_width(*pair) >= margin and not is_complete(pair[0]) for pair in pairs)
    return margin if 4 * unfinished >= len(lengths) else math.inf
