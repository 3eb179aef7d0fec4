"""Rankings of N passages by their W content words.

Each returns the passages' indices, from the best down. Ties keep their order.
"""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from bigbird_jax.text.stems import ngrams, words

STOP_WORDS = frozenset(
    """a about above after again against al all also although am among an and any are as at be
    because been before being below between both but by can could did do does during each either et
    for from further had has have having he her here his how however i if in into is it its itself
    may me might more most much must my neither no nor not of off on once only or other our out over
    own same she should since so some such than that the their them then there therefore these they
    this those through thus to too under until up upon us very via was we were what when where
    whereas whether which while who whom whose why will with within without would yet you
    your""".split()  # noqa: SIM905
)
DAMPING = 0.85
# TextRank's memory is quadratic, and no paper has this many sentences.
LONGEST_GRAPH = 5000
QUERY_WORDS = 10


def content_words(text: str) -> list[str]:
    """In lower case, without numbers, single letters or the commonest English words."""
    found = re.findall(r"\b[^\W\d_]\w+", text.casefold())
    return [word for word in found if word not in STOP_WORDS]


def best_first(score_N: np.ndarray) -> list[int]:
    """The indices of the scores, from the highest down."""
    return list(np.argsort(-score_N, kind="stable").tolist())


def tfidf(passages: Sequence[str], title: str) -> list[int]:
    """By the sum over the title's words of count * log(N / passages with it) (Liu et al. 2018).

    With no title, the article's commonest content words stand in for it.
    """
    count_NxW, column = _counts(passages)
    query = [column[word] for word in dict.fromkeys(content_words(title)) if word in column]
    count_NxQ = count_NxW[:, query or best_first(count_NxW.sum(0))[:QUERY_WORDS]].toarray()
    return best_first(count_NxQ @ np.log(len(passages) / (count_NxQ > 0).sum(0)))


def textrank(passages: Sequence[str]) -> list[int]:
    """By PageRank, where shared words join two passages (Mihalcea and Tarau 2004, section 4.1)."""
    count_NxW, _ = _counts(passages[:LONGEST_GRAPH])
    has_NxW, log_N = count_NxW.sign(), np.log(np.maximum(count_NxW.sum(1), 2))
    weight_NxN = (has_NxW @ has_NxW.T).toarray() / (log_N[:, None] + log_N)
    np.fill_diagonal(weight_NxN, 0)
    transition_NxN = weight_NxN / np.maximum(weight_NxN.sum(0), 1e-12)
    size = len(log_N)
    rank_N = np.linalg.solve(np.eye(size) - DAMPING * transition_NxN, np.full(size, 1 - DAMPING))
    # Rounded, so that the solver's noise breaks no tie.
    return best_first(rank_N.round(9)) + list(range(size, len(passages)))


def sumbasic(passages: Sequence[str]) -> Iterator[int]:
    """Of those with the likeliest word, the passage whose words are likeliest on average.

    Its words' probabilities are then squared (Nenkova and Vanderwende 2005).
    """
    count_NxW, _ = _counts(passages)
    probability_W = count_NxW.sum(0) / max(count_NxW.sum(), 1)
    size_N, left_N = np.maximum(count_NxW.sum(1), 1), np.ones(len(passages), bool)
    while (is_left_W := left_N @ count_NxW > 0).any():
        word = np.where(is_left_W, probability_W, -1).argmax()
        has_word_N = count_NxW @ (np.arange(len(probability_W)) == word) > 0
        best = int(np.where(left_N & has_word_N, count_NxW @ probability_W / size_N, -1).argmax())
        yield best
        left_N[best] = False
        probability_W[count_NxW[[best]].indices] **= 2
    yield from np.flatnonzero(left_N).tolist()


def without_repeats(sentences: Sequence[str], order: Sequence[int]) -> Iterator[int]:
    """Trigram blocking: skips each sentence that shares three words in a row with one taken."""
    seen: set[tuple[str, ...]] = set()
    for place in order:
        trigrams = set(ngrams(words(sentences[place]), 3))
        if seen.isdisjoint(trigrams):
            seen |= trigrams
            yield place


def _counts(passages: Sequence[str]) -> tuple[Any, dict[str, int]]:
    """How often each passage has each content word, as a sparse array, and each word's column."""
    column: dict[str, int] = {}
    cells = collections.Counter(
        (row, column.setdefault(word, len(column)))
        for row, passage in enumerate(passages)
        for word in content_words(passage)
    )
    places = np.array(list(cells), int).reshape(-1, 2).T
    values = np.array(list(cells.values()), float)
    return scipy.sparse.csr_array((values, tuple(places)), (len(passages), len(column))), column
