"""Documents, and the sources that yield them."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bigbird_jax.text.stems import ngrams

# An article that holds this share of its summary's 8-word runs would reward copying.
LEAK_LIMIT = 0.4


class Document(NamedTuple):
    """An article and its reference summary."""

    id: str
    article: str
    summary: str
    title: str = ""
    other_summaries: tuple[str, ...] = ()
    """Alternative references. Scores are against the best of all, and training uses `summary`."""


class Skipped(NamedTuple):
    """A record that is not used. Each is counted and reported."""

    reason: str
    where: str


Reader = Callable[[], Iterator[Document | Skipped]]


@dataclasses.dataclass(frozen=True)
class Source:
    """A corpus as its owner keeps it. A lone file has the one split `all`."""

    splits: dict[str, Reader]
    files: list[Path]
    """All that the readers read: if these are unchanged, so are the documents."""
    notes: list[str]
    """What a user should know. Reading may add to them."""


class SkipCount:
    """How many records were skipped for each reason, and where the first few are."""

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}
        self._first: dict[str, list[str]] = {}

    def add(self, skipped: Skipped) -> None:
        """Counts one more."""
        self.counts[skipped.reason] = self.counts.get(skipped.reason, 0) + 1
        if self.counts[skipped.reason] <= 3:
            self._first.setdefault(skipped.reason, []).append(skipped.where)

    def notes(self, split: str) -> list[str]:
        """A sentence for each reason."""
        return [
            f"Skipped {count} in {split} for {reason}: {'; '.join(self._first[reason])}"
            + ("; ..." if count > 3 else ".")
            for reason, count in self.counts.items()
        ]


def sample(documents: Sequence[Document], count: int, seed: int) -> Iterator[Document]:
    """A random sample, or all if `count` is 0. A larger sample begins with the smaller one."""
    order = np.random.RandomState(seed % 2**32).permutation(len(documents))
    return (documents[i] for i in order[: count or None].tolist())


def article_key(article_words: list[str]) -> bytes:
    """The same for two articles that differ only in case, spaces and punctuation."""
    return hashlib.sha256(" ".join(article_words).encode()).digest()[:12]


def is_leaked(summary: list[str], article: list[str]) -> bool:
    """Whether an article's words repeat much of its summary's."""
    n = min(8, len(summary))
    wanted = set(ngrams(summary, n))
    return bool(wanted) and len(wanted.intersection(ngrams(article, n))) >= LEAK_LIMIT * len(wanted)
