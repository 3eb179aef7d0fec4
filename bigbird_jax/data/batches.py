"""Documents as padded arrays, and the order in which training meets them."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bigbird_jax.config import DataConfig
from bigbird_jax.data.corpus import Document
from bigbird_jax.text.tokenizer import Tokenizer


class Batch(NamedTuple):
    """NumPy or JAX arrays. Masks are True on real tokens, and padding is on the right."""

    source_BxS: Any
    source_mask_BxS: Any
    previous_BxT: Any
    """The decoder's input: the start token, then the target."""
    target_BxT: Any
    target_mask_BxT: Any


def make_batch(documents: Sequence[Document], tokenizer: Tokenizer, config: DataConfig) -> Batch:
    """The documents, cut to the maximum lengths and padded to the least bucket that fits."""
    end = [tokenizer.end_id]
    articles = (tokenizer.encode(config.prefix + document.article) for document in documents)
    sources = [ids[: config.max_input_length - 1] + end for ids in articles]
    # A summary that is cut short loses its end token, or the model would learn to stop mid-way.
    targets = [(tokenizer.encode(d.summary) + end)[: config.max_target_length] for d in documents]
    length = bucket(max(map(len, sources)), config)
    target_BxT, target_mask_BxT = _pad(targets, config.max_target_length, tokenizer.pad_id)
    previous_BxT = np.insert(target_BxT[:, :-1], 0, tokenizer.start_id, axis=1)
    return Batch(
        *_pad(sources, length, tokenizer.pad_id), previous_BxT, target_BxT, target_mask_BxT
    )


def bucket(length: int, config: DataConfig) -> int:
    """The least of the maximum input length, its half, its quarter ... that holds `length`."""
    sizes = (-(-config.max_input_length // 2**i) for i in range(config.num_buckets))
    return min(size for size in sizes if size >= length)


def documents_at(step: int, documents: Sequence[Document], count: int, seed: int) -> list[Document]:
    """The documents of a step, counted from 0. It needs no state, so resuming needs only a step."""
    places = (divmod(i, len(documents)) for i in range(step * count, (step + 1) * count))
    return [documents[_order(len(documents), seed, epoch)[place]] for epoch, place in places]


@functools.lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState, unlike Generator, promises the same numbers in every version of NumPy.
    return np.random.RandomState([seed, epoch]).permutation(size)


def _pad(rows: list[list[int]], length: int, pad_id: int) -> tuple[np.ndarray, np.ndarray]:
    ids = np.array([row + [pad_id] * (length - len(row)) for row in rows], np.int32)
    return ids, np.arange(length) < np.array([len(row) for row in rows])[:, None]
