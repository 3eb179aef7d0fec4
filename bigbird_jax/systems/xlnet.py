"""XLNet in use: it pretrains on articles, and extracts the sentences that are most typical."""

import itertools
import math
import warnings
from typing import Any, ClassVar

import jax
import numpy as np
import scipy.cluster.vq
from jax import Array

from bigbird_jax.config import Architecture, RunConfig
from bigbird_jax.data.batches import padded
from bigbird_jax.data.corpus import Corpus
from bigbird_jax.data.tokens import Example
from bigbird_jax.models import xlnet
from bigbird_jax.models.pretrained import Pretrained, encoders
from bigbird_jax.models.spec import Params
from bigbird_jax.models.xlnet import Permuted, SegmentMemory, XLNetSpec
from bigbird_jax.systems.base import RunContext
from bigbird_jax.systems.model import ModelSystem, Reading
from bigbird_jax.text.sentences import candidates

CLUSTERING_ROUNDS = 30


class XLNet(ModelSystem):
    """It never learns from a summary."""

    READS = (*ModelSystem.READS, "extract.", "xlnet.")
    DEFAULT_INIT = "xlnet/xlnet-base-cased"
    HAS_SINUSOIDS = True
    FORM: ClassVar[dict[str, Any]] = xlnet.FORM

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._segment = self.clock.compiled(self._content_and_memory)

    @classmethod
    def reads(cls, config: RunConfig, name: str) -> bool:
        """It reads the whole article, unless a first stage has put the best part first."""
        if name == "data.max_input_length":
            return config.extract.method != "identity"
        return super().reads(config, name)

    @classmethod
    def find_pretrained(cls, name: str) -> Pretrained:
        return encoders.find_encoder(name, "xlnet")

    @classmethod
    def published_shape(cls, name: str) -> Architecture:
        return encoders.published_shape(name, "xlnet")

    @staticmethod
    def spec_for(shape: Architecture, config: RunConfig, seed: int) -> XLNetSpec:
        return XLNetSpec(shape, config.xlnet, seed, config.model.precision)

    def prepare(self, corpus: Corpus) -> list[str]:
        notes = super().prepare(corpus)
        if self._limit() is None:
            notes.append(
                "XLNet reads the whole of each article, whatever data.max_input_length is. Only "
                "after a first stage, such as extract.method=tfidf, is its input cut."
            )
        return notes

    def batch(self, examples: list[Example], draws: list[int], pad_fully: bool) -> Permuted:
        """A segment from anywhere in each article, and a random order of its targets."""
        config, pad = self.config.xlnet, self.card.tokenizer.pad_id
        contexts, segments, places = [], [], []
        for example, draw in zip(examples, draws, strict=True):
            ids = np.asarray(example.source[: self._limit()], np.int32)
            random = np.random.RandomState([self.context.seed, *divmod(draw, 2**32)])
            start = random.randint(max(len(ids) - config.segment, 0) + 1)
            segments.append(ids[start : start + config.segment])
            # Reversed here and again below, which puts its padding on the left.
            contexts.append(ids[:start][::-1][: config.memory])
            size = len(segments[-1])
            places.append(random.permutation(size)[: math.ceil(size / config.predict_one_in)])
        context, context_mask = (x[:, ::-1] for x in padded(contexts, config.memory, pad))
        source, source_mask = padded(segments, config.segment, pad)
        place, target_mask = padded(places, self.spec.num_targets, 0)
        return Permuted(context, context_mask, source, source_mask, place, target_mask)

    def read(self, article: str, longest: int | None = None) -> Reading:
        """Its inputs are the ids [S], and the sentence that each belongs to."""
        sentences = candidates(article)
        tokens = self.card.tokenizer.encode_all([f" {sentence}" for sentence in sentences])
        lengths, limit = list(map(len, tokens)), longest or self._limit()
        ids_S = np.fromiter(itertools.chain.from_iterable(tokens), np.int32)[:limit]
        sentence_S = np.repeat(np.arange(len(tokens)), lengths)[:limit]
        read = sentences[: sentence_S.max(initial=0) + 1]
        return Reading((ids_S, sentence_S), sum(lengths), len(ids_S), read)

    def encode(self, reading: Reading) -> np.ndarray:
        """[sentences, E]: the mean of each sentence's states in the last layer."""
        ids, sentence_S = reading.inputs
        config, shape = self.config.xlnet, self.card.shape
        states = np.zeros((shape.encoder_layers, 1, config.memory, shape.width), np.float32)
        memory: Any = SegmentMemory(*jax.device_put((states, np.zeros((1, config.memory), bool))))
        sums_NxE = np.zeros((len(reading.sentences), shape.width))
        for start in range(0, len(ids), config.segment):
            part = slice(start, start + config.segment)
            segment = padded([ids[part]], config.segment, self.card.tokenizer.pad_id)
            content, memory = self._segment(self.params, *segment, memory)
            np.add.at(sums_NxE, sentence_S[part], np.asarray(content)[0, : len(ids[part])])
        return sums_NxE / np.bincount(sentence_S, minlength=len(sums_NxE)).clip(1)[:, None]

    def write(
        self, reading: Reading, encoded: np.ndarray, fixed_length: bool = False
    ) -> tuple[str, int]:
        count = self.config.extract.sentences
        return self.extracted(reading, nearest_to_centres(encoded, count, self.context.seed))

    def _limit(self) -> int | None:
        is_cut = self.reads(self.config, "data.max_input_length")
        return self.config.data.max_input_length if is_cut else None

    def _content_and_memory(
        self, params: Params, ids: Array, mask: Array, memory: SegmentMemory
    ) -> tuple[Array, SegmentMemory]:
        streams = self.spec.bind(params)(ids, mask, memory)
        return streams.content_BxSxE, streams.memory


def nearest_to_centres(vectors_NxE: np.ndarray, count: int, seed: int) -> list[int]:
    """For each of `count` clusters by k-means, the nearest vector that no other has taken."""
    distinct_M = np.sort(np.unique(vectors_NxE, axis=0, return_index=True)[1])
    if len(distinct_M) <= count:
        return list(distinct_M.tolist())
    points_MxE = vectors_NxE[distinct_M]
    with warnings.catch_warnings():
        # A cluster that falls empty keeps its centre, which serves as well.
        warnings.filterwarnings("ignore", "One of the clusters is empty")
        centres_KxE, _ = scipy.cluster.vq.kmeans2(
            points_MxE, count, CLUSTERING_ROUNDS, minit="++", seed=np.random.RandomState(seed)
        )
    chosen: list[int] = []
    for centre_E in centres_KxE:
        distance_M = np.square(points_MxE - centre_E).sum(1)
        distance_M[chosen] = np.inf
        chosen.append(int(distance_M.argmin()))
    return list(distinct_M[chosen].tolist())
