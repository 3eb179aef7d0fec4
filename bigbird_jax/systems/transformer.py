"""The encoder-decoder as an arm of the grid: from a checkpoint or scratch to fitted weights."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from bigbird_jax.config import RunConfig
from bigbird_jax.data import tokens
from bigbird_jax.data.batches import Batch, examples_at, make_batch
from bigbird_jax.data.corpus import Corpus
from bigbird_jax.data.documents import Document, sample
from bigbird_jax.data.tokens import Example
from bigbird_jax.errors import UserError
from bigbird_jax.models.conversion import convert
from bigbird_jax.models.pretrained import Pretrained, find_pretrained
from bigbird_jax.models.transformer import Params
from bigbird_jax.systems.base import Fitted, Loss, RunContext, Summary
from bigbird_jax.systems.graph_image import graph_image
from bigbird_jax.systems.predictor import ModelCard, Predictor
from bigbird_jax.training.checkpoints import Checkpoints
from bigbird_jax.training.loop import Trainer
from bigbird_jax.training.sharding import layout_for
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
        self._layout = layout_for(context.config, context.hosts)

    def fit(self, corpus: Corpus) -> Fitted:
        context, config = self._context, self._config
        pretrained = find_pretrained(config.model.init) if config.model.init else None
        card = self._card(corpus, pretrained)
        self._predictor = predictor = Predictor(card, config, context.seed, self._clock)
        examples = tokens.training_examples(corpus, card.tokenizer, card.prefix)
        checkpoints = Checkpoints(context.folder / "checkpoints")
        held_out = list(sample(corpus.splits["validation"], config.train.eval_examples, 0))
        trainer = Trainer(
            predictor.spec,
            config.train,
            functools.partial(self._own_batch, examples),
            functools.partial(self._validation_loss, held_out),
            checkpoints,
            self._clock,
            context.monitor,
            self._layout,
        )
        state, is_new = self._start(checkpoints, pretrained, examples)
        if is_new and not config.train.steps:
            trainer.save(state)
        changed = is_new or int(state.step) < config.train.steps

        # A search that fails, or does not fit in memory, should do so before the training.
        with self._predicting(state.params), self._clock.measure():
            predictor.summarize(
                Example(np.resize(examples[0].source, config.data.max_input_length), [])
            )

        predictor.use(self._layout.whole(trainer.train(state).params))
        self._draw_graph(max(examples[:32], key=lambda example: len(example.source)))
        size = sum(x.size for x in predictor.params.values())
        return Fitted(config.train.steps, size, changed, predictor.attention_path())

    def summarize(self, article: str) -> Summary:
        return self._predictor.summarize(self._predictor.tokenize(article))

    def loss(self, document: Document) -> Loss:
        return self._predictor.loss(document)

    def time_at_lengths(self, article: str) -> list[dict[str, Any]]:
        return self._predictor.time_at_lengths(self._predictor.tokenize(article))

    def _card(self, corpus: Corpus, pretrained: Pretrained | None) -> ModelCard:
        folder, hosts = self._context.folder, self._context.hosts
        if hosts.leads and not (folder / "model.json").exists():
            card_for(self._config, corpus, pretrained).save(folder)
        card = ModelCard.load(folder) if hosts.leads else card_for(self._config, corpus, pretrained)
        if hosts.count > 1:
            ids = card.tokenizer.encode_all([corpus.splits["train"][0].article])
            if any(theirs != ids for theirs in hosts.gather(ids)):
                raise UserError("The processes' tokenizers differ. Install the same versions.")
        return card

    def _start(
        self, checkpoints: Checkpoints, pretrained: Pretrained | None, examples: Sequence[Example]
    ) -> tuple[TrainState, bool]:
        """The state to train from, and whether it is a new one. The leader's holds for all."""
        spec, clock, layout = self._predictor.spec, self._clock, self._layout
        begin = functools.partial(initial_state, self._config.train, precision=spec.precision)
        like = jax.eval_shape(lambda: begin(spec.init()))
        restored = checkpoints.restore(like) if layout.hosts.leads else None
        if layout.hosts.any(restored is not None):
            if restored:
                clock.resume(restored[1])
            return layout.place(restored[0] if restored else like), False
        with clock.measure("train_seconds"):
            params = like.params
            if layout.hosts.leads and pretrained:
                params = self._converted(pretrained, examples)
            elif layout.hosts.leads:
                params = clock.compiled(spec.init)()
            params = layout.place(params)
            start = clock.compiled(begin, donate_argnums=0, out_shardings=layout.shardings(like))
            return jax.block_until_ready(start(params)), True

    def _own_batch(self, examples: Sequence[Example], step: int) -> Batch:
        """This process's rows of a step. It reads no other process's documents."""
        train, data = self._config.train, self._config.data
        count, rows = train.batch_size * train.accumulate, self._layout.own_rows(train)
        chosen = examples_at(step, range(len(examples)), count, self._context.seed)
        # A row past the end is a real document, which keeps attention finite, with no loss.
        own = [examples[chosen[min(row, count - 1)]] for row in rows]
        if self._context.hosts.count > 1:
            # All must pad alike, and none knows the lengths of the others' documents.
            data = dataclasses.replace(data, num_buckets=1)
        batch = make_batch(own, self._predictor.card.tokenizer, data)
        is_real_Bx1 = np.array(rows)[:, None] < count
        return batch._replace(target_mask_BxT=batch.target_mask_BxT & is_real_Bx1)

    @contextlib.contextmanager
    def _predicting(self, params: Params) -> Iterator[None]:
        """Lends the predictor whole weights, and frees a gathered copy again for the training."""
        self._predictor.use(self._layout.whole(params))
        yield
        if self._layout.shard_state:
            self._predictor.use({})

    def _converted(self, pretrained: Pretrained, examples: Sequence[Example]) -> Params:
        few = examples_at(0, examples, self._config.model.calibration_examples, self._context.seed)
        source, source_mask, previous, _, target_mask = self._predictor.batch(
            few, CALIBRATION_LENGTH
        )
        conversion = self._clock.compiled(functools.partial(convert, self._predictor.spec))
        return conversion(pretrained.params(), source, source_mask, previous, target_mask)

    def _validation_loss(self, documents: Sequence[Document], params: Params) -> float:
        with self._predicting(params):
            losses = [Loss(*pair) for pair in self._context.hosts.map(self.loss, documents)]
        return sum(loss.nats for loss in losses) / sum(loss.tokens for loss in losses)

    def _draw_graph(self, example: Example) -> None:
        batch = self._predictor.batch([example])
        first_head = self._predictor.picks(batch)[:, 0, 0]
        image = graph_image(
            self._predictor.spec.encoder.pattern, batch.source_mask_BxS.sum(), first_head
        )
        self._context.monitor.image(self._config.train.steps, "block_graph", image)
