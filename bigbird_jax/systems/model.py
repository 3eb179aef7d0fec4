"""The lifecycle of every system with weights: where they start, training, and timed summaries."""

import abc
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from bigbird_jax.config import Architecture, RunConfig, fields
from bigbird_jax.config.systems import ranking_of
from bigbird_jax.data import tokens
from bigbird_jax.data.corpus import Corpus
from bigbird_jax.data.documents import Document
from bigbird_jax.data.first_stage import ranked_corpus
from bigbird_jax.models.layers import NO_DROPOUT
from bigbird_jax.models.pretrained import Pretrained
from bigbird_jax.models.spec import Params, Spec
from bigbird_jax.runtime.errors import TrainingDiverged, UserError
from bigbird_jax.systems.base import Fitted, Loss, RunContext, Summary, System
from bigbird_jax.systems.card import ModelCard
from bigbird_jax.systems.fitting import Fitting
from bigbird_jax.systems.starts import StoredRun
from bigbird_jax.text.spelling import MARK, MUCH_UNSPELLED

SHORTEST_TIMED = 8
# Stands in where no document is at hand. It has more than 40 tokens.
SAMPLE_TEXT = (
    "We study how a model reads a long document. Earlier methods compare every word with every "
    "other, which is slow. We propose a simpler method and test it on three data sets. The results "
    "show that it is faster and nearly as accurate, although some questions remain open."
)


class Reading(NamedTuple):
    """As much of an article as a model reads."""

    inputs: Any
    """The arrays that `encode` takes."""
    article_tokens: int
    input_tokens: int
    sentences: Sequence[str] = ()
    """Those that an extractive model chooses from."""

    def summary(self, text: str, output_tokens: int, encode_seconds: float) -> Summary:
        """Its summary, with the counts that go into predictions.jsonl."""
        counts = {"article_tokens": self.article_tokens, "input_tokens": self.input_tokens}
        return Summary(
            text, counts | {"output_tokens": output_tokens, "encode_seconds": encode_seconds}
        )


