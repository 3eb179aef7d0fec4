"""BertSum in use: oracle labels to learn from, and the best sentences that repeat no trigram."""

import hashlib
import io
import itertools
import math
import shutil
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array
from tqdm import tqdm

from bigbird_jax.config import Architecture, RunConfig
from bigbird_jax.data import cache
from bigbird_jax.data.batches import examples_at
from bigbird_jax.data.corpus import Corpus, digest
from bigbird_jax.data.documents import Document
from bigbird_jax.models import bertsum
from bigbird_jax.models.bertsum import BertSumSpec, Sentences, Windows
from bigbird_jax.models.pretrained import Pretrained, encoders
from bigbird_jax.models.spec import Params
from bigbird_jax.runtime import files, records
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.systems.base import Fitted, RunContext
from bigbird_jax.systems.card import ModelCard
from bigbird_jax.systems.fitting import Fitting
from bigbird_jax.systems.model import ModelSystem, Reading
from bigbird_jax.systems.starts import StoredRun
from bigbird_jax.systems.windows import pack
from bigbird_jax.text import ranking
from bigbird_jax.text.oracle import greedy_oracle
from bigbird_jax.text.sentences import candidates
from bigbird_jax.training.checkpoints import Checkpoints
from bigbird_jax.training.step import TrainState

# Sentences are padded to a multiple of this, so that the head is compiled only a few times.
SENTENCE_BUCKET = 128
FROZEN = "checkpoints/frozen"
# The vectors of a frozen encoder depend on this code, besides the weights and the settings.
VECTORS_CODE = ("attention/**/*.py", "models/*.py", "text/*.py", "systems/*.py")


