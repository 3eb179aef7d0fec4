"""The one sentence splitter, for ROUGE-Lsum and for Lead-N."""

import re

# Both corpora that are lower-cased with spaces around punctuation, and ordinary prose, must split.
_BOUNDARY = re.compile(r"[\r\n]+|(?<=[.!?])\s+")
# A line that stops in mid-sentence, where the next goes on in lower case, is no heading.
_WRAPPED = re.compile(r"(?<![.!?\s]) ?\n(?=[a-z])")
_ABBREVIATION = re.compile(
    r"(?:^|[\s(\[])(?:e\.g|i\.e|al|cf|vs|viz|figs?|eqs?|sec|approx|resp|dr|mrs?|prof|[a-z])\.$",
    re.IGNORECASE,
)


def split_sentences(text: str) -> list[str]:
    """A sentence ends at a line's end, and at . ! or ? before a space unless it is an abbreviation.

    The next word's case does not matter: T5 starts its sentences in lower case, and would
    otherwise be scored on other terms than its references.
    """
    sentences, start, text = [], 0, _WRAPPED.sub(" ", text)
    for boundary in _BOUNDARY.finditer(text):
        # No abbreviation is longer than this, and the limit keeps the search linear.
        tail = text[max(start, boundary.start() - 12) : boundary.start()]
        if {"\n", "\r"} & set(boundary[0]) or not _ABBREVIATION.search(tail):
            sentences.append(text[start : boundary.start()])
            start = boundary.end()
    return [s.strip() for s in [*sentences, text[start:]] if s.strip()]


def lead(text: str, count: int) -> str:
    """The first sentences, one to a line. Headings, which have no full stop, are passed over."""
    sentences = split_sentences(text)
    complete = [s for s in sentences if s.rstrip("\"')]”’").endswith((".", "!", "?"))]  # noqa: RUF001
    return "\n".join((complete or sentences)[:count])
