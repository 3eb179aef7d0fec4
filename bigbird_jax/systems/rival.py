"""What BertSum, XLNet and T-DMCA have in common, as models in use."""

import abc
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax

from bigbird_jax.config import Architecture, RunConfig
from bigbird_jax.data import tokens
from bigbird_jax.data.corpus import Corpus
from bigbird_jax.data.documents import Document
from bigbird_jax.models.layers import NO_DROPOUT
from bigbird_jax.models.pretrained import Pretrained
from bigbird_jax.models.spec import Params, Spec
from bigbird_jax.runtime.timing import Clock
from bigbird_jax.systems.base import Loss, RunContext, Summary
from bigbird_jax.systems.predictor import ModelCard, finite_loss, timed_lengths


class Reading(NamedTuple):
    """An article, as much of it as a model reads."""

    inputs: Any
    article_tokens: int
    input_tokens: int
    sentences: Sequence[str] = ()
    """Those that an extractive model chooses from."""


class Rival(abc.ABC):
    """A `Learner` that summarizes in three steps: `read`, `encode` and `write`."""

    FORM: ClassVar[dict[str, Any]] = {}
    """The fields of the architecture that are fixed for a model from scratch."""
    params: Params

    def __init__(self, card: ModelCard, config: RunConfig, seed: int, clock: Clock) -> None:
        self.card, self.config, self.seed, self.clock = card, config, seed, clock
        self.spec: Any = self.spec_for(card.shape, config, seed)
        self._score = clock.compiled(self._summed_loss)
        self._timed_lengths: set[int] = set()

    @staticmethod
    @abc.abstractmethod
    def spec_for(shape: Architecture, config: RunConfig, seed: int) -> Spec:
        """What is trained."""

    @abc.abstractmethod
    def batch(self, examples: list[Any], draws: list[int], pad_fully: bool) -> Any:
        """A `fitting.MakeBatch`."""

    @abc.abstractmethod
    def read(self, article: str, longest: int | None = None) -> Reading:
        """The article's tokens, cut shorter than usual if `longest` says so."""

    @abc.abstractmethod
    def encode(self, reading: Reading) -> Any:
        """All the work whose time grows with the article."""

    @abc.abstractmethod
    def write(self, reading: Reading, encoded: Any, fixed_length: bool = False) -> tuple[str, int]:
        """The summary, and the number of its tokens."""

    def use(self, params: Params) -> None:
        """Sets the weights."""
        self.params = params

    def prepare(self, context: RunContext, pretrained: Pretrained | None) -> None:
        """Whatever comes before the training, each time that a run starts or resumes."""
        return

    def reopen(self, folder: Path) -> None:
        """Reads what `prepare` left in a run's folder."""
        return

    def first_params(self, pretrained: Pretrained | None) -> Params:
        """The weights to train from."""
        return pretrained.params() if pretrained else self.clock.compiled(self.spec.init)()

    def examples(self, corpus: Corpus) -> Sequence[Any]:
        """The training split, as `batch` takes it."""
        return tokens.training_examples(corpus, self.card.tokenizer, self.card.prefix)

    def example(self, document: Document) -> Any:
        """One document, as `batch` takes it."""
        return tokens.tokenize([document], self.card.tokenizer, self.card.prefix)[0]

    def held_out_batch(self, document: Document) -> Any:
        """What `loss` scores."""
        return self.batch([self.example(document)], [0], False)

    def loss(self, document: Document) -> Loss:
        """The model's own objective on a document."""
        batch = self.held_out_batch(document)
        with self.clock.measure():
            nats = float(self._score(self.params, batch))
        return finite_loss(document, nats, int(batch.target_mask_BxT.sum()))

    def summarize(self, article: str) -> Summary:
        """The summary, with the same details as the encoder-decoder's."""
        reading = self.read(article)
        with self.clock.measure() as encoding:
            encoded = jax.block_until_ready(self.encode(reading))
        text, output_tokens = self.write(reading, encoded)
        details = {
            "article_tokens": reading.article_tokens,
            "input_tokens": reading.input_tokens,
            "output_tokens": output_tokens,
            "encode_seconds": encoding.seconds,
        }
        return Summary(text, details)

    def time_at_lengths(self, article: str) -> list[dict[str, Any]]:
        """Seconds to encode and to write, at each length of the trial that the article fills."""
        timings = []
        for length in timed_lengths(self.config, self.read(article).article_tokens):
            reading = self.read(article, length)
            # A program's first call also pays for its memory, so the second is the one kept.
            for _ in range(1 if length in self._timed_lengths else 2):
                with self.clock.measure() as encoding:
                    encoded = jax.block_until_ready(self.encode(reading))
                with self.clock.measure() as writing:
                    _, output_tokens = self.write(reading, encoded, fixed_length=True)
            self._timed_lengths.add(length)
            timings.append(
                {
                    "input_tokens": length,
                    "output_tokens": output_tokens,
                    "encode_seconds": encoding.seconds,
                    "decode_seconds": writing.seconds,
                }
            )
        return timings

    def sizes(self) -> tuple[int, int | None]:
        """The number of all its weights, and of its head's if it has one."""
        return sum(x.size for x in self.params.values()), None

    def extracted(self, reading: Reading, chosen: Iterable[int]) -> tuple[str, int]:
        """The chosen sentences in the order in which they were read, and their tokens."""
        text = "\n".join(reading.sentences[place] for place in sorted(chosen))
        return text, len(self.card.tokenizer.encode(text))

    def _summed_loss(self, params: Params, batch: Any) -> jax.Array:
        return self.spec.bind(params).loss(batch, 0, NO_DROPOUT, False)
