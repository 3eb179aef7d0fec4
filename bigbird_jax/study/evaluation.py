"""Summarizing and scoring a sample of documents, in the same way for every system."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import Any

from bigbird_jax.config.systems import hit_limit, is_upper_bound
from bigbird_jax.data.documents import Document
from bigbird_jax.metrics import rouge
from bigbird_jax.metrics.redundancy import against_article
from bigbird_jax.runtime.monitor import Monitor
from bigbird_jax.study.run_folder import RunFolder
from bigbird_jax.systems.base import RunContext, System, summary_of
from bigbird_jax.text import TEXT_VERSION

# What a line of predictions.jsonl may hold besides the metrics.
LINE_KEYS = (
    *("id", "reference", "references", "best_reference", "prediction", "process", "seconds"),
    *("loss", "loss_tokens", "article_words", "new_1grams", "new_2grams", "new_3grams"),
    *("article_tokens", "input_tokens", "output_tokens", "encode_seconds"),
)


def predict(
    system: System, documents: Sequence[Document], folder: RunFolder, context: RunContext
) -> list[dict[str, Any]]:
    """A line of predictions.jsonl for each document, going on from those already there.

    Processes take the documents in turn. The leader writes the lines, and alone returns them.
    """
    hosts = context.hosts
    predictions = folder.recover_predictions() if hosts.leads else []
    done = hosts.gather(len(predictions))[0]
    with context.monitor.bar("summarize", "paper", len(documents), done) as bar:
        for prediction in hosts.map(functools.partial(_line, system, context), documents[done:]):
            if hosts.leads:
                folder.append_prediction(prediction)
                predictions.append(prediction)
                bar.update()
    return predictions


def _line(system: System, context: RunContext, document: Document) -> dict[str, Any]:
    config = context.config
    with context.clock.measure() as span:
        given = system.first_stage(document)
        summary = summary_of(system, given.article)
    loss = system.loss(given)
    references = [document.summary, *document.other_summaries]
    best, scores = rouge.best_rouge(references, summary.text)
    return {
        "id": document.id,
        "reference": document.summary,
        **({"references": references, "best_reference": best} if references[1:] else {}),
        "prediction": summary.text,
        "hit_limit": hit_limit(config, summary.details.get("output_tokens", 0)),
        "upper_bound": is_upper_bound(config),
        "text_version": TEXT_VERSION,
        "seconds": None if system.IS_OUTSIDE else span.seconds,
        "process": context.hosts.rank,
        **summary.details,
        **against_article(document.article, summary.text),
        "loss": None if loss is None else loss.nats / loss.tokens,
        "loss_tokens": None if loss is None else loss.tokens,
        **scores,
    }


def length_trial(system: System, documents: Sequence[Document], count: int) -> list[dict[str, Any]]:
    """Timings of the longest documents at several lengths, since most are cut to just one."""
    longest = sorted(documents, key=lambda document: -len(document.article))[:count]
    return [{"id": x.id, **timing} for x in longest for timing in system.time_at_lengths(x.article)]


def aggregate(predictions: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Means over documents, except for the loss, which is a mean over tokens."""

    def column(name: str) -> list[Any]:
        return [prediction[name] for prediction in predictions]

    loss = perplexity = None
    seconds = column("seconds")
    if predictions[0]["loss"] is not None:
        loss = statistics.fmean(column("loss"), column("loss_tokens"))
        perplexity = math.exp(loss) if loss < 700 else None
    return {
        "num_examples": len(predictions),
        **{name: statistics.fmean(column(name)) for name in rouge.NAMES},
        "hit_limit": None if predictions[0]["hit_limit"] is None else sum(column("hit_limit")),
        "eval_loss": loss,
        "perplexity": perplexity,
        "seconds_per_summary": None if None in seconds else statistics.fmean(seconds),
        "metrics": rouge.LABELS,
    }


def show_figures(monitor: Monitor, result: dict[str, Any], names: Sequence[str]) -> None:
    """Logs these of a run's results to TensorBoard."""
    group = "results_upper_bound" if result.get("upper_bound") else "results"
    figures = {f"{group}/{name}": result[name] for name in names if result[name] is not None}
    monitor.scalars(result["steps"] or 0, figures)
