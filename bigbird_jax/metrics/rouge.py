"""ROUGE as the summarization literature reports it: stemmed, and Lsum over sentences."""

import functools
from collections.abc import Sequence
from typing import Any

from bigbird_jax.text.sentences import split_sentences
from bigbird_jax.text.stems import stemming_tokenizer

KINDS = ("rouge1", "rouge2", "rougeL", "rougeLsum")
NAMES = tuple(kind + part for kind in KINDS for part in ("", "_precision", "_recall"))
LABELS = {k: {"label": k.replace("rouge", "ROUGE-"), "higher_is_better": True} for k in KINDS}


def rouge(reference: str, prediction: str) -> dict[str, float]:
    """From 0 to 100: F1 under `rouge1`, with `rouge1_precision`, `rouge1_recall`, and so on."""
    scores = _scorer().score(
        *("\n".join(split_sentences(text)) for text in (reference, prediction))
    )
    values = [x for k in KINDS for x in (scores[k].fmeasure, scores[k].precision, scores[k].recall)]
    return {name: 100.0 * value for name, value in zip(NAMES, values, strict=True)}


def best_rouge(references: Sequence[str], prediction: str) -> tuple[int, dict[str, float]]:
    """The place of the reference with the highest ROUGE-1, and all scores against it.

    This is how SciTLDR scores a summary that has several references (Cachola et al. 2020).
    """
    scores = (rouge(reference, prediction) for reference in references)
    return max(enumerate(scores), key=lambda each: each[1]["rouge1"])


def can_read(text: str) -> bool:
    """Whether at least 70% of the text's letters are a to z. ROUGE drops all others."""
    letters = [character for character in text if character.isalpha()]
    return sum(map(str.isascii, letters)) >= 0.7 * len(letters)


@functools.cache
def _scorer() -> Any:
    from rouge_score import rouge_scorer

    return rouge_scorer.RougeScorer(KINDS, tokenizer=stemming_tokenizer())
