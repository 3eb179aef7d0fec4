"""An article's sentences, laid out in BertSum's windows."""

from collections.abc import Sequence

import numpy as np

from bigbird_jax.models.bertsum import BertSumSpec, Windows
from bigbird_jax.text.tokenizer import Tokenizer


def pack(
    sentences: Sequence[Sequence[int]], tokenizer: Tokenizer, spec: BertSumSpec, longest: int
) -> Windows:
    """One document with no labels: [CLS] ... [SEP] for each of the first sentences that fit.

    No sentence straddles two windows, and one that is longer than a window is cut.
    """
    source_S, sentence_S = np.full(spec.length, tokenizer.pad_id), np.full(spec.length, -1)
    mask_S, segment_S = np.zeros(spec.length, bool), np.zeros(spec.length, int)
    start_T, end, count = np.zeros(spec.max_sentences, int), 0, 0
    for number, words in enumerate(sentences[: spec.max_sentences]):
        ids = [tokenizer.start_id, *words[: min(spec.window, longest) - 2], tokenizer.end_id]
        fits = end % spec.window + len(ids) <= spec.window
        start = end if fits else end + -end % spec.window
        if (end := start + len(ids)) > longest:
            break
        source_S[start:end], mask_S[start:end], segment_S[start:end] = ids, True, number % 2
        sentence_S[start + 1 : end - 1], start_T[number], count = number, start, number + 1
    is_real_T = np.arange(spec.max_sentences) < count
    rows = source_S, mask_S, segment_S, sentence_S, start_T, np.zeros_like(start_T), is_real_T
    return Windows(*(x[None] if x.dtype == bool else x[None].astype(np.int32) for x in rows))
