"""The encoder-decoder as an arm of the grid: from weights and documents to summaries."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bigbird_jax import files
from bigbird_jax.config import RunConfig
from bigbird_jax.data import tokens
from bigbird_jax.data.batches import Batch, examples_at, make_batch
from bigbird_jax.data.corpus import Corpus
from bigbird_jax.data.documents import Document, sample
from bigbird_jax.data.tokens import Example
from bigbird_jax.decoding.search import search
from bigbird_jax.errors import TrainingDiverged
from bigbird_jax.models.conversion import convert
from bigbird_jax.models.pretrained import Pretrained, find_pretrained
from bigbird_jax.models.transformer import ModelSpec, Params
from bigbird_jax.systems.base import Fitted, Loss, RunContext, Summary
from bigbird_jax.systems.graph_image import graph_image
from bigbird_jax.text.tokenizer import Tokenizer
from bigbird_jax.training.checkpoints import Checkpoints
from bigbird_jax.training.loop import Trainer
from bigbird_jax.training.step import TrainState, initial_state, summed_loss

# The conversion to AFT runs the model under full attention, and T5 was pretrained at this length.
CALIBRATION_LENGTH = 512


def tokenizer_for(config: RunConfig, corpus: Corpus, pretrained: Pretrained | None) -> Tokenizer:
    """The checkpoint's tokenizer, or from scratch one that is learned from the corpus."""
    if pretrained is not None:
        return pretrained.tokenizer
    return tokens.learned_tokenizer(corpus, config.model.architecture.vocab_size)


