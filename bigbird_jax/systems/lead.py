"""The arms with no model: Lead-N, and those that print what their first stage chose."""

from typing import Any

from bigbird_jax.config import RunConfig
from bigbird_jax.data.corpus import Corpus
from bigbird_jax.data.documents import Document
from bigbird_jax.systems.base import Fitted, RunContext, Summary
from bigbird_jax.text.sentences import lead


def extract(config: RunConfig, article: str) -> Summary:
    """The summary of what the first stage made of an article."""
    return Summary(lead(article, config.lead_sentences) if config.system == "lead" else article, {})


class Lead:
    """A `System` that learns nothing."""

    def __init__(self, context: RunContext) -> None:
        self._config = context.config

    def fit(self, corpus: Corpus) -> Fitted:
        return Fitted()

    def summarize(self, article: str) -> Summary:
        return extract(self._config, article)

    def loss(self, document: Document) -> None:
        return None

    def time_at_lengths(self, article: str) -> list[dict[str, Any]]:
        return []
