"""The extractive stage between a document and a system. No other part sees a scored reference."""

import itertools
import json
import zlib
from collections.abc import Iterable, Sequence

import numpy as np
from tqdm import tqdm

from bigbird_jax.data import cache
from bigbird_jax.data.corpus import Corpus, stored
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


def ranked_corpus(corpus: Corpus, method: str, seed: int) -> Corpus:
    """What a model learns from: the training and validation splits, ranked."""
    if method == "identity":
        return corpus
    depends_on = [corpus.path.name, method, seed * (method == "random")]

    def rows() -> cache.Rows:
        for split in ("train", "validation"):
            documents = tqdm(corpus.splits[split], "ranking", unit=" documents", delay=3)
            yield from ((split, stored(ranked(x, method, seed))) for x in documents)
        yield "facts", json.dumps({"notes": [], "train_digest": json.dumps(depends_on)}).encode()

    return Corpus(cache.entry(corpus.path.parent, "ranked", depends_on, rows))


def _order(passages: Sequence[str], document: Document, method: str, seed: int) -> Iterable[int]:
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
            own = zlib.crc32(document.article.encode(errors="replace"))
            return list(np.random.RandomState([seed, own]).permutation(len(passages)))
    return range(len(passages))
