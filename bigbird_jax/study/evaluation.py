"""Summarizing and scoring a sample of documents, in the same way for every system."""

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
from bigbird_jax.systems.base import Loss, RunContext, Summary, System, by_length
from bigbird_jax.text import TEXT_VERSION

# What a line of predictions.jsonl may hold besides the metrics.
LINE_KEYS = (
    *("id", "reference", "references", "best_reference", "prediction", "process", "seconds"),
    *("loss", "loss_tokens", "article_words", "new_1grams", "new_2grams", "new_3grams"),
    *("article_tokens", "input_tokens", "output_tokens", "encode_seconds", "seconds_in_batch"),
)
MOST_TIMED_ALONE = 8


def predict(
    system: System, documents: Sequence[Document], folder: RunFolder, context: RunContext
) -> list[dict[str, Any]]:
    """A line of predictions.jsonl for each document, going on from those already there.

    Processes take the documents in turn. The leader writes the lines, and alone returns them.
    """
    hosts = context.hosts
    predictions = folder.recover_predictions() if hosts.leads else []
    done = hosts.gather(len(predictions))[0]
    alone = len(documents) if system.batch_capacity == 1 else _timed_alone(len(documents))
    size = min(system.articles_at_once, math.ceil((len(documents) - alone) / hosts.count) or 1)
    groups = [(documents[i : i + 1], True) for i in range(done, alone)]
    groups += [
        (documents[i : i + size], False) for i in range(max(done, alone), len(documents), size)
    ]
    with context.monitor.bar("summarize", "paper", len(documents), done) as bar:
        for lines in hosts.map(lambda group: _lines(system, *group), groups):
            for line in lines if hosts.leads else ():
                folder.append_prediction(line)
                predictions.append(line)
                bar.update()
    return predictions


def _timed_alone(count: int) -> int:
    """In a run with batches: how many papers go first and alone, to time a single summary."""
    return min(MOST_TIMED_ALONE, -(-count // 8))


def _lines(system: System, documents: Sequence[Document], is_alone: bool) -> list[dict[str, Any]]:
    """The documents' lines, in order. They are summarized in batches of like length."""
    lines = {}
    for places in by_length([x.article for x in documents], system.batch_capacity):
        with system.clock.measure() as span:
            given = [system.first_stage(documents[place]) for place in places]
            summaries = system.summarize_batch([x.article for x in given])
        times = {"seconds": span.seconds if is_alone and not system.IS_OUTSIDE else None}
        times |= {} if is_alone else {"seconds_in_batch": span.seconds / len(places)}
        for place, ranked, summary in zip(places, given, summaries, strict=True):
            lines[place] = _line(system, documents[place], summary, system.loss(ranked), times)
    return [lines[place] for place in sorted(lines)]


def _line(
    system: System, document: Document, summary: Summary, loss: Loss | None, times: dict[str, Any]
) -> dict[str, Any]:
    config = system.config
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
        **times,
        "process": system.context.hosts.rank,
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
    seconds, in_batch = (
        [x[name] for x in predictions if x.get(name) is not None]
        for name in ("seconds", "seconds_in_batch")
    )
    if predictions[0]["loss"] is not None:
        loss = statistics.fmean(column("loss"), column("loss_tokens"))
        perplexity = math.exp(loss) if loss < 700 else None
    return {
        "num_examples": len(predictions),
        **{name: statistics.fmean(column(name)) for name in rouge.NAMES},
        "hit_limit": None if predictions[0]["hit_limit"] is None else sum(column("hit_limit")),
        "eval_loss": loss,
        "perplexity": perplexity,
        "seconds_per_summary": statistics.fmean(seconds) if seconds else None,
        "papers_per_second": 1 / statistics.fmean(in_batch or seconds) if seconds else None,
        "metrics": rouge.LABELS,
    }


def show_figures(monitor: Monitor, result: dict[str, Any], names: Sequence[str]) -> None:
    """Logs these of a run's results to TensorBoard."""
    group = "results_upper_bound" if result.get("upper_bound") else "results"
    figures = {f"{group}/{name}": result[name] for name in names if result[name] is not None}
    monitor.scalars(result["steps"] or 0, figures)
