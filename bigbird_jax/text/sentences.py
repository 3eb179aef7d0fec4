"""The one sentence splitter, for ROUGE-Lsum and for every extractive system."""

import re

# Both corpora that are lower-cased with spaces around punctuation, and ordinary prose, must split.
_BOUNDARY = re.compile(r"[\r\n]+|(?<=[.!?])\s+")
# A line that stops in mid-sentence, where the next goes on in lower case, is no heading.
_WRAPPED = re.compile(r"(?<![.!?\s]) ?\n(?=[a-z])")
_ABBREVIATION = re.compile(
    r"(?:^|[\s(\[])(?:e\.g|i\.e|al|cf|vs|viz|figs?|eqs?|sec|approx|resp|dr|mrs?|prof|[a-z])\.$",
    re.IGNORECASE,
)
SHORTEST_CANDIDATE_WORDS = 5
# A text with no line breaks, as from a PDF, still needs paragraphs to rank.
LONGEST_PARAGRAPH_WORDS = 300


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
    return "\n".join((list(filter(_is_complete, sentences)) or sentences)[:count])


def candidates(text: str) -> list[str]:
    """The sentences that an extractive summary may take: no headings, and no scraps."""
    sentences = split_sentences(text)
    long_enough = (s for s in sentences if len(s.split()) >= SHORTEST_CANDIDATE_WORDS)
    return list(filter(_is_complete, long_enough)) or sentences


def split_paragraphs(text: str) -> list[str]:
    """A paragraph ends with a line that ends a sentence, so a heading stays with what follows."""
    paragraphs, current, size = [], "", 0
    for line in _WRAPPED.sub(" ", text).splitlines():
        sentences = split_sentences(line)
        for number, sentence in enumerate(sentences, 1):
            ends_line = number == len(sentences)
            current += sentence + ("\n" if ends_line else " ")
            size += len(sentence.split())
            if (ends_line and _is_complete(sentence)) or size >= LONGEST_PARAGRAPH_WORDS:
                paragraphs.append(current.strip())
                current, size = "", 0
    return paragraphs + [current.strip()] * bool(current)


def _is_complete(sentence: str) -> bool:
    return sentence.rstrip("\"')]”’").endswith((".", "!", "?"))  # noqa: RUF001
