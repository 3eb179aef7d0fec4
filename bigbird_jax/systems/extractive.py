"""The systems with no model, which copy sentences from the article."""

from bigbird_jax.data import first_stage
from bigbird_jax.data.documents import Document
from bigbird_jax.systems.base import System
from bigbird_jax.text.sentences import lead


class Lead(System):
    """The first N sentences."""

    READS = ("lead_sentences",)

    def summarize(self, article: str) -> str:
        return lead(article, self.config.lead_sentences)


class Extractive(System):
    """The sentences that `extract.method` ranks highest. Its first stage does all the work."""

    READS = ("extract.",)

    def first_stage(self, document: Document) -> Document:
        extract = self.config.extract
        return first_stage.extracted(document, extract.method, extract.sentences, self.context.seed)

    def summarize(self, article: str) -> str:
        return article
