"""The encoder-decoder as an arm of the grid: from a checkpoint or scratch to fitted weights."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bigbird_jax.config import RunConfig
from bigbird_jax.data import tokens
from bigbird_jax.data.batches import examples_at
from bigbird_jax.data.corpus import Corpus
from bigbird_jax.data.documents import Document, sample
from bigbird_jax.data.tokens import Example
from bigbird_jax.models.conversion import convert
from bigbird_jax.models.pretrained import Pretrained, find_pretrained
from bigbird_jax.models.transformer import Params
from bigbird_jax.systems.base import Fitted, Loss, RunContext, Summary
from bigbird_jax.systems.graph_image import graph_image
from bigbird_jax.systems.predictor import ModelCard, Predictor
from bigbird_jax.training.checkpoints import Checkpoints
from bigbird_jax.training.loop import Trainer
from bigbird_jax.training.step import TrainState, initial_state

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
        if not (context.folder / "model.json").exists():
            card_for(config, corpus, pretrained).save(context.folder)
        card = ModelCard.load(context.folder)
        self._predictor = predictor = Predictor(card, config, context.seed, self._clock)
        examples = tokens.training_examples(corpus, card.tokenizer, card.prefix)
        checkpoints = Checkpoints(context.folder / "checkpoints")
        state, is_new = self._start(checkpoints, pretrained, examples)
        changed = is_new or int(state.step) < config.train.steps

        # A search that fails, or does not fit in memory, should do so before the training.
        predictor.use(state.params)
        predictor.summarize(
            Example(np.resize(examples[0].source, config.data.max_input_length), [])
        )

        held_out = list(sample(corpus.splits["validation"], config.train.eval_examples, 0))
        count = config.train.batch_size * config.train.accumulate
        trainer = Trainer(
            predictor.spec,
            config.train,
            lambda step: predictor.batch(examples_at(step, examples, count, context.seed)),
            functools.partial(self._validation_loss, held_out),
            checkpoints,
            self._clock,
            context.monitor,
        )
        predictor.use(trainer.train(state).params)
        self._draw_graph(max(examples[:32], key=lambda example: len(example.source)))
        size = sum(x.size for x in predictor.params.values())
        return Fitted(config.train.steps, size, changed, predictor.attention_path())

    def summarize(self, article: str) -> Summary:
        return self._predictor.summarize(self._predictor.tokenize(article))

    def loss(self, document: Document) -> Loss:
        return self._predictor.loss(document)

    def time_at_lengths(self, article: str) -> list[dict[str, Any]]:
        return self._predictor.time_at_lengths(self._predictor.tokenize(article))

    def _start(
        self, checkpoints: Checkpoints, pretrained: Pretrained | None, examples: Sequence[Example]
    ) -> tuple[TrainState, bool]:
        """The state to train from, and whether it is a new one."""
        config, spec, clock = self._config, self._predictor.spec, self._clock
        begin = functools.partial(initial_state, config.train, precision=spec.precision)
        if restored := checkpoints.restore(jax.eval_shape(lambda: begin(spec.init()))):
            clock.resume(restored[1])
            return restored[0], False
        with clock.measure("train_seconds"):
            params = (
                self._converted(pretrained, examples) if pretrained else clock.compiled(spec.init)()
            )
            state = jax.block_until_ready(clock.compiled(begin, donate_argnums=0)(params))
        if not config.train.steps:
            checkpoints.save(state, clock.costs())
        return state, True

    def _converted(self, pretrained: Pretrained, examples: Sequence[Example]) -> Params:
        few = examples_at(0, examples, self._config.model.calibration_examples, self._context.seed)
        source, source_mask, previous, _, target_mask = self._predictor.batch(
            few, CALIBRATION_LENGTH
        )
        conversion = self._clock.compiled(functools.partial(convert, self._predictor.spec))
        return conversion(pretrained.params(), source, source_mask, previous, target_mask)

    def _validation_loss(self, documents: Sequence[Document], params: Params) -> float:
        self._predictor.use(params)
        losses = [self.loss(document) for document in documents]
        return sum(loss.nats for loss in losses) / sum(loss.tokens for loss in losses)

    def _draw_graph(self, example: Example) -> None:
        batch = self._predictor.batch([example])
        first_head = self._predictor.picks(batch)[:, 0, 0]
        image = graph_image(
            self._predictor.spec.encoder.pattern, batch.source_mask_BxS.sum(), first_head
        )
        self._context.monitor.image(self._config.train.steps, "block_graph", image)
