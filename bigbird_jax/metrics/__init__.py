"""How a summary is scored. A metric is a function (prediction, reference, article) -> float."""

from collections.abc import Callable

from bigbird_jax.metrics import redundancy

__all__ = ["METRICS", "Metric", "metric"]

Metric = Callable[[str, str, str], float]


def metric(label: str = "", higher_is_better: bool = True) -> Callable[[Metric], Metric]:
    """A decorator that gives a metric a display name and a direction. Both are optional."""

    def describe(function: Metric) -> Metric:
        vars(function).update(label=label, higher_is_better=higher_is_better)
        return function

    return describe


@metric("Novel bigrams")
def novel_bigrams(prediction: str, reference: str, article: str) -> float:
    """The share of the summary's bigrams that the article lacks; 0 if it has none."""
    return redundancy.against_article(article, prediction)["new_2grams"] or 0.0


@metric("Repetition", higher_is_better=False)
def repetition(prediction: str, reference: str, article: str) -> float:
    """The share of the summary's bigrams that repeat an earlier one; 0 if it has none."""
    return redundancy.repetition(prediction)["repeated_2grams"] or 0.0


# What `eval.metrics` can name besides ROUGE, with which every run is scored.
METRICS = {"novel_bigrams": novel_bigrams, "repetition": repetition}
