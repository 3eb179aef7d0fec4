"""The metrics in `eval.metrics`, computed from a finished run's saved summaries."""

import contextlib
import math
import statistics
from collections.abc import Iterable
from typing import Any

from bigbird_jax.config.schema import EvalConfig
from bigbird_jax.data.documents import Document
from bigbird_jax.metrics import METRICS, Metric, rouge
from bigbird_jax.runtime import plugins
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.runtime.monitor import Monitor
from bigbird_jax.study import evaluation, results
from bigbird_jax.study.fingerprint import code_of
from bigbird_jax.study.run_folder import RunFolder
from bigbird_jax.text.sentences import lead


def check(config: EvalConfig, document: Document) -> None:
    """Tries each metric on one document, so that a fault shows before any training."""
    for path, function in _metrics(config).values():
        _value(path, function, lead(document.article, 3), document.summary, document)


def score(folder: RunFolder, config: EvalConfig, documents: Iterable[Document]) -> None:
    """Brings a finished run's metrics up to date with the config and with their code."""
    result, metrics = folder.result(), _metrics(config)
    old = result.get("metric_code", {})
    code = {name: code_of(path, function) for name, (path, function) in metrics.items()}
    if result["status"] != "finished" or code == old:
        return
    lines, documents = folder.predictions(), list(documents)
    for record in (result, *lines):
        for name in old.keys() - code.keys():
            record.pop(name, None)
    for name, (path, function) in metrics.items():
        if old.get(name) != code[name]:
            for line, document in zip(lines, documents, strict=True):
                reference = line.get("references", [line["reference"]])[
                    line.get("best_reference", 0)
                ]
                line[name] = _value(path, function, line["prediction"], reference, document)
            result[name] = statistics.fmean(line[name] for line in lines)
    folder.write_predictions(lines)
    with contextlib.closing(Monitor(folder.label, folder.events)) as monitor:
        evaluation.show_figures(monitor, result, list(metrics))
    described = rouge.LABELS | {
        name: {
            "label": str(getattr(function, "label", "") or name),
            "higher_is_better": bool(getattr(function, "higher_is_better", True)),
        }
        for name, (_, function) in metrics.items()
    }
    folder.write("result.json", result | {"metrics": described, "metric_code": code})


def _metrics(config: EvalConfig) -> dict[str, tuple[str, Metric]]:
    """Each metric's name in the config and its function, by its name in the results."""
    found: dict[str, tuple[str, Metric]] = {}
    for path in config.metrics:
        if path in rouge.NAMES:
            continue
        function = plugins.find("metric", path, dict.fromkeys(rouge.KINDS) | METRICS)
        name = path.replace(":", ".").rpartition(".")[2]
        if name in (*found, *results.KEYS, *evaluation.LINE_KEYS):
            raise UserError(f"The metric {path} needs another name: the results have a {name!r}.")
        found[name] = path, function
    return found


def _value(path: str, function: Metric, summary: str, reference: str, paper: Document) -> float:
    try:
        value: Any = function(summary, reference, paper.article)
    except Exception as error:
        problem = f"raises {plugins.describe_error(error)}"
    else:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(value):
                return float(value)
        problem = f"returns {' '.join(repr(value).split())[:60]}"
    raise UserError(
        f"On the paper {paper.id}, the metric {path} {problem}. It must take a prediction, a "
        "reference and an article, and return a finite number, also for an empty prediction."
    )
