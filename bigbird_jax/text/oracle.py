"""Choosing text by its overlap with the reference: BertSum's labels, and the upper bounds."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bigbird_jax.text.stems import ngrams, stems


class _Overlap(NamedTuple):
    """Counts of the reference's G distinct n-grams, in it and in each of N passages."""

    reference_G: np.ndarray
    passage_NxG: np.ndarray
    size_N: np.ndarray
    """All of each passage's n-grams, in the reference or not."""

    def f1_adding_each(self, chosen: list[int]) -> np.ndarray:
        """[N]: the ROUGE F1 of the chosen passages together with each further one."""
        together_NxG = self.passage_NxG + self.passage_NxG[chosen].sum(0)
        hits_N = np.minimum(together_NxG, self.reference_G).sum(1)
        total_N = self.size_N + self.size_N[chosen].sum() + self.reference_G.sum()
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
    """[N]: the share of the reference's bigrams that each passage holds (Liu et al. 2018, 4.1)."""
    reference_G, passage_NxG, _ = _overlap(passages, reference, 2)
    return np.minimum(passage_NxG, reference_G).sum(1) / max(reference_G.sum(), 1)


def _overlap(passages: Sequence[str], reference: str, n: int) -> _Overlap:
    wanted, *each = (collections.Counter(ngrams(stems(x), n)) for x in (reference, *passages))
    found = np.array([[counts.get(gram, 0) for gram in wanted] for counts in each], int)
    return _Overlap(
        np.array(list(wanted.values()), int),
        found.reshape(len(each), len(wanted)),
        np.array([counts.total() for counts in each], int),
    )
