"""A text's words, their stems and their n-grams."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any


def words(text: str) -> list[str]:
    """The text's words, in lower case and without punctuation."""
    return re.findall(r"\w+", text.casefold())


def ngrams(items: Sequence[str], n: int) -> Iterator[tuple[str, ...]]:
    """Each run of n words."""
    return zip(*(items[i:] for i in range(n)), strict=False)


def stems(text: str) -> list[str]:
    """The words as ROUGE counts them: in lower case, of a-z and 0-9 alone, and stemmed."""
    return [stem for word in text.split() for stem in _stems_of(word)]


@functools.cache
def stemming_tokenizer() -> Any:
    """The tokenizer of the rouge-score package."""
    # Imported late: it brings in NLTK, which is slow to load, and most commands never score.
    from rouge_score import tokenizers

    return tokenizers.DefaultTokenizer(use_stemmer=True)


@functools.lru_cache(2**17)
def _stems_of(word: str) -> list[str]:
    return list(stemming_tokenizer().tokenize(word))
