"""BertSum, XLNet and T-DMCA as arms of the grid."""

import dataclasses
from typing import Any

from bigbird_jax.config import RunConfig
from bigbird_jax.data.corpus import Corpus
from bigbird_jax.data.documents import Document
from bigbird_jax.models.pretrained import Pretrained, find_pretrained
from bigbird_jax.models.pretrained.encoders import find_encoder
from bigbird_jax.systems import transformer
from bigbird_jax.systems.base import Fitted, Loss, RunContext, Summary
from bigbird_jax.systems.bertsum import BertSum
from bigbird_jax.systems.dmca import Dmca
from bigbird_jax.systems.fitting import Fitting, agreed_card
from bigbird_jax.systems.predictor import ModelCard
from bigbird_jax.systems.rival import Rival
from bigbird_jax.systems.xlnet import XLNet

RIVALS: dict[str, type[Rival]] = {"bertsum": BertSum, "xlnet": XLNet, "dmca": Dmca}


def find_checkpoint(system: str, name: str) -> Pretrained | None:
    """What any system with a model starts from, or None for from scratch."""
    if not name:
        return None
    return find_encoder(name, system) if system in RIVALS else find_pretrained(name)


def card_for(config: RunConfig, corpus: Corpus, pretrained: Pretrained | None) -> ModelCard:
    """The card of any system with a model."""
    card = transformer.card_for(config, corpus, pretrained)
    if config.system not in RIVALS:
        return card
    form = {} if pretrained else RIVALS[config.system].FORM
    prefix = card.prefix if config.system == "dmca" else ""
    return ModelCard(dataclasses.replace(card.shape, **form), card.tokenizer, prefix, None)


class RivalSystem:
    """A `System`."""

    _rival: Rival

    def __init__(self, context: RunContext) -> None:
        self._context = context

    def fit(self, corpus: Corpus) -> Fitted:
        context, config = self._context, self._context.config
        pretrained = find_checkpoint(config.system, config.model.init)
        card = agreed_card(context, corpus, lambda: card_for(config, corpus, pretrained))
        self._rival = rival = RIVALS[config.system](card, config, context.seed, context.clock)
        rival.prepare(context, pretrained)
        longest = max((x.article for x in corpus.splits["train"][:32]), key=len)
        changed = Fitting(context, rival).run(
            corpus,
            rival.examples(corpus) if config.train.steps else [],
            rival.batch,
            first_params=lambda: rival.first_params(pretrained),
            rehearse=lambda: rival.summarize(longest),
        )
        size, head_size = rival.sizes()
        return Fitted(config.train.steps, size, changed, head_parameters=head_size)

    def summarize(self, article: str) -> Summary:
        return self._rival.summarize(article)

    def loss(self, document: Document) -> Loss | None:
        """The extractive models' objectives are no cross-entropy of the reference."""
        return self._rival.loss(document) if isinstance(self._rival, Dmca) else None

    def time_at_lengths(self, article: str) -> list[dict[str, Any]]:
        return self._rival.time_at_lengths(article)
