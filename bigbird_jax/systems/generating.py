"""Systems that write their summaries token by token."""

import abc
import dataclasses
import functools
from typing import Any

import jax
from jax import Array

from bigbird_jax.config import DecodeConfig
from bigbird_jax.data.documents import Document
from bigbird_jax.decoding.constraints import Marks, for_article
from bigbird_jax.decoding.search import search
from bigbird_jax.models.spec import Params
from bigbird_jax.systems.base import Loss, RunContext
from bigbird_jax.systems.model import ModelSystem, Reading


class GeneratingSystem(ModelSystem):
    """Its readings' inputs are the ids and their mask, each [1, S]."""

    READS = (
        *ModelSystem.READS,
        *("decode.", "data.max_target_length", "data.num_buckets", "data.prefix"),
    )

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        usual, count = self.config.decode, self.config.eval.timing_tokens
        fixed = dataclasses.replace(usual, min_length=count, max_length=count, pad_short=True)
        self._search, self._search_fixed = (
            self.clock.compiled(functools.partial(self._best_tokens, x)) for x in (usual, fixed)
        )

    @abc.abstractmethod
    def start_decoding(
        self, model: Any, encoded: Any, mask_BxS: Array, decode: DecodeConfig
    ) -> Any:
        """The function that takes one step, and its first cache, as `search` takes them."""

    def generate(self, reading: Reading, encoded: Any, fixed_length: bool = False) -> list[int]:
        """The summary's tokens, without the end token."""
        best = self._search_fixed if fixed_length else self._search
        ids = jax.device_get(best(self.params, encoded, reading.inputs[1]))[0].tolist()
        end = self.card.tokenizer.end_id
        return ids[: [*ids, end].index(end)]

    def write(self, reading: Reading, encoded: Any, fixed_length: bool = False) -> tuple[str, int]:
        ids = self.generate(reading, encoded, fixed_length)
        return self.card.tokenizer.decode(ids).strip(), len(ids)

    def loss(self, document: Document) -> Loss:
        return self.objective(document)

    def _best_tokens(
        self, decode: DecodeConfig, params: Params, encoded: Any, mask_BxS: Array
    ) -> Array:
        step, cache = self.start_decoding(self.spec.bind(params), encoded, mask_BxS, decode)
        tokenizer = self.card.tokenizer
        marks = Marks(tokenizer.start_id, tokenizer.end_id, self.card.first_token)
        return search(step, cache, len(mask_BxS), marks, for_article(decode, mask_BxS.sum(1).min()))
