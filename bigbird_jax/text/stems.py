"""A text's words as ROUGE counts them: in lower case, of a-z and 0-9 alone, and stemmed."""

import functools
from typing import Any


def stems(text: str) -> list[str]:
    """The text's stemmed words, in order."""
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
