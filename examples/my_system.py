"""A system of one's own, which learns from the training papers and has no model."""

import collections
import dataclasses
import json

from bigbird_jax import System
from bigbird_jax.data.corpus import Corpus
from bigbird_jax.text.sentences import split_sentences


class CueWords(System):
    """Copies the sentences whose words are most common in the training summaries."""

    READS = ()

    @dataclasses.dataclass(frozen=True)
    class Options:
        sentences: int = 3

    def fit(self, corpus: Corpus) -> None:
        words = (word for x in corpus.splits["train"] for word in set(x.summary.lower().split()))
        self.counts = collections.Counter(words)
        if self.context.hosts.leads:
            (self.context.folder / "counts.json").write_text(json.dumps(self.counts))

    def load(self) -> None:
        saved = json.loads((self.context.folder / "counts.json").read_text())
        self.counts = collections.Counter(saved)

    def summarize(self, article: str) -> str:
        def score(sentence: str) -> int:
            return sum(self.counts[word] for word in set(sentence.lower().split()))

        sentences = split_sentences(article)
        best = sorted(sentences, key=score, reverse=True)[: self.options.sentences]
        return "\n".join(sentence for sentence in sentences if sentence in best)
