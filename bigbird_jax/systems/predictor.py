"""An encoder-decoder in use: from an article to its summary, or to its reference's loss."""

import dataclasses
import functools
import json
import math
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from bigbird_jax.config import Architecture, DecodeConfig, RunConfig
from bigbird_jax.data.batches import Batch, make_batch
from bigbird_jax.data.documents import Document
from bigbird_jax.data.tokens import Example, tokenize
from bigbird_jax.decoding.constraints import Marks, for_article
from bigbird_jax.decoding.search import search
from bigbird_jax.models.transformer import ModelSpec, Params
from bigbird_jax.runtime import files
from bigbird_jax.runtime.errors import TrainingDiverged, UserError
from bigbird_jax.runtime.timing import Clock
from bigbird_jax.systems.base import Loss, Summary
from bigbird_jax.text.tokenizer import Tokenizer
from bigbird_jax.training.step import summed_loss

FORMAT_VERSION = 1
SHORTEST_TIMED = 8


@dataclasses.dataclass(frozen=True)
class ModelCard:
    """What a model brings besides its weights. With it, a run's folder needs nothing else."""

    shape: Architecture
    tokenizer: Tokenizer
    prefix: str
    first_token: int | None
    """A token that every summary is made to begin with."""

    def save(self, folder: Path) -> None:
        """Writes tokenizer.json, and then model.json."""
        files.write_text(folder / "tokenizer.json", self.tokenizer.to_json())
        contents = {
            "format_version": FORMAT_VERSION,
            "architecture": dataclasses.asdict(self.shape),
            "ids": {k: getattr(self.tokenizer, k) for k in ("pad_id", "start_id", "end_id")},
            "prefix": self.prefix,
            "first_token": self.first_token,
        }
        files.write_json(folder / "model.json", contents)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """What `save` wrote."""
        try:
            card = json.loads((folder / "model.json").read_bytes())
            if card["format_version"] > FORMAT_VERSION:
                raise ValueError("it was written by a newer bigbird-jax")
            shape, ids = Architecture(**card["architecture"]), card["ids"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"Cannot read {folder / 'model.json'}: {error}.") from error
        tokenizer = Tokenizer.load(folder / "tokenizer.json", **ids)
        return cls(shape, tokenizer, card["prefix"], card["first_token"])

    def spec(self, config: RunConfig, seed: int) -> ModelSpec:
        """The model under a run's attention and lengths."""
        lengths = config.data.max_input_length, config.data.max_target_length
        return ModelSpec(self.shape, config.attention, *lengths, seed, config.model.precision)