class ModelSystem(System):
    """A subclass gives its `spec_for` and `batch`, and summarizes in three steps: `read`, `encode`
    and `write`. Training, checkpoints, devices and timing come with this class.
    """

    HAS_MODEL = True
    READS: ClassVar[tuple[str, ...]] = (
        *("model.", "train.", "parallel.", "quick_compile"),
        *("data.max_input_length", "extract.method"),
    )
    DEFAULT_INIT: ClassVar[str] = ""
    """What it starts from if `model.init` is left as it is."""
    FORM: ClassVar[dict[str, Any]] = {}
    """The fields of the architecture that are fixed for a model from scratch."""
    HAS_SINUSOIDS: ClassVar[bool] = False
    """Whether it uses sinusoidal positions, whatever the architecture says."""

    card: ModelCard
    spec: Any
    whole_spec: Any
    """The model with any frozen part too, which `spec` leaves out."""
    params: Params

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._summed_loss = self.clock.compiled(self.summed_loss)
        self._timed_lengths: set[int] = set()

    @staticmethod
    @abc.abstractmethod
    def spec_for(shape: Architecture, config: RunConfig, seed: int) -> Spec:
        """What is trained."""

    @abc.abstractmethod
    def batch(self, examples: list[Any], draws: list[int], pad_fully: bool) -> Any:
        """The arrays of a training step.

        `draws` has a number for each example that no other step has, to seed any random choice.
        With `pad_fully`, the shapes must not depend on the examples.
        """

    @abc.abstractmethod
    def read(self, article: str, longest: int | None = None) -> Reading:
        """The article's tokens, cut shorter than usual if `longest` says so."""

    @abc.abstractmethod
    def encode(self, reading: Reading) -> Any:
        """All the work whose time grows with the article."""

    @abc.abstractmethod
    def write(self, reading: Reading, encoded: Any, fixed_length: bool = False) -> tuple[str, int]:
        """The summary, and the number of its tokens."""

    @classmethod
    def complete(cls, config: RunConfig) -> RunConfig:
        if config.model.init == RunConfig().model.init:
            config = fields.replace(config, "model.init", cls.DEFAULT_INIT)
        attention = config.attention.mixer, config.attention.graph
        if not cls.reads(config, "attention.mixer") and attention != ("softmax", "dense"):
            raise UserError(
                f"The system {config.system} has its own attention, and takes no attention.mixer "
                "or attention.graph."
            )
        if cls.HAS_SINUSOIDS and config.model.architecture.width % 2:
            raise UserError(f"The system {config.system} needs an even model.architecture.width.")
        return config

    @classmethod
    def find_pretrained(cls, name: str) -> Pretrained:
        """The checkpoint with this hub id or in this folder."""
        raise UserError(f"{cls.__name__} starts from scratch or from a run, and not from {name}.")

    @classmethod
    def published_shape(cls, name: str) -> Architecture:
        """That checkpoint's shape. An override finds it without fetching the weights."""
        return cls.find_pretrained(name).shape

    @classmethod
    def shape_for(cls, config: RunConfig) -> Architecture:
        """The model's shape, found without documents or weights, unless it starts from a run."""
        if config.model.init:
            return cls.published_shape(config.model.init)
        return dataclasses.replace(config.model.architecture, **cls.FORM)

    @classmethod
    def check(cls, config: RunConfig, shape: Architecture) -> None:
        """Raises `UserError` for a fault that would otherwise show only in the training."""

    @classmethod
    def frozen_params(cls, run: StoredRun) -> Params:
        """The weights that a run keeps outside its training state."""
        return {}

    def prepare(self, corpus: Corpus) -> list[str]:
        config, start, notes = self.config, self.context.start, []
        training = self._ranked(corpus)
        self.set_card(self._new_card(training))
        if isinstance(start, StoredRun):
            jax.eval_shape(self._fit_to_spec, start.spec.shapes, self.calibration([]))
            notes += [f"Warning: {note}" for note in self.start_notes(config.train.steps > 0)]
            old, new = (fields.flatten(x.attention, "attention.") for x in (start.config, config))
            if changes := [f"{k}={x}" for k, x in old.items() if new.get(k) != x]:
                notes += [f"{start.name} was trained with other settings: {', '.join(changes)}."]
        unspelled = map(self.card.tokenizer.unspelled_share, _articles(corpus.scored(config.eval)))
        if garbled := sum(share >= MUCH_UNSPELLED for share in unspelled):
            notes += [
                f"Warning: the tokenizer of {config.model.init} cannot spell much of "
                f"{garbled} of the scored articles, and reads {MARK} in its place."
            ]
        if config.train.steps:
            self.examples(training)
        return notes

    def fit(self, corpus: Corpus) -> Fitted:
        training = self._ranked(corpus)
        self.set_card(self._agreed_card(training))
        changed = self.train(training)
        size = sum(x.size for x in self.whole_spec.shapes.values())
        return Fitted(self.config.train.steps, size, changed)

    def load(self) -> None:
        assert self.context.start is not None
        self.set_card(self._for_this_system(self.context.start.card))
        params = self.starting_params([])
        if not all(np.isfinite(x).all() for x in params.values()):
            raise UserError("The model is damaged: some of its weights are not finite.")
        self.use(jax.device_put(params))

    def start_notes(self, trains_on: bool) -> list[str]:
        """A sentence on each thing about the starting weights that a user may not expect."""
        start = self.context.start
        if not isinstance(start, StoredRun):
            return []
        notes = []
        if start.step < start.config.train.steps:
            notes += [
                f"The run {start.name} is not finished: it has had {start.step} of its "
                f"{start.config.train.steps} steps."
            ]
        if start.seed != self.context.seed and not trains_on:
            notes += [
                f"The run {start.name} has another seed, so any random blocks differ from those "
                f"that it was trained with. To keep them, set seeds to {start.seed}."
            ]
        return notes

    def set_card(self, card: ModelCard) -> None:
        """Settles the model's shape and tokenizer."""
        self.card = card
        self.spec = self.whole_spec = self.spec_for(card.shape, self.config, self.context.seed)

    def use(self, params: Params) -> None:
        """Sets the weights."""
        self.params = params

    def train(self, corpus: Corpus) -> bool:
        """Leaves the system with its final weights, and returns whether it learned just now."""
        documents = corpus.splits["train"]
        return Fitting(self).run(corpus, lambda: self.starting_params(documents))

    def starting_params(self, documents: Sequence[Document]) -> Params:
        """The start's weights, made to fit this model, and fresh ones for any that it lacks."""
        params = self.context.start.params() if self.context.start else {}
        calibration = self.calibration(documents) if params else None
        if calibration is None and _shapes(params) == _shapes(self.whole_spec.shapes):
            return params
        return self.clock.compiled(self._fit_to_spec)(params, calibration)

    def calibration(self, documents: Sequence[Document]) -> Any:
        """The batch that `adapt` needs, from these training documents; None if it needs none."""
        return None

    def adapt(self, params: Params, calibration: Any) -> Params:
        """The start's weights that carry over, changed as this model needs. It runs under jit."""
        return params

    def examples(self, corpus: Corpus) -> Sequence[Any]:
        """The documents that it learns from, as `batch` takes them."""
        card, limit = self.card, self.config.train.documents
        return tokens.training_examples(corpus, card.tokenizer, card.prefix, limit)

    def example(self, document: Document) -> Any:
        """One document, as `batch` takes it."""
        return tokens.tokenize([document], self.card.tokenizer, self.card.prefix)[0]

    def validate(self, documents: Sequence[Document]) -> dict[str, float]:
        """Figures for TensorBoard, by name. Every process calls it, and takes some documents."""
        losses = [Loss(*pair) for pair in self.context.hosts.map(self.objective, documents)]
        count = max(sum(loss.tokens for loss in losses), 1)
        return {"validation/loss": sum(loss.nats for loss in losses) / count}

    def objective(self, document: Document) -> Loss:
        """The model's own loss on a held-out document."""
        batch = self.held_out_batch(document)
        # Its time counts nowhere, but outside a turn it would slow what another run is timing.
        with self.clock.measure():
            nats = float(self.score(batch))
        if not math.isfinite(nats):
            raise TrainingDiverged(
                f"The loss on {document.id} is {nats}. Try a lower train.learning_rate."
            )
        return Loss(nats, int(batch.target_mask_BxT.sum()))

    def held_out_batch(self, document: Document) -> Any:
        """The batch that `objective` scores."""
        return self.batch([self.example(document)], [0], False)

    def score(self, batch: Any) -> jax.Array:
        """The loss under the present weights, summed over the batch's targets."""
        return self._summed_loss(self.params, batch)

    def summed_loss(self, params: Params, batch: Any) -> jax.Array:
        """The same, as a pure function."""
        return self.spec.bind(params).loss(batch, 0, NO_DROPOUT, False)

    def summarize(self, article: str) -> Summary:
        reading = self.read(article)
        with self.clock.measure() as encoding:
            encoded = jax.block_until_ready(self.encode(reading))
        return reading.summary(*self.write(reading, encoded), encoding.seconds)

    def rehearse(self) -> None:
        """Summarizes a text of the greatest length, so that a lack of memory shows early."""
        self.summarize(" ".join([SAMPLE_TEXT] * (self.config.data.max_input_length // 40 + 1)))

    def time_at_lengths(self, article: str) -> list[dict[str, Any]]:
        timings, filled = [], self.read(article).article_tokens
        for halvings in reversed(range(self.config.eval.timing_lengths)):
            length = -(-self.config.data.max_input_length // 2**halvings)
            if not SHORTEST_TIMED <= length <= filled:
                continue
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

    def extracted(self, reading: Reading, chosen: Iterable[int]) -> tuple[str, int]:
        """The chosen sentences in the order in which they were read, and their number of tokens."""
        text = "\n".join(reading.sentences[place] for place in sorted(chosen))
        return text, len(self.card.tokenizer.encode(text))

    def _ranked(self, corpus: Corpus) -> Corpus:
        train, size = self.config.train, len(corpus.splits["train"])
        used = min(train.documents or size, size) if train.steps else 0
        return ranked_corpus(corpus, ranking_of(self.config), self.context.seed, used)

    def _new_card(self, corpus: Corpus) -> ModelCard:
        """The start's shape and tokenizer, or the config's shape and a learned tokenizer."""
        config = self.config
        if self.context.start is not None:
            return self._for_this_system(self.context.start.card)
        tokenizer = tokens.learned_tokenizer(corpus, config.model.architecture.vocab_size)
        shape = dataclasses.replace(self.shape_for(config), vocab_size=tokenizer.vocab_size)
        return self._for_this_system(ModelCard(shape, tokenizer, "", None))

    def _for_this_system(self, card: ModelCard) -> ModelCard:
        """The card with the config's prefix, or with none if the system takes none."""
        config = self.config
        if not self.reads(config, "data.prefix"):
            return dataclasses.replace(card, prefix="", first_token=None)
        prefix = card.prefix if config.data.prefix == "auto" else config.data.prefix
        return dataclasses.replace(card, prefix=prefix)

    def _agreed_card(self, corpus: Corpus) -> ModelCard:
        """The card in the run's folder, or else a new one. All processes must tokenize alike."""
        folder, hosts = self.context.folder, self.context.hosts
        if hosts.leads and not (folder / "model.json").exists():
            self._new_card(corpus).save(folder)
        card = ModelCard.load(folder) if hosts.leads else self._new_card(corpus)
        if hosts.count > 1:
            ids = card.tokenizer.encode_all([SAMPLE_TEXT, *_articles(corpus.splits["train"][:1])])
            if any(theirs != ids for theirs in hosts.gather(ids)):
                raise UserError("The processes' tokenizers differ. Install the same versions.")
        return card

    def _fit_to_spec(self, params: Params, calibration: Any) -> Params:
        given, start = self.adapt(params, calibration) if params else {}, self.context.start
        wanted = _shapes(self.whole_spec.shapes)
        for name, shape in _shapes(given).items():
            if start and wanted.get(name) != shape:
                raise UserError(
                    f"The weights of {start.name} do not fit these settings: {name} has the shape "
                    f"{shape} there, and {wanted.get(name, 'no place')} here. Keep the settings "
                    "that shape it, such as a position bias's form and input length."
                )
        # Under jit, the fresh weights that are replaced are never computed.
        return self.whole_spec.init() | given


# The name that this class was released under.
Rival = ModelSystem


def _shapes(params: Params) -> dict[str, tuple[int, ...]]:
    return {name: x.shape for name, x in params.items()}


def _articles(documents: Iterable[Document]) -> Iterable[str]:
    return (document.article for document in documents)
