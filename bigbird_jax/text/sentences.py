"""The one sentence splitter, for ROUGE-Lsum and for every extractive system."""

import functools
import re

import nupunkt.models

from bigbird_jax.text.wrapping import is_complete, unwrap

# Abbreviations in papers. Punkt's own list was learned from law, and has "cancer" and "divide".
ABBREVIATIONS = (
    "al approx ca cf ch chap co corp dept dr ed eds eq eqn eqs etc fig figs inc jr ltd mr mrs "
    "no nos pp prof ref refs resp sec sect sp spp st subsp suppl tab univ viz vol vs wt"
)
SHORTEST_CANDIDATE_WORDS = 5
# A text with no line breaks still needs paragraphs to rank.
LONGEST_PARAGRAPH_WORDS = 300


def split_sentences(text: str) -> list[str]:
    """The sentences of each paragraph, however it is wrapped. A heading is a sentence of its own.

    A sentence may start in lower case, as T5's do and as those of lower-cased corpora do.
    """
    return [sentence for line in unwrap(text).splitlines() for sentence in _sentences_of(line)]


def lead(text: str, count: int) -> str:
    """The first sentences, one to a line. Headings, which have no full stop, are passed over."""
    sentences = split_sentences(text)
    return "\n".join((list(filter(is_complete, sentences)) or sentences)[:count])


def whole_sentences(text: str) -> str:
    """The text without an unfinished last sentence, unless it has no other."""
    *before, last = split_sentences(text) or [""]
    # A cut may fall just after an abbreviation, and only what follows would show that.
    if not before or len(_sentences_of(f"{last} Word")) > 1:
        return text
    # Splitting changes only white space, so the other characters tell where to cut the text.
    kept = len(re.findall(r"\S", "".join(before)))
    return text[: list(re.finditer(r"\S", text))[kept - 1].end()]


def candidates(text: str) -> list[str]:
    """The sentences that an extractive summary may take: no headings, and no scraps."""
    sentences = split_sentences(text)
    long_enough = (s for s in sentences if len(s.split()) >= SHORTEST_CANDIDATE_WORDS)
    return list(filter(is_complete, long_enough)) or sentences


def split_paragraphs(text: str) -> list[str]:
    """A paragraph ends with a line that ends a sentence, so a heading stays with what follows."""
    paragraphs, current, size = [], "", 0
    for line in unwrap(text).splitlines():
        sentences = _sentences_of(line)
        for number, sentence in enumerate(sentences, 1):
            ends_line = number == len(sentences)
            current += sentence + ("\n" if ends_line else " ")
            size += len(sentence.split())
            if (ends_line and is_complete(sentence)) or size >= LONGEST_PARAGRAPH_WORDS:
                paragraphs.append(current.strip())
                current, size = "", 0
    return [*paragraphs, current.strip()] if current else paragraphs


def _sentences_of(line: str) -> list[str]:
    return [sentence.strip() for sentence in _splitter().tokenize(line) if sentence.strip()]


@functools.cache
def _splitter() -> nupunkt.PunktSentenceTokenizer:
    """Punkt (Kiss and Strunk 2006), with the abbreviations of papers and those such as "U.S."."""
    splitter = nupunkt.models.load_default_model()
    dotted = {x for x in splitter.abbreviations if re.fullmatch(r"[a-z]{1,2}(\.[a-z])+", x)}
    splitter.parameters.abbrev_types = dotted | set(ABBREVIATIONS.split())
    splitter.parameters.collocations = set()
    return splitter
