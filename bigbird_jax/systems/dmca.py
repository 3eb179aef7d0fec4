"""T-D and T-DMCA in use: the summary goes on from the article and a separator."""

import dataclasses
import re
from typing import Any, ClassVar

import numpy as np
from jax import Array

from bigbird_jax.config import Architecture, DecodeConfig, RunConfig
from bigbird_jax.data.batches import bucket, padded
from bigbird_jax.data.documents import Document
from bigbird_jax.data.tokens import Example
from bigbird_jax.models.dmca import KV, DmcaSpec, Sequences
from bigbird_jax.models.spec import Params
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.systems.base import RunContext
from bigbird_jax.systems.generating import GeneratingSystem
from bigbird_jax.systems.model import Reading


class Dmca(GeneratingSystem):
    """The separator is the tokenizer's start token."""

    READS = (*GeneratingSystem.READS, "dmca.")
    # Its arms empty model.init, so the usual checkpoint is one that a user named. It is refused.
    DEFAULT_INIT = RunConfig().model.init
    HAS_SINUSOIDS = True
    FORM: ClassVar[dict[str, Any]] = {"scale_queries": True}

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._keys_and_values = self.clock.compiled(lambda p, *ids: self.spec.bind(p)(*ids)[1])

    @classmethod
    def complete(cls, config: RunConfig) -> RunConfig:
        dmca = config.dmca
        if not re.fullmatch("[LMF]+", dmca.layers):
            raise UserError(
                f"dmca.layers cannot be {dmca.layers!r}. Give a letter for each layer: "
                "L for local, M for memory-compressed or F for full attention."
            )
        if 0 < dmca.experts < dmca.experts_used:
            raise UserError(
                f"dmca.experts ({dmca.experts}) is below dmca.experts_used "
                f"({dmca.experts_used}). Change one of them."
            )
        return super().complete(config)

    @staticmethod
    def spec_for(shape: Architecture, config: RunConfig, seed: int) -> DmcaSpec:
        length = config.data.max_input_length + config.data.max_target_length
        return DmcaSpec(shape, config.dmca, length, seed, config.model.precision)

    def batch(self, examples: list[Example], draws: list[int], pad_fully: bool) -> Sequences:
        """The loss is on the article too, as in the paper."""
        data, tokenizer = self.config.data, self.card.tokenizer
        sources = [x.source[: data.max_input_length] for x in examples]
        # A summary that is cut short loses its end token.
        targets = [[*x.target, tokenizer.end_id][: data.max_target_length] for x in examples]
        pairs = zip(sources, targets, strict=True)
        rows = [np.concatenate([source, [tokenizer.start_id], target]) for source, target in pairs]
        longest = data.max_input_length if pad_fully else bucket(max(map(len, sources)), data)
        ids, mask = padded(rows, longest + 1 + data.max_target_length, tokenizer.pad_id)
        # The separator is no target: the model cannot know where the article was cut.
        is_target = mask[:, 1:] & (ids[:, 1:] != tokenizer.start_id)
        return Sequences(ids[:, :-1], mask[:, 1:], ids[:, 1:], is_target)

    def held_out_batch(self, document: Document) -> Sequences:
        """The summary's tokens alone, so that the loss can stand beside an encoder-decoder's."""
        example = self.example(document)
        batch = self.batch([example], [0], False)
        start = min(len(example.source), self.config.data.max_input_length)
        is_summary_S = np.arange(batch.target_BxT.shape[1]) >= start
        return batch._replace(target_mask_BxT=batch.target_mask_BxT & is_summary_S)

    def read(self, article: str, longest: int | None = None) -> Reading:
        data, source = self.config.data, self.example(Document("", article, "")).source
        data = dataclasses.replace(data, max_input_length=longest or data.max_input_length)
        read = np.array(source[: data.max_input_length], np.int32)
        inputs = padded([read], bucket(len(read), data), self.card.tokenizer.pad_id)
        return Reading(inputs, len(source), len(read))

    def encode(self, reading: Reading) -> list[KV]:
        return self._keys_and_values(self.params, *reading.inputs)

    def start_decoding(
        self, weights: Params, encoded: list[KV], mask_BxS: Array, decode: DecodeConfig
    ) -> Any:
        model = self.spec.bind(weights)
        return model.start_decoding(encoded, mask_BxS.sum(), decode.beams, decode.max_length)

    def summed_loss(self, params: Params, batch: Sequences) -> Array:
        model = self.spec.bind(params)
        return model.summed_loss(model(batch.source_BxS, batch.source_mask_BxS)[0], batch)
