"""What a corpus is like, before anyone trains on it: measurements, and their text and plot."""

import collections
import dataclasses
from typing import Any

import numpy as np
from spellchecker import SpellChecker
from tqdm import tqdm

from bigbird_jax.data.documents import (
    Document,
    SkipCount,
    Skipped,
    Source,
    article_key,
    is_leaked,
)
from bigbird_jax.metrics import rouge
from bigbird_jax.text.spelling import MUCH_UNSPELLED
from bigbird_jax.text.stems import words
from bigbird_jax.text.tokenizer import Tokenizer

PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "p99": 99, "max": 100}


@dataclasses.dataclass
class SplitTally:
    """Running counts for one split. It keeps a few numbers for each document, and no text."""

    article_words: list[int] = dataclasses.field(default_factory=list)
    summary_words: list[int] = dataclasses.field(default_factory=list)
    unspelled: list[float] = dataclasses.field(default_factory=list)
    articles: set[bytes] = dataclasses.field(default_factory=set)
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    skips: SkipCount = dataclasses.field(default_factory=SkipCount)

    def add(
        self, document: Document, length: int, tokenizer: Tokenizer | None, dictionary: set[str]
    ) -> None:
        """Counts one document. `length` is in the tokenizer's tokens, or else in words."""
        article, summary = words(document.article), words(document.summary)
        self.article_words.append(len(document.article.split()))
        self.summary_words.append(len(document.summary.split()))
        self.articles.add(article_key(article))
        letters = {w: n for w, n in collections.Counter(article).items() if w.isalpha()}
        vocabulary = set(article)
        units = tokenizer.encode(document.article) if tokenizer else document.article.split()
        if tokenizer:
            self.unspelled.append(tokenizer.unspelled_share(document.article))
        self.counts.update(
            cut_off=len(units) > length,
            alphabetic=sum(letters.values()),
            english=sum(n for word, n in letters.items() if word in dictionary),
            summary=len(summary),
            summary_in_article=sum(word in vocabulary for word in summary),
            leaked=is_leaked(summary, article),
            unreadable=not rouge.can_read(document.summary),
        )

    def facts(self) -> dict[str, Any]:
        """The split's part of the JSON. A share of nothing is None."""
        counts, documents = self.counts, len(self.article_words)

        def share(part: int, whole: int) -> float | None:
            return part / whole if whole else None

        def spread(lengths: list[int]) -> dict[str, float] | None:
            return (
                {k: float(np.percentile(lengths, p)) for k, p in PERCENTILES.items()}
                if lengths
                else None
            )

        return {
            "documents": documents,
            "article_words": sum(self.article_words),
            "summary_words": sum(self.summary_words),
            "skipped": sum(self.skips.counts.values()),
            "skipped_for": self.skips.counts,
            "article_length": spread(self.article_words),
            "summary_length": spread(self.summary_words),
            "cut_off_share": share(counts["cut_off"], documents),
            "english_share": share(counts["english"], counts["alphabetic"]),
            "summary_in_article_share": share(counts["summary_in_article"], counts["summary"]),
            "duplicates": documents - len(self.articles),
            "leaked_summaries": counts["leaked"],
            "unreadable_by_rouge": counts["unreadable"],
            "unspelled_share": float(np.mean(self.unspelled)) if self.unspelled else None,
            "unspelled_articles": (
                sum(x >= MUCH_UNSPELLED for x in self.unspelled) if self.unspelled else None
            ),
        }


def tally(source: Source, length: int, tokenizer: Tokenizer | None) -> dict[str, SplitTally]:
    """Reads each split once."""
    # The spelling dictionary leaves out most one-letter words.
    dictionary = {*SpellChecker(language="en").word_frequency.dictionary, "a", "i"}
    tallies = {split: SplitTally() for split in source.splits}
    for split, read in source.splits.items():
        for item in tqdm(read(), f"reading {split}", unit=" documents", delay=3, mininterval=1):
            if isinstance(item, Skipped):
                tallies[split].skips.add(item)
            else:
                tallies[split].add(item, length, tokenizer, dictionary)
    return tallies


def assess(tallies: dict[str, SplitTally], notes: list[str]) -> dict[str, Any]:
    """The facts of each split, the articles that each two share, and warnings."""
    splits, names = {split: each.facts() for split, each in tallies.items()}, list(tallies)
    overlap = {
        f"{a}/{b}": len(tallies[a].articles & tallies[b].articles)
        for i, a in enumerate(names)
        for b in names[i + 1 :]
    }
    warnings = [f"{n:,} articles are in both of {pair}." for pair, n in overlap.items() if n]
    for split, facts in splits.items():
        for key, what in (
            ("duplicates", "articles repeat an earlier one"),
            ("unspelled_articles", "articles have much text that the tokenizer cannot spell"),
            ("leaked_summaries", "summaries are largely repeated in their articles"),
            (
                "unreadable_by_rouge",
                "summaries are in a script that ROUGE cannot read: it sees only a-z and 0-9",
            ),
        ):
            if facts[key]:
                warnings.append(f"In {split}, {facts[key]:,} of {facts['documents']:,} {what}.")
        if not facts["documents"]:
            warnings.append(f"There are no documents in {split}.")
    notes = notes + [note for split, each in tallies.items() for note in each.skips.notes(split)]
    return {"splits": splits, "overlap": overlap, "warnings": warnings, "notes": notes}
