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
    source_S = np.full(spec.length, tokenizer.pad_id, np.int32)
    sentence_S = np.full(spec.length, -1, np.int32)
    mask_S, segment_S = np.zeros(spec.length, bool), np.zeros(spec.length, np.int32)
    start_T, is_real_T = np.zeros(spec.max_sentences, np.int32), np.zeros(spec.max_sentences, bool)
    end = 0
    for number, words in enumerate(sentences[: spec.max_sentences]):
        ids = [tokenizer.start_id, *words[: min(spec.window, longest) - 2], tokenizer.end_id]
        left_in_window = -end % spec.window
        start = end if len(ids) <= left_in_window else end + left_in_window
        if (end := start + len(ids)) > longest:
            break
        source_S[start:end], mask_S[start:end], segment_S[start:end] = ids, True, number % 2
        sentence_S[start + 1 : end - 1] = number
        start_T[number], is_real_T[number] = start, True
    arrays = source_S, mask_S, segment_S, sentence_S, start_T, np.zeros_like(start_T), is_real_T
    return Windows(*(x[None] for x in arrays))
