"""The encoder-decoder as a system, under any mixer and any selector."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from bigbird_jax.attention.rows import picked_mass
from bigbird_jax.config import Architecture, DecodeConfig, RunConfig
from bigbird_jax.data.batches import Batch, examples_at, make_batch
from bigbird_jax.data.corpus import Corpus
from bigbird_jax.data.documents import Document
from bigbird_jax.data.tokens import Example
from bigbird_jax.models import conversion, pretrained
from bigbird_jax.models.layers import NO_DROPOUT
from bigbird_jax.models.spec import Params, cross_entropy
from bigbird_jax.models.transformer import ModelSpec, PackedWeights
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.runtime.plugins import describe_error
from bigbird_jax.systems.base import Fitted, RunContext, Summary
from bigbird_jax.systems.batches import Batches
from bigbird_jax.systems.generating import GeneratingSystem
from bigbird_jax.systems.graph_image import graph_image
from bigbird_jax.systems.model import SAMPLE_TEXT, Reading

# A conversion runs the model under full attention, and T5 was pretrained at this length.
CALIBRATION_LENGTH = 512

SearchWeights = tuple[Params, PackedWeights]


class EncoderDecoder(GeneratingSystem):
    """T5, BART, Pegasus, or a Transformer from scratch."""

    READS = (*GeneratingSystem.READS, "attention.", "decode.")
    DEFAULT_INIT = RunConfig().model.init

    spec: ModelSpec

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        # The encoder is a program of its own, which summaries and losses share.
        self._encode = self.clock.compiled(self._memory_and_picks)
        self._loss_given_memory = self.clock.compiled(self._decoder_loss)
        self._pack = self.clock.compiled(self._packed)
        self._encode_packed = self.clock.compiled(self.memory)
        self.batches = Batches(self)
        self._measure_picks = self.clock.compiled(self._picked_mass)
        self._last_encoded: dict[bytes, Array] = {}
        self._search_weights: SearchWeights | None = None

    @staticmethod
    def spec_for(shape: Architecture, config: RunConfig, seed: int) -> ModelSpec:
        lengths = config.data.max_input_length, config.data.max_target_length
        return ModelSpec(shape, config.attention, *lengths, seed, config.model.precision)

    @classmethod
    def find_pretrained(cls, name: str) -> pretrained.Pretrained:
        return pretrained.find_pretrained(name)

    @classmethod
    def published_shape(cls, name: str) -> Architecture:
        return pretrained.published_shape(name)

    @classmethod
    def check(cls, config: RunConfig, shape: Architecture) -> None:
        """Traces one layer of each stack, so that a fault in a user's plug-in shows at once."""
        spec, _ = cls.spec_for(shape, config, 0).one_layer()
        try:
            jax.eval_shape(
                lambda x: spec.bind(x).losses(spec.largest_batch(), 0, NO_DROPOUT, False),
                spec.shapes,
            )
        except UserError:
            raise
        except Exception as error:
            attention = config.attention
            names = f"the mixer {attention.mixer} and the graph {attention.graph}"
            if attention.cross_graph != "dense":
                names += f", with {attention.cross_graph} in cross-attention,"
            raise UserError(f"Attention with {names} fails. {describe_error(error)}.") from error

    def fit(self, corpus: Corpus) -> Fitted:
        fitted = super().fit(corpus)
        documents = corpus.splits["train"] or corpus.splits[self.config.eval.split]
        self._draw_graph(self.first_stage(max(documents[:32], key=lambda x: len(x.article))))
        jax.block_until_ready(self.search_weights)
        return fitted._replace(attention_path=self.attention_path())

    def load(self) -> None:
        super().load()
        jax.block_until_ready(self.search_weights)

    def attention_path(self) -> str:
        """The back end that computes the encoder's attention on this device."""
        return self.spec.encoder.path(self.card.shape)

    def start_notes(self, trains_on: bool) -> list[str]:
        notes, old = super().start_notes(trains_on), self._spec_of_start()
        if trains_on:
            return notes
        if conversion.stacks_to_convert(old, self.spec):
            notes += [
                f"An untuned conversion to {self.config.attention.mixer} is not meant to be used, "
                "and its summaries will be poor. Fine-tune it with the grid, then name that run's "
                "folder as the model."
            ]
        elif any(
            ("/selector/" in k or "/mixer/" in k) for k in self.spec.shapes.keys() - old.shapes
        ):
            notes += [
                "The selector or mixer has parameters that are not trained. The grid trains them."
            ]
        return notes

    def use(self, params: Params) -> None:
        self.params, self._last_encoded, self._search_weights = params, {}, None

    @property
    def search_weights(self) -> SearchWeights:
        """The weights and their packed form. `fit` and `load` pack them, outside any timing."""
        if self._search_weights is None:
            self._search_weights = self.params, self._pack(self.params)
        return self._search_weights

    def calibration(self, documents: Sequence[Document]) -> Batch | None:
        if not conversion.stacks_to_convert(self._spec_of_start(), self.spec):
            return None
        chosen = [Document("", SAMPLE_TEXT, SAMPLE_TEXT)]
        if places := range(len(documents))[: self.config.train.documents or None]:
            count, seed = self.config.model.calibration_examples, self.context.seed
            chosen = [documents[place] for place in examples_at(0, places, count, seed)]
        return self._batch(list(map(self.example, chosen)), CALIBRATION_LENGTH)

    def adapt(self, params: Params, calibration: Batch | None) -> Params:
        return conversion.adapt(self._spec_of_start(), self.spec, params, calibration)

    def batch(self, examples: list[Example], draws: list[int], pad_fully: bool) -> Batch:
        data = self.config.data
        data = dataclasses.replace(data, num_buckets=1) if pad_fully else data
        return make_batch(examples, self.card.tokenizer, data)

    def validate(self, documents: Sequence[Document]) -> dict[str, float]:
        """With the share of attention that the selector's picks hold in the first document."""
        figures, pattern = super().validate(documents), self.spec.encoder.pattern
        if pattern is not None and pattern.num_extra and documents:
            with self.clock.measure():
                inputs = self.read(documents[0].article).inputs
                picked, best, rows = map(float, self._measure_picks(self.params, *inputs))
            if best > 0:
                figures["validation/attention_mass"] = picked / rows
                figures["validation/attention_mass_of_oracle"] = picked / best
        return figures

    def read(self, article: str, longest: int | None = None) -> Reading:
        example = self.example(Document("", article, ""))
        source_1xS, mask_1xS = self._batch([example], longest)[:2]
        total = len(self.card.tokenizer.begin_ids) + len(example.source) + 1
        return Reading((source_1xS, mask_1xS), total, int(mask_1xS.sum()))

    def encode(self, reading: Reading) -> Array:
        """The memory, [1, S, E]."""
        if self.search_weights[1].encoder is not None:
            return self._encode_packed(self.search_weights, *reading.inputs)
        memory, _ = self._encode(self.params, *reading.inputs)
        self._last_encoded = {reading.inputs[0].tobytes(): memory}
        return memory

    def start_decoding(
        self, weights: SearchWeights, encoded: Array, mask_BxS: Array, decode: DecodeConfig
    ) -> Any:
        model = self.spec.bind(weights[0])
        return model.start_decoding(encoded, mask_BxS, decode.beams, decode.max_length, weights[1])

    def memory(self, weights: SearchWeights, source_BxS: Array, mask_BxS: Array) -> Array:
        """[B, S, E]: the encoder in the search's precision, as a pure function."""
        model, layers = self.spec.bind(weights[0]), weights[1].encoder
        if layers is not None:
            model.encoder.layers = layers
        return model.encode(source_BxS, mask_BxS)[0]

    @property
    def batch_capacity(self) -> int:
        return self.batches.capacity

    def summarize_batch(self, articles: Sequence[str]) -> list[Summary]:
        if len(articles) == 1:
            return [self.summarize(articles[0])]
        readings = [self.read(article) for article in articles]
        summaries, memories, encode_seconds = self.batches.generate(readings)
        if self.search_weights[1].encoder is None:
            sources = (reading.inputs[0].tobytes() for reading in readings)
            self._last_encoded = dict(zip(sources, memories, strict=True))
        return [
            reading.summary(self.text(ids), len(ids), encode_seconds / len(articles))
            for reading, ids in zip(readings, summaries, strict=True)
        ]

    def score(self, batch: Batch) -> Array:
        """A paper that has just been summarized, unless in int8, is not encoded again."""
        if (memory := self._last_encoded.get(batch.source_BxS.tobytes())) is None:
            memory, _ = self._encode(self.params, batch.source_BxS, batch.source_mask_BxS)
        return self._loss_given_memory(self.params, memory, batch)

    def _batch(self, examples: list[Example], longest: int | None) -> Batch:
        data = self.config.data
        length = min(data.max_input_length, longest or data.max_input_length)
        data = dataclasses.replace(data, max_input_length=length)
        return make_batch(examples, self.card.tokenizer, data)

    def _spec_of_start(self) -> ModelSpec:
        assert self.context.start is not None
        return self.spec_for(self.card.shape, self.context.start.config, self.context.seed)

    def _draw_graph(self, document: Document) -> None:
        reading = self.read(document.article)
        with self.clock.measure():
            picks_YxBxHxNxM = np.asarray(self._encode(self.params, *reading.inputs)[1])
        pattern = self.spec.encoder.pattern
        image = graph_image(pattern, reading.input_tokens, picks_YxBxHxNxM[:, 0, 0])
        self.context.monitor.image(self.config.train.steps, "block_graph", image)

    def _packed(self, params: Params) -> PackedWeights:
        return self.spec.bind(params).pack(int8=self.config.decode.precision == "int8")

    def _memory_and_picks(self, params: Params, source: Array, mask: Array) -> tuple[Array, Array]:
        memory, trace = self.spec.bind(params).encode(source, mask)
        return memory, trace.extra

    def _decoder_loss(self, params: Params, memory: Array, batch: Batch) -> Array:
        logits, _ = self.spec.bind(params).decode(memory, batch.source_mask_BxS, batch.previous_BxT)
        return cross_entropy(logits, batch.target_BxT, batch.target_mask_BxT)

    def _picked_mass(self, params: Params, source: Array, mask: Array) -> list[Array]:
        model = self.spec.bind(params)
        _, trace = model.encode(source, mask)
        sums = model.encoder.over_heads(lambda _, *x: picked_mass(*x), trace, mask)
        return [x.sum() for x in sums]
