"""Choosing text by its overlap with the reference: BertSum's labels, and the upper bounds."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bigbird_jax.text.stems import stems


class _Overlap(NamedTuple):
    """Counts of the reference's G distinct n-grams, in it and in each of N passages."""

    wanted_G: np.ndarray
    found_NxG: np.ndarray
    size_N: np.ndarray

    def f1_adding_each(self, chosen: list[int]) -> np.ndarray:
        hits_N = np.minimum(self.found_NxG + self.found_NxG[chosen].sum(0), self.wanted_G).sum(1)
        total_N = self.size_N + self.size_N[chosen].sum() + self.wanted_G.sum()
        return 2 * hits_N / np.maximum(total_N, 1)


def greedy_oracle(sentences: Sequence[str], reference: str, count: int) -> list[int]:
    """Adds the sentence that most raises ROUGE-1 + ROUGE-2 F1, until none does (Liu 2019)."""
    overlaps = [_overlap(sentences, reference, n) for n in (1, 2)]
    chosen: list[int] = []
    best = 0.0
    for _ in range(min(count, len(sentences))):
        score_N = np.sum([overlap.f1_adding_each(chosen) for overlap in overlaps], axis=0)
        score_N[chosen] = 0
        if score_N.max() <= best:
            break
        best = score_N.max()
        chosen.append(int(score_N.argmax()))
    return chosen


def bigram_recall(passages: Sequence[str], reference: str) -> np.ndarray:
    """The share of the reference's bigrams that each passage holds (Liu et al. 2018, 4.1)."""
    wanted_G, found_NxG, _ = _overlap(passages, reference, 2)
    return np.minimum(found_NxG, wanted_G).sum(1) / max(wanted_G.sum(), 1)


def _overlap(passages: Sequence[str], reference: str, n: int) -> _Overlap:
    def ngrams(text: str) -> collections.Counter[tuple[str, ...]]:
        words = stems(text)
        return collections.Counter(zip(*(words[i:] for i in range(n)), strict=False))

    wanted, each = ngrams(reference), [ngrams(passage) for passage in passages]
    found = np.array([[counts.get(gram, 0) for gram in wanted] for counts in each], int)
    return _Overlap(
        np.array(list(wanted.values()), int),
        found.reshape(len(each), len(wanted)),
        np.array([counts.total() for counts in each], int),
    )
