"""How much a summary copies from its article, and how much it repeats itself."""

import re
from collections.abc import Hashable, Sequence
from typing import Any

from bigbird_jax.text.sentences import split_sentences


def against_article(article: str, summary: str) -> dict[str, Any]:
    """The article's length, and the share of the summary's n-grams that the article lacks."""
    facts: dict[str, Any] = {"article_words": len(article.split())}
    for n in (1, 2, 3):
        own, known = ngrams(summary, n), set(ngrams(article, n))
        facts[f"new_{n}grams"] = sum(x not in known for x in own) / len(own) if own else None
    return facts


def repetition(summary: str) -> dict[str, float | None]:
    """The shares of its n-grams and sentences that repeat an earlier one; None if it has none."""
    sentences = [words for x in split_sentences(summary) if (words := tuple(ngrams(x, 1)))]
    shares = {f"repeated_{n}grams": _repeated(ngrams(summary, n)) for n in (1, 2, 3)}
    return shares | {"repeated_sentences": _repeated(sentences)}


def ngrams(text: str, n: int) -> list[tuple[str, ...]]:
    """Each run of n words, in lower case and without punctuation."""
    words = re.findall(r"\w+", text.lower())
    return list(zip(*(words[i:] for i in range(n)), strict=False))


def _repeated(items: Sequence[Hashable]) -> float | None:
    return 1 - len(set(items)) / len(items) if items else None
