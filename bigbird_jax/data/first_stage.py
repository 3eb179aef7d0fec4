"""The extractive stage between a document and a system. No other part sees a scored reference."""

import itertools
import json
import zlib
from collections.abc import Iterable, Sequence

import numpy as np
from tqdm import tqdm

from bigbird_jax.config import RunConfig
from bigbird_jax.config.systems import has_model, ranking_of
from bigbird_jax.data import cache
from bigbird_jax.data.corpus import Corpus, stored
from bigbird_jax.data.documents import Document
from bigbird_jax.text import oracle, ranking
from bigbird_jax.text.sentences import candidates, split_paragraphs


def staged(document: Document, config: RunConfig, seed: int) -> Document:
    """The document with the article that the run's system is given.

    A model gets the paragraphs from the best down, and reads as many as it has room for. An
    extractive arm gets the chosen sentences, in the article's order.
    """
    method = ranking_of(config)
    if config.system == "extractive":
        passages, count = candidates(document.article), config.extract.sentences
        if method == "oracle":
            order: Iterable[int] = oracle.greedy_oracle(passages, document.summary, count)
        else:
            order = _order(passages, document, method, seed)
        order = sorted(itertools.islice(order, count))
    elif method == "identity":
        return document
    else:
        passages = split_paragraphs(document.article)
        order = _order(passages, document, method, seed)
    return document._replace(article="\n".join(passages[place] for place in order))


def staged_corpus(corpus: Corpus, config: RunConfig, seed: int) -> Corpus:
    """What a model learns from: the training and validation splits, after the first stage."""
    if not has_model(config) or (method := ranking_of(config)) == "identity":
        return corpus
    depends_on = [corpus.path.name, method, seed * (method == "random")]

    def rows() -> cache.Rows:
        for split in ("train", "validation"):
            documents = tqdm(corpus.splits[split], "ranking", unit=" documents", delay=3)
            yield from ((split, stored(staged(x, config, seed))) for x in documents)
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
