r"""A metric of your own. In a finished study, it scores the saved summaries and trains nothing.

python -m experiments.grid --config examples/my_study.py \
    --config.eval.metrics=my_metric:length_gap,novel_bigrams
"""

from bigbird_jax.metrics import metric


@metric("Length gap", higher_is_better=False)
def length_gap(prediction: str, reference: str, article: str) -> float:
    """By how many words the summary is longer or shorter than the reference."""
    return abs(len(prediction.split()) - len(reference.split()))
