"""How much a summary copies from its article."""

import re
from typing import Any


def against_article(article: str, summary: str) -> dict[str, Any]:
    """The article's length, and the share of the summary's n-grams that the article lacks."""
    facts: dict[str, Any] = {"article_words": len(article.split())}
    for n in (1, 2, 3):
        own, known = ngrams(summary, n), set(ngrams(article, n))
        facts[f"new_{n}grams"] = sum(x not in known for x in own) / len(own) if own else None
    return facts


def ngrams(text: str, n: int) -> list[tuple[str, ...]]:
    """Each run of n words, in lower case and without punctuation."""
    words = re.findall(r"\w+", text.lower())
    return list(zip(*(words[i:] for i in range(n)), strict=False))
