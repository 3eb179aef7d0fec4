"""What a corpus is like, before anyone trains on it: measurements, and their text and plot."""

import collections
import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
from spellchecker import SpellChecker
from tqdm import tqdm

from bigbird_jax.data.documents import Document, SkipCount, Skipped, Source, is_leaked, words
from bigbird_jax.text import rouge

PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "p99": 99, "max": 100}


@dataclasses.dataclass
class SplitTally:
    """Running counts for one split. It keeps a few numbers for each document, and no text."""

    article_words: list[int] = dataclasses.field(default_factory=list)
    summary_words: list[int] = dataclasses.field(default_factory=list)
    articles: set[bytes] = dataclasses.field(default_factory=set)
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    skips: SkipCount = dataclasses.field(default_factory=SkipCount)

    def add(self, document: Document, is_cut_off: bool, dictionary: set[str]) -> None:
        """Counts one document."""
        article, summary = words(document.article), words(document.summary)
        self.article_words.append(len(document.article.split()))
        self.summary_words.append(len(document.summary.split()))
        self.articles.add(hashlib.sha256(" ".join(article).encode()).digest()[:12])
        letters = {w: n for w, n in collections.Counter(article).items() if w.isalpha()}
        vocabulary = set(article)
        self.counts.update(
            cut_off=is_cut_off,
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
        }


def tally(source: Source, is_cut_off: Callable[[str], bool]) -> dict[str, SplitTally]:
    """Reads each split once."""
    # The spelling dictionary leaves out most one-letter words.
    dictionary = {*SpellChecker(language="en").word_frequency.dictionary, "a", "i"}
    tallies = {split: SplitTally() for split in source.splits}
    for split, read in source.splits.items():
        for item in tqdm(read(), f"reading {split}", unit=" documents", delay=3, mininterval=1):
            if isinstance(item, Skipped):
                tallies[split].skips.add(item)
            else:
                tallies[split].add(item, is_cut_off(item.article), dictionary)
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