class TransformerSystem:
    """A `System`. `fit` gives it its tokenizer, its spec and its weights."""

    tokenizer: Tokenizer
    spec: ModelSpec
    params: Params

    def __init__(self, context: RunContext) -> None:
        self._context, self._config, self._clock = context, context.config, context.clock
        # Three programs, so that the encoder is compiled once for summaries and losses alike.
        self._encode = self._clock.compiled(self._memory_and_picks)
        self._search = self._clock.compiled(self._best_tokens)
        self._score = self._clock.compiled(self._summed_loss)
        self._last_encoded: tuple[bytes, Array] | None = None

    def fit(self, corpus: Corpus) -> Fitted:
        context, train, data = self._context, self._config.train, self._config.data
        pretrained = find_pretrained(self._config.model.init) if self._config.model.init else None
        self._prepare(corpus, pretrained)
        examples = tokens.training_examples(corpus, self.tokenizer, data.prefix)
        held_out = list(sample(corpus.splits["validation"], train.eval_examples, 0))
        checkpoints = Checkpoints(context.folder / "checkpoints")
        state = self._start(checkpoints, pretrained, examples)
        trains = int(state.step) < train.steps

        # A search that fails, or does not fit in memory, should do so before the training.
        self._use(state.params)
        longest = Example(np.resize(examples[0].source, data.max_input_length), [])
        self._summarize(self._batch([longest]))

        count = train.batch_size * train.accumulate
        trainer = Trainer(
            self.spec,
            train,
            lambda step: self._batch(examples_at(step, examples, count, context.seed)),
            functools.partial(self._validation_loss, held_out),
            checkpoints,
            self._clock,
            context.monitor,
        )
        self._use(trainer.train(state).params)
        self._draw_graph(max(examples[:32], key=lambda example: len(example.source)))
        return Fitted(train.steps, sum(x.size for x in self.params.values()), trains)

    def summarize(self, article: str) -> Summary:
        example = self._tokenize(Document("", article, ""))
        text, details = self._summarize(self._batch([example]))
        return Summary(text, {"article_tokens": len(example.source) + 1, **details})

    def loss(self, document: Document) -> Loss:
        batch = self._batch([self._tokenize(document)])
        if self._last_encoded is not None and self._last_encoded[0] == batch.source_BxS.tobytes():
            memory = self._last_encoded[1]
        else:
            memory, _ = self._encode(self.params, batch.source_BxS, batch.source_mask_BxS)
        nats = float(self._score(self.params, memory, batch))
        if not math.isfinite(nats):
            raise TrainingDiverged(
                f"The loss on {document.id} is {nats}. Try a lower train.learning_rate."
            )
        return Loss(nats, int(batch.target_mask_BxT.sum()))

    def _prepare(self, corpus: Corpus, pretrained: Pretrained | None) -> None:
        config, path = self._config, self._context.folder / "tokenizer.json"
        if not path.exists():
            files.write_text(path, tokenizer_for(config, corpus, pretrained).to_json())
        self.tokenizer = Tokenizer.load(path)
        own = dataclasses.replace(config.model.architecture, vocab_size=self.tokenizer.vocab_size)
        self.spec = ModelSpec(
            own if pretrained is None else pretrained.shape,
            config.attention,
            config.data.max_input_length,
            config.decoder_length,
            self._context.seed,
        )

    def _start(
        self, checkpoints: Checkpoints, pretrained: Pretrained | None, examples: Sequence[Example]
    ) -> TrainState:
        begin = functools.partial(initial_state, self._config.train)
        if restored := checkpoints.restore(jax.eval_shape(lambda: begin(self.spec.init()))):
            self._clock.resume(restored[1])
            return restored[0]
        with self._clock.measure("train_seconds"):
            params = (
                self._converted(pretrained, examples)
                if pretrained
                else self._clock.compiled(self.spec.init)()
            )
            state = jax.block_until_ready(self._clock.compiled(begin, donate_argnums=0)(params))
        if not self._config.train.steps:
            checkpoints.save(state, self._clock.costs())
        return state

    def _converted(self, pretrained: Pretrained, examples: Sequence[Example]) -> Params:
        config = self._config
        length = min(config.data.max_input_length, CALIBRATION_LENGTH)
        few = examples_at(0, examples, config.model.calibration_examples, self._context.seed)
        source, source_mask, previous, _, target_mask = make_batch(
            few, self.tokenizer, dataclasses.replace(config.data, max_input_length=length)
        )
        conversion = self._clock.compiled(functools.partial(convert, self.spec))
        return conversion(pretrained.params(), source, source_mask, previous, target_mask)

    def _use(self, params: Params) -> None:
        self.params, self._last_encoded = params, None

    def _summarize(self, batch: Batch) -> Summary:
        with self._clock.measure() as encoding:
            memory, _ = self._encode(self.params, batch.source_BxS, batch.source_mask_BxS)
            memory.block_until_ready()
        self._last_encoded = batch.source_BxS.tobytes(), memory
        ids = jax.device_get(self._search(self.params, memory, batch.source_mask_BxS))[0].tolist()
        ids = ids[: [*ids, self.tokenizer.end_id].index(self.tokenizer.end_id)]
        details = {
            "input_tokens": int(batch.source_mask_BxS.sum()),
            "output_tokens": len(ids),
            "encode_seconds": encoding.seconds,
        }
        return Summary(self.tokenizer.decode(ids), details)

    def _validation_loss(self, documents: Sequence[Document], params: Params) -> float:
        self._use(params)
        losses = [self.loss(document) for document in documents]
        return sum(loss.nats for loss in losses) / sum(loss.tokens for loss in losses)

    def _draw_graph(self, example: Example) -> None:
        batch = self._batch([example])
        _, extra = self._encode(self.params, batch.source_BxS, batch.source_mask_BxS)
        first_head = jax.device_get(extra)[:, 0, 0]
        image = graph_image(self.spec.encoder.pattern, batch.source_mask_BxS.sum(), first_head)
        self._context.monitor.image(self._config.train.steps, "block_graph", image)

    def _tokenize(self, document: Document) -> Example:
        return tokens.tokenize([document], self.tokenizer, self._config.data.prefix)[0]

    def _batch(self, examples: Sequence[Example]) -> Batch:
        return make_batch(examples, self.tokenizer, self._config.data)

    def _memory_and_picks(self, params: Params, source: Array, mask: Array) -> tuple[Array, Array]:
        memory, trace = self.spec.bind(params).encode(source, mask)
        return memory, trace.extra

    def _best_tokens(self, params: Params, memory: Array, mask: Array) -> Array:
        decode, model = self._config.decode, self.spec.bind(params)
        step, cache = model.start_decoding(memory, mask, decode.beams, decode.max_length)
        start_B = jnp.full(len(mask), self.tokenizer.start_id)
        return search(step, cache, start_B, self.tokenizer.end_id, decode)

    def _summed_loss(self, params: Params, memory: Array, batch: Batch) -> Array:
        logits, _ = self.spec.bind(params).decode(memory, batch.source_mask_BxS, batch.previous_BxT)
        return summed_loss(logits, batch)