class BertSum(ModelSystem):
    """With a frozen encoder, only the head is in the training state."""

    READS = (*ModelSystem.READS, "extract.", "bertsum.")
    DEFAULT_INIT = "distilbert/distilbert-base-uncased"
    HAS_SINUSOIDS = True
    FORM: ClassVar[dict[str, Any]] = bertsum.FORM

    spec: BertSumSpec

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._frozen: Params = {}
        self._cache: Path | None = None
        self._vectors = self.clock.compiled(lambda p, batch: self.whole_spec.bind(p).vectors(batch))
        self._logits = self.clock.compiled(lambda params, *x: self.spec.bind(params).head(*x))

    @staticmethod
    def spec_for(shape: Architecture, config: RunConfig, seed: int) -> BertSumSpec:
        length, precision = config.data.max_input_length, config.model.precision
        return BertSumSpec(shape, config.bertsum, length, seed, precision)

    @classmethod
    def complete(cls, config: RunConfig) -> RunConfig:
        if config.bertsum.head == "conv" and config.model.architecture.width % 4:
            raise UserError("BertSum's conv head needs a model.architecture.width that 4 divides.")
        return super().complete(config)

    @classmethod
    def find_pretrained(cls, name: str) -> Pretrained:
        return encoders.find_encoder(name, "bertsum")

    @classmethod
    def published_shape(cls, name: str) -> Architecture:
        return encoders.published_shape(name, "bertsum")

    @classmethod
    def frozen_params(cls, run: StoredRun) -> Params:
        if not run.config.bertsum.freeze:
            return {}
        whole = cls.spec_for(run.card.shape, run.config, run.seed).thawed()
        return run.restore(FROZEN, _as_state(_encoder_of(whole.shapes)))

    def fit(self, corpus: Corpus) -> Fitted:
        fitted = super().fit(corpus)
        head = (x.size for name, x in self.params.items() if name.startswith("head/"))
        return fitted._replace(head_parameters=sum(head))

    def set_card(self, card: ModelCard) -> None:
        super().set_card(card)
        self.whole_spec = self.spec.thawed()

    def use(self, params: Params) -> None:
        if self.spec.config.freeze:
            self._frozen = _encoder_of(params) or self._frozen
        self.params = {name: x for name, x in params.items() if name not in self._frozen}

    def train(self, corpus: Corpus) -> bool:
        """A frozen encoder first reads each document once, for all the runs that share it."""
        if not self.spec.config.freeze:
            return super().train(corpus)
        self.use(jax.device_put(self.starting_params([])))
        head, folder = self.params, self.context.folder / FROZEN
        is_begun = records.saved_step(self.context.folder) is not None
        if self.context.hosts.leads and not (is_begun and (folder / "0").exists()):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            Checkpoints(folder).save(_as_state(self._frozen), {})
        self._cache = corpus.path.parent / f"vectors-{self._vectors_key()}"
        self._cache.mkdir(exist_ok=True)
        documents, train = self.examples(corpus), self.config.train
        count = min(len(documents), train.steps * train.batch_size * train.accumulate)
        places = examples_at(0, range(len(documents)), count, self.context.seed)
        for place in tqdm(places, "encoding", unit=" documents", delay=3, mininterval=20):
            self._sentences(documents[place])
        return Fitting(self).run(corpus, lambda: head)

    def examples(self, corpus: Corpus) -> Sequence[Document]:
        """Documents, since it tokenizes sentence by sentence as it goes."""
        documents, limit = corpus.splits["train"], self.config.train.documents
        return documents[:limit] if limit else documents

    def example(self, document: Document) -> Document:
        return document

    def batch(self, examples: list[Document], draws: list[int], pad_fully: bool) -> Any:
        row_of = self._sentences if self.spec.config.freeze else self._windows
        rows = [row_of(document) for document in examples]
        most = max(int(row.target_mask_BxT.sum()) for row in rows)
        size = self.spec.max_sentences if pad_fully else self._bucket(most)
        rows = [_resized(row, size) for row in rows]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *rows)

    def read(self, article: str, longest: int | None = None) -> Reading:
        sentences, tokenizer = candidates(article), self.card.tokenizer
        tokens = tokenizer.encode_all(sentences)
        windows = pack(tokens, tokenizer, self.spec, longest or self.spec.max_length)
        total = sum(len(ids) + 2 for ids in tokens)  # With [CLS] and [SEP].
        read = sentences[: windows.target_mask_BxT.sum()]
        return Reading(windows, total, int(windows.source_mask_BxS.sum()), read)

    def encode(self, reading: Reading) -> Array:
        """[1, T]: each sentence's logit."""
        size, windows = self._bucket(len(reading.sentences)), reading.inputs
        vectors = np.asarray(self._vectors(self._frozen | self.params, windows))
        return self._logits(self.params, vectors[:, :size], windows.target_mask_BxT[:, :size])

    def write(
        self, reading: Reading, encoded: Array, fixed_length: bool = False
    ) -> tuple[str, int]:
        order: Any = ranking.best_first(np.asarray(encoded)[0, : len(reading.sentences)])
        if self.spec.config.block_trigrams:
            order = ranking.without_repeats(reading.sentences, order)
        return self.extracted(reading, itertools.islice(order, self.config.extract.sentences))

    def _bucket(self, count: int) -> int:
        return min(math.ceil(count / SENTENCE_BUCKET) * SENTENCE_BUCKET, self.spec.max_sentences)

    def _windows(self, document: Document) -> Windows:
        """The document with the oracle's labels."""
        reading = self.read(document.article)
        labels = greedy_oracle(reading.sentences, document.summary, self.spec.config.labels)
        reading.inputs.target_BxT[0, labels] = 1
        return reading.inputs

    def _sentences(self, document: Document) -> Sentences:
        """The same, after the frozen encoder has read it, now or for an earlier run."""
        assert self._cache is not None
        path = self._cache / f"{digest([document])}.npz"
        try:
            with np.load(path) as stored:
                return Sentences(**stored)
        except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
            pass
        windows = self._windows(document)
        with self.clock.measure():
            vectors = np.asarray(self._vectors(self._frozen | self.params, windows))
        labels, mask = windows.target_BxT, windows.target_mask_BxT
        sentences = _resized(Sentences(vectors, windows.source_mask_BxS, labels, mask), mask.sum())
        np.savez(content := io.BytesIO(), **sentences._asdict())
        files.write_bytes(path, content.getvalue())
        return sentences

    def _vectors_key(self) -> str:
        spec, frozen = self.spec, sorted(self._frozen.items())
        settings = spec.window, spec.max_length, spec.config.labels, spec.precision
        weights = [hashlib.sha256(np.asarray(x).tobytes()).hexdigest() for _, x in frozen]
        depends_on = [settings, repr(spec.shape), weights, self.card.tokenizer.to_json()]
        return cache.key(depends_on, VECTORS_CODE)


def _encoder_of(params: Params) -> Params:
    return {name: x for name, x in params.items() if name.startswith("bert/")}


def _as_state(params: Params) -> TrainState:
    return TrainState(jax.numpy.int32(0), params, ())


def _resized(row: Any, size: int) -> Any:
    """`Windows` or `Sentences`, cut or padded with zeros to T = `size` sentences."""

    def resize(x: np.ndarray) -> np.ndarray:
        x = x[:, :size]
        return np.pad(x, [(0, 0), (0, size - x.shape[1])] + [(0, 0)] * (x.ndim - 2))

    return row._replace(**{name: resize(x) for name, x in row._asdict().items() if "_BxT" in name})
