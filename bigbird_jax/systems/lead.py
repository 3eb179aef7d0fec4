"""Lead-N: the article's first sentences, a floor to place the other arms by."""

from typing import Any

from bigbird_jax.data.corpus import Corpus
from bigbird_jax.data.documents import Document
from bigbird_jax.systems.base import Fitted, RunContext, Summary
from bigbird_jax.text.sentences import lead


class Lead:
    """A `System` that learns nothing."""

    def __init__(self, context: RunContext) -> None:
        self._count = context.config.lead_sentences

    def fit(self, corpus: Corpus) -> Fitted:
        return Fitted()

    def summarize(self, article: str) -> Summary:
        return Summary(lead(article, self._count), {})

    def loss(self, document: Document) -> None:
        return None

    def time_at_lengths(self, article: str) -> list[dict[str, Any]]:
        return []
