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
from bigbird_jax.models.transformer import ModelSpec, Transformer
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.runtime.plugins import describe_error
from bigbird_jax.systems.base import Fitted, RunContext
from bigbird_jax.systems.generating import GeneratingSystem
from bigbird_jax.systems.graph_image import graph_image
from bigbird_jax.systems.model import SAMPLE_TEXT, Reading

# A conversion runs the model under full attention, and T5 was pretrained at this length.
CALIBRATION_LENGTH = 512


class EncoderDecoder(GeneratingSystem):
    """T5, BART, Pegasus, or a Transformer from scratch."""

    READS = (*GeneratingSystem.READS, "attention.")
    DEFAULT_INIT = RunConfig().model.init

    spec: ModelSpec

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        # The encoder is a program of its own, which summaries and losses share.
        self._encode = self.clock.compiled(self._memory_and_picks)
        self._loss_given_memory = self.clock.compiled(self._decoder_loss)
        self._measure_picks = self.clock.compiled(self._picked_mass)
        self._last_encoded: tuple[bytes, Array] | None = None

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
            names = f"the mixer {config.attention.mixer} and the graph {config.attention.graph}"
            raise UserError(f"Attention with {names} fails. {describe_error(error)}.") from error

    def fit(self, corpus: Corpus) -> Fitted:
        fitted = super().fit(corpus)
        documents = corpus.splits["train"] or corpus.splits[self.config.eval.split]
        self._draw_graph(self.first_stage(max(documents[:32], key=lambda x: len(x.article))))
        return fitted._replace(attention_path=self.attention_path())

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
        self.params, self._last_encoded = params, None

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
        memory, _ = self._encode(self.params, *reading.inputs)
        self._last_encoded = reading.inputs[0].tobytes(), memory
        return memory

    def start_decoding(
        self, model: Transformer, encoded: Array, mask_BxS: Array, decode: DecodeConfig
    ) -> Any:
        return model.start_decoding(encoded, mask_BxS, decode.beams, decode.max_length)

    def score(self, batch: Batch) -> Array:
        """A paper that has just been summarized is not encoded again."""
        if self._last_encoded is not None and self._last_encoded[0] == batch.source_BxS.tobytes():
            memory = self._last_encoded[1]
        else:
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
