"""The extractive stage between a document and a system. No other part sees a scored reference."""

import copy
import dataclasses
import functools
import itertools
import json
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from bigbird_jax.data import cache
from bigbird_jax.data.corpus import Corpus, from_row, to_row
from bigbird_jax.data.documents import Document
from bigbird_jax.text import oracle, ranking
from bigbird_jax.text.sentences import candidates, split_paragraphs


def ranked(document: Document, method: str, seed: int) -> Document:
    """The document with its paragraphs from the best down. A model reads as many as fit."""
    if method == "identity":
        return document
    paragraphs = split_paragraphs(document.article)
    order = _order(paragraphs, document, method, seed)
    return document._replace(article="\n".join(paragraphs[place] for place in order))


def extracted(document: Document, method: str, count: int, seed: int) -> Document:
    """The document with only its `count` best sentences, in the article's order."""
    sentences = candidates(document.article)
    if method == "oracle":
        order: Iterable[int] = oracle.greedy_oracle(sentences, document.summary, count)
    else:
        order = _order(sentences, document, method, seed)
    chosen = sorted(itertools.islice(order, count))
    return document._replace(article="\n".join(sentences[place] for place in chosen))


def ranked_corpus(corpus: Corpus, method: str, seed: int, count: int) -> Corpus:
    """What a model learns from: the training and validation splits, ranked.

    The first `count` training documents are ranked now and cached, so that no training step waits
    for them. Any other document is ranked only if it is read.
    """
    if method == "identity":
        return corpus
    rank = functools.partial(ranked, method=method, seed=seed)
    depends_on = [corpus.path.name, method, seed if method == "random" else 0]

    def rows() -> cache.Rows:
        first = itertools.islice(corpus.splits["train"], count)
        for document in tqdm(first, "ranking", count, unit=" documents", delay=3):
            yield "train", to_row(rank(document))

    path = cache.entry(corpus.path.parent, "ranked", [*depends_on, count], rows)
    result = copy.copy(corpus)
    result.train_digest = json.dumps(depends_on)
    result.splits = {
        split: _RankedSplit(corpus.splits[split], rank, cache.StoredList(path, split, from_row))
        for split in ("train", "validation")
    }
    return result


@dataclasses.dataclass(frozen=True)
class _RankedSplit(Sequence[Document]):
    documents: Sequence[Document]
    rank: Callable[[Document], Document]
    cached: Sequence[Document]
    """The first documents, ranked already."""

    def __len__(self) -> int:
        return len(self.documents)

    def __getitem__(self, index: Any) -> Any:
        place = range(len(self))[index]
        if isinstance(place, range):
            return [self[i] for i in place]
        return self.cached[place] if place < len(self.cached) else self.rank(self.documents[place])


def _order(passages: Sequence[str], document: Document, method: str, seed: int) -> Iterable[int]:
    """The passages' indices, from the best down."""
    match method:
        case "tfidf":
            return ranking.tfidf(passages, document.title)
        case "textrank":
            return ranking.textrank(passages)
        case "sumbasic":
            return ranking.sumbasic(passages)
        case "oracle":
            return ranking.best_first(oracle.bigram_recall(passages, document.summary))
        case "random":
            checksum = zlib.crc32(document.article.encode(errors="replace"))
            return list(np.random.RandomState([seed, checksum]).permutation(len(passages)))
    return range(len(passages))