def timed_lengths(config: RunConfig, article_tokens: int) -> list[int]:
    """The lengths of the trial that an article fills, from the shortest up."""
    halvings = reversed(range(config.eval.timing_lengths))
    lengths = (-(-config.data.max_input_length // 2**count) for count in halvings)
    return [length for length in lengths if SHORTEST_TIMED <= length <= article_tokens]


def finite_loss(document: Document, nats: float, tokens: int) -> Loss:
    """The loss, unless it shows that the training has diverged."""
    if not math.isfinite(nats):
        raise TrainingDiverged(
            f"The loss on {document.id} is {nats}. Try a lower train.learning_rate."
        )
    return Loss(nats, tokens)


class Predictor:
    """Compiled programs for one model. `use` gives it weights."""

    params: Params

    def __init__(self, card: ModelCard, config: RunConfig, seed: int, clock: Clock) -> None:
        self.card, self.config, self.spec, self._clock = (
            card,
            config,
            card.spec(config, seed),
            clock,
        )
        # Three programs, so that the encoder is compiled once for summaries and losses alike.
        self._encode = clock.compiled(self._memory_and_picks)
        self._search = clock.compiled(functools.partial(self._best_tokens, config.decode))
        count = config.eval.timing_tokens
        fixed = dataclasses.replace(
            config.decode, min_length=count, max_length=count, pad_short=True
        )
        self._search_fixed = clock.compiled(functools.partial(self._best_tokens, fixed))
        self._score = clock.compiled(self._summed_loss)
        self._last_encoded: tuple[bytes, Array] | None = None
        self._timed_lengths: set[int] = set()

    def use(self, params: Params) -> None:
        """Sets the weights."""
        self.params, self._last_encoded = params, None

    def tokenize(self, article: str, summary: str = "") -> Example:
        """The tokens of a whole article, after the model's prefix, and of its summary."""
        return tokenize([Document("", article, summary)], self.card.tokenizer, self.card.prefix)[0]

    def batch(self, examples: list[Example], longest: int | None = None) -> Batch:
        """The examples as the model reads them, cut shorter still if `longest` says so."""
        data = self.config.data
        length = min(data.max_input_length, longest or data.max_input_length)
        return make_batch(
            examples, self.card.tokenizer, dataclasses.replace(data, max_input_length=length)
        )

    def encode(self, batch: Batch) -> tuple[Array, float]:
        """The memory of the batch's sources, and the seconds that it took."""
        with self._clock.measure() as encoding:
            memory, _ = self._encode(self.params, batch.source_BxS, batch.source_mask_BxS)
            memory.block_until_ready()
        self._last_encoded = batch.source_BxS.tobytes(), memory
        return memory, encoding.seconds

    def generate(self, batch: Batch) -> tuple[list[int], float]:
        """The tokens of the first source's summary, before its end, and the encoder's seconds."""
        (memory, seconds), end = self.encode(batch), self.card.tokenizer.end_id
        ids = jax.device_get(self._search(self.params, memory, batch.source_mask_BxS))[0].tolist()
        return ids[: [*ids, end].index(end)], seconds

    def summarize(self, example: Example) -> Summary:
        """The summary of the example's source."""
        batch, tokenizer = self.batch([example]), self.card.tokenizer
        ids, encode_seconds = self.generate(batch)
        details: dict[str, Any] = {
            "article_tokens": len(tokenizer.begin_ids) + len(example.source) + 1,
            "input_tokens": int(batch.source_mask_BxS.sum()),
            "output_tokens": len(ids),
            "encode_seconds": encode_seconds,
        }
        return Summary(tokenizer.decode(ids).strip(), details)

    def time_at_lengths(self, example: Example) -> list[dict[str, Any]]:
        """Seconds to encode and to decode, at each length of the trial that the source fills."""
        timings = []
        for length in timed_lengths(self.config, len(example.source)):
            source, mask = self.batch([example], length)[:2]
            # A program's first call also pays for its memory, so the second is the one kept.
            for _ in range(1 if length in self._timed_lengths else 2):
                with self._clock.measure() as encoding:
                    memory = self._encode(self.params, source, mask)[0].block_until_ready()
                with self._clock.measure() as decoding:
                    self._search_fixed(self.params, memory, mask).block_until_ready()
            self._timed_lengths.add(length)
            timings.append(
                {
                    "input_tokens": length,
                    "output_tokens": self.config.eval.timing_tokens,
                    "encode_seconds": encoding.seconds,
                    "decode_seconds": decoding.seconds,
                }
            )
        return timings

    def attention_path(self) -> str:
        """How the encoder's attention is computed on this device."""
        return self.spec.encoder.path(self.card.shape.head_dim)

    def loss(self, document: Document) -> Loss:
        """The cross-entropy of the document's reference."""
        batch = self.batch([self.tokenize(document.article, document.summary)])
        source, last = batch.source_BxS, self._last_encoded
        # Its time counts nowhere, but outside a turn it would slow what another run is timing.
        with self._clock.measure():
            if last is not None and last[0] == source.tobytes():
                memory = last[1]
            else:
                memory, _ = self._encode(self.params, source, batch.source_mask_BxS)
            nats = float(self._score(self.params, memory, batch))
        return finite_loss(document, nats, int(batch.target_mask_BxT.sum()))

    def picks(self, batch: Batch) -> np.ndarray:
        """[layers, batch, heads, blocks, num_extra]: the extra blocks that the encoder picks."""
        with self._clock.measure():
            _, picks = self._encode(self.params, batch.source_BxS, batch.source_mask_BxS)
            return jax.device_get(picks)

    def _memory_and_picks(self, params: Params, source: Array, mask: Array) -> tuple[Array, Array]:
        memory, trace = self.spec.bind(params).encode(source, mask)
        return memory, trace.extra

    def _best_tokens(
        self, decode: DecodeConfig, params: Params, memory: Array, mask: Array
    ) -> Array:
        tokenizer = self.card.tokenizer
        step, cache = self.spec.bind(params).start_decoding(
            memory, mask, decode.beams, decode.max_length
        )
        marks = Marks(tokenizer.start_id, tokenizer.end_id, self.card.first_token)
        return search(step, cache, len(mask), marks, for_article(decode, mask.sum(1).min()))

    def _summed_loss(self, params: Params, memory: Array, batch: Batch) -> Array:
        logits, _ = self.spec.bind(params).decode(memory, batch.source_mask_BxS, batch.previous_BxT)
        return summed_loss(logits, batch)
