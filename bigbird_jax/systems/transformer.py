"""The encoder-decoder as an arm of the grid: from a checkpoint or scratch to fitted weights."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from bigbird_jax.config import RunConfig
from bigbird_jax.data import tokens
from bigbird_jax.data.batches import Batch, examples_at, make_batch
from bigbird_jax.data.corpus import Corpus
from bigbird_jax.data.documents import Document
from bigbird_jax.data.tokens import Example
from bigbird_jax.models.conversion import convert
from bigbird_jax.models.pretrained import Pretrained, find_pretrained
from bigbird_jax.models.spec import Params
from bigbird_jax.systems.base import Fitted, Loss, RunContext, Summary
from bigbird_jax.systems.fitting import Fitting, agreed_card
from bigbird_jax.systems.graph_image import graph_image
from bigbird_jax.systems.predictor import ModelCard, Predictor

# The conversion to AFT runs the model under full attention, and T5 was pretrained at this length.
CALIBRATION_LENGTH = 512


def card_for(config: RunConfig, corpus: Corpus, pretrained: Pretrained | None) -> ModelCard:
    """The checkpoint's shape and tokenizer, or the config's shape and a learned tokenizer."""
    if pretrained is None:
        tokenizer = tokens.learned_tokenizer(corpus, config.model.architecture.vocab_size)
        shape = dataclasses.replace(config.model.architecture, vocab_size=tokenizer.vocab_size)
    else:
        tokenizer, shape = pretrained.tokenizer, pretrained.shape
    prefix = config.data.prefix
    if prefix == "auto":
        prefix = pretrained.prefix if pretrained else ""
    return ModelCard(shape, tokenizer, prefix, next(iter(tokenizer.begin_ids), None))


class TransformerSystem:
    """A `System`."""

    _predictor: Predictor

    def __init__(self, context: RunContext) -> None:
        self._context, self._config, self._clock = context, context.config, context.clock

    def fit(self, corpus: Corpus) -> Fitted:
        context, config = self._context, self._config
        pretrained = find_pretrained(config.model.init) if config.model.init else None
        card = agreed_card(context, corpus, lambda: card_for(config, corpus, pretrained))
        self._predictor = predictor = Predictor(card, config, context.seed, self._clock)
        examples = tokens.training_examples(corpus, card.tokenizer, card.prefix)
        longest = Example(np.resize(examples[0].source, config.data.max_input_length), [])
        changed = Fitting(context, predictor).run(
            corpus,
            examples,
            self._batch,
            first_params=lambda: self._first_params(pretrained, examples),
            rehearse=lambda: predictor.summarize(longest),
        )
        self._draw_graph(max(examples[:32], key=lambda example: len(example.source)))
        size = sum(x.size for x in predictor.params.values())
        return Fitted(config.train.steps, size, changed, predictor.attention_path())

    def summarize(self, article: str) -> Summary:
        return self._predictor.summarize(self._predictor.tokenize(article))

    def loss(self, document: Document) -> Loss:
        return self._predictor.loss(document)

    def time_at_lengths(self, article: str) -> list[dict[str, Any]]:
        return self._predictor.time_at_lengths(self._predictor.tokenize(article))

    def _batch(self, examples: list[Example], draws: list[int], pad_fully: bool) -> Batch:
        data = self._config.data
        data = dataclasses.replace(data, num_buckets=1) if pad_fully else data
        return make_batch(examples, self._predictor.card.tokenizer, data)

    def _first_params(self, pretrained: Pretrained | None, examples: Sequence[Example]) -> Params:
        if pretrained is None:
            return self._clock.compiled(self._predictor.spec.init)()
        few = examples_at(0, examples, self._config.model.calibration_examples, self._context.seed)
        source, source_mask, previous, _, target_mask = self._predictor.batch(
            few, CALIBRATION_LENGTH
        )
        conversion = self._clock.compiled(functools.partial(convert, self._predictor.spec))
        return conversion(pretrained.params(), source, source_mask, previous, target_mask)

    def _draw_graph(self, example: Example) -> None:
        batch = self._predictor.batch([example])
        first_head = self._predictor.picks(batch)[:, 0, 0]
        image = graph_image(
            self._predictor.spec.encoder.pattern, batch.source_mask_BxS.sum(), first_head
        )
        self._context.monitor.image(self._config.train.steps, "block_graph", image)
