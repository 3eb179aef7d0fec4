"""The encoder-decoder as an arm of the grid: from weights and documents to summaries."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax import files
from bigbird_jax.data.batches import Batch, documents_at, make_batch
from bigbird_jax.data.corpus import Corpus, Document, sample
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
from bigbird_jax.training.step import initial_state, summed_loss

# The conversion to AFT runs the model under full attention, and T5 was pretrained at this length.
CALIBRATION_LENGTH = 512


class TransformerSystem:
    """A `System`. `fit` gives it its tokenizer, its spec and its weights."""

    tokenizer: Tokenizer
    spec: ModelSpec
    params: Params

    def __init__(self, context: RunContext) -> None:
        self._context, self._config = context, context.config
        # Three programs, so that the encoder is compiled once for summaries and losses alike.
        self._encode = context.clock.compiled(self._memory_and_picks)
        self._search = context.clock.compiled(self._best_tokens)
        self._score = context.clock.compiled(self._summed_loss)
        self._encoded: tuple[bytes, Array] | None = None

    def fit(self, corpus: Corpus) -> Fitted:
        context, config, documents = self._context, self._config, corpus.splits["train"]
        pretrained = find_pretrained(config.model.init) if config.model.init else None
        self._prepare(pretrained, documents)
        held_out = sample(corpus.splits.get("validation", []), config.train.eval_examples, 0)
        count = config.train.batch_size * config.train.accumulate
        trainer = Trainer(
            self.spec,
            config.train,
            lambda step: self._batch(documents_at(step, documents, count, context.seed)),
            functools.partial(self._validation_loss, held_out),
            Checkpoints(context.folder / "checkpoints"),
            context.clock,
            context.monitor,
        )
        start = functools.partial(initial_state, config.train)
        if trainer.checkpoints.exist():
            state, times = trainer.checkpoints.restore(
                jax.eval_shape(lambda: start(self.spec.init()))
            )
            seconds = times["train_seconds"]
            context.clock.compile_seconds += times["compile_seconds"]
        else:
            with context.clock.measure() as span:
                params = self._initial_params(pretrained, documents)
                state = jax.block_until_ready(
                    context.clock.compiled(start, donate_argnums=0)(params)
                )
            seconds = span.seconds
            if not config.train.steps:
                trainer.save(state, seconds)

        # A search that fails, or does not fit in memory, should do so before the training.
        self.params, example = state.params, max(documents[:32], key=lambda d: len(d.article))
        self.summarize(example.article)
        state, seconds = trainer.train(state, seconds)
        self.params, self._encoded = state.params, None
        self._draw_graph(example)
        return Fitted(config.train.steps, seconds, sum(x.size for x in self.params.values()))

    def summarize(self, article: str) -> Summary:
        batch = self._batch([Document("", article, "")])
        with self._context.clock.measure() as encoding:
            memory, _ = self._encode(self.params, batch.source_BxS, batch.source_mask_BxS)
            memory.block_until_ready()
        self._encoded = batch.source_BxS.tobytes(), memory
        tokens = jax.device_get(self._search(self.params, memory, batch.source_mask_BxS))[
            0
        ].tolist()
        tokens = tokens[: [*tokens, self.tokenizer.end_id].index(self.tokenizer.end_id)]
        details = {
            "encode_seconds": encoding.seconds,
            "input_tokens": int(batch.source_mask_BxS.sum()),
            "output_tokens": len(tokens),
        }
        return Summary(self.tokenizer.decode(tokens), details)

    def loss(self, document: Document) -> Loss:
        batch = self._batch([document])
        if self._encoded is not None and self._encoded[0] == batch.source_BxS.tobytes():
            memory = self._encoded[1]
        else:
            memory, _ = self._encode(self.params, batch.source_BxS, batch.source_mask_BxS)
        nats = float(self._score(self.params, memory, batch))
        if not math.isfinite(nats):
            raise TrainingDiverged(
                f"The loss on {document.id} is {nats}. Try a lower train.learning_rate."
            )
        return Loss(nats, int(batch.target_mask_BxT.sum()))

    def _prepare(self, pretrained: Pretrained | None, documents: Sequence[Document]) -> None:
        config, path = self._config, self._context.folder / "tokenizer.json"
        shape = config.model.architecture if pretrained is None else pretrained.shape
        if path.exists():
            self.tokenizer = Tokenizer.load(path)
        else:
            texts = (text for d in documents for text in (d.article, d.summary))
            self.tokenizer = (
                pretrained.tokenizer if pretrained else Tokenizer.train(texts, shape.vocab_size)
            )
            files.write_text(path, self.tokenizer.to_json())
        if pretrained is None:
            shape = dataclasses.replace(shape, vocab_size=self.tokenizer.vocab_size)
        longest = max(config.data.max_target_length, config.decode.max_length)
        self.spec = ModelSpec(
            shape, config.attention, config.data.max_input_length, longest, self._context.seed
        )

    def _initial_params(
        self, pretrained: Pretrained | None, documents: Sequence[Document]
    ) -> Params:
        compiled, data = self._context.clock.compiled, self._config.data
        if pretrained is None:
            return compiled(self.spec.init)()
        data = dataclasses.replace(
            data, max_input_length=min(data.max_input_length, CALIBRATION_LENGTH)
        )
        few = documents_at(
            0, documents, self._config.model.calibration_examples, self._context.seed
        )
        source, source_mask, previous, _, target_mask = make_batch(few, self.tokenizer, data)
        return compiled(functools.partial(convert, self.spec))(
            pretrained.params(), source, source_mask, previous, target_mask
        )

    def _validation_loss(self, documents: Sequence[Document], params: Params) -> float:
        self.params, self._encoded = params, None
        losses = [self.loss(document) for document in documents]
        return sum(loss.nats for loss in losses) / sum(loss.tokens for loss in losses)

    def _draw_graph(self, document: Document) -> None:
        batch = self._batch([document])
        _, extra = self._encode(self.params, batch.source_BxS, batch.source_mask_BxS)
        first_head = jax.device_get(extra)[:, 0, 0]
        image = graph_image(self.spec.encoder.pattern, batch.source_mask_BxS.sum(), first_head)
        self._context.monitor.image(self._config.train.steps, "block_graph", image)

    def _batch(self, documents: Sequence[Document]) -> Batch:
        return make_batch(documents, self.tokenizer, self._config.data)

    def _memory_and_picks(self, params: Params, source: Array, mask: Array) -> tuple[Array, Array]:
        memory, trace = self.spec.bind(params).encode(source, mask)
        return memory, trace.extra

    def _best_tokens(self, params: Params, memory: Array, mask: Array) -> Array:
        decode = self._config.decode
        step, cache = self.spec.bind(params).start_decoding(
            memory, mask, decode.beams, decode.max_length
        )
        start_B = jnp.full(len(mask), self.tokenizer.start_id)
        return search(step, cache, start_B, self.tokenizer.end_id, decode)

    def _summed_loss(self, params: Params, memory: Array, batch: Batch) -> Array:
        logits, _ = self.spec.bind(params).decode(memory, batch.source_mask_BxS, batch.previous_BxT)
        return summed_loss(logits, batch)
