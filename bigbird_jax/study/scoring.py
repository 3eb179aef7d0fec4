"""The metrics in `eval.metrics`, computed from a finished run's saved summaries."""

import contextlib
import math
import statistics
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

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


class _Loaded(NamedTuple):
    path: str
    """Its name in the config."""
    function: Metric
    code: str
    """The digest of its code, as it was when this process imported it."""


_loaded: dict[str, _Loaded] = {}


def check(config: EvalConfig, document: Document) -> None:
    """Tries each metric on one document, so that a fault shows before any training."""
    for metric in _metrics(config).values():
        _value(metric, lead(document.article, 3), document.summary, document)


def score(folder: RunFolder, config: EvalConfig, documents: Iterable[Document]) -> None:
    """Brings a finished run's metrics up to date with the config and with their code."""
    result, metrics = folder.result(), _metrics(config)
    old, code = result.get("metric_code", {}), {name: x.code for name, x in metrics.items()}
    if result["status"] != "finished" or code == old:
        return
    lines, documents = folder.predictions(), list(documents)
    if new := [name for name in code if old.get(name) != code[name]]:
        print(f"{folder.label}: scoring its summaries by {', '.join(new)}", file=sys.stderr)
    for record in (result, *lines):
        for name in old.keys() - code.keys():
            record.pop(name, None)
    for name, metric in metrics.items():
        if old.get(name) != code[name]:
            for line, document in zip(lines, documents, strict=True):
                reference = line.get("references", [line["reference"]])[
                    line.get("best_reference", 0)
                ]
                line[name] = _value(metric, line["prediction"], reference, document)
            result[name] = statistics.fmean(line[name] for line in lines)
    folder.write_predictions(lines)
    with contextlib.closing(Monitor(folder.label, folder.events)) as monitor:
        evaluation.show_figures(monitor, result, list(metrics))
    described = rouge.LABELS | {
        name: {
            "label": str(getattr(function, "label", "") or name),
            "higher_is_better": bool(getattr(function, "higher_is_better", True)),
        }
        for name, (_, function, _) in metrics.items()
    }
    folder.write("result.json", result | {"metrics": described, "metric_code": code})


def _metrics(config: EvalConfig) -> dict[str, _Loaded]:
    """The metrics other than ROUGE, by their names in the results."""
    found: dict[str, _Loaded] = {}
    for path in config.metrics:
        if path in rouge.NAMES:
            continue
        function = plugins.find("metric", path, dict.fromkeys(rouge.KINDS) | METRICS)
        name = path.replace(":", ".").rpartition(".")[2]
        if name in (*found, *results.KEYS, *evaluation.LINE_KEYS):
            raise UserError(f"The metric {path} needs another name: the results have a {name!r}.")
        # The file may be edited while a grid runs, and the imported function then stays as it was.
        if path not in _loaded or _loaded[path].function is not function:
            _loaded[path] = _Loaded(path, function, code_of(path, function))
        found[name] = _loaded[path]
    return found


def _value(metric: _Loaded, summary: str, reference: str, paper: Document) -> float:
    try:
        value: Any = metric.function(summary, reference, paper.article)
    except Exception as error:
        problem = f"raises {plugins.describe_error(error)}"
    else:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(value):
                return float(value)
        problem = f"returns {' '.join(repr(value).split())[:60]}"
    raise UserError(
        f"On the paper {paper.id}, the metric {metric.path} {problem}. It must take a prediction, "
        "a reference and an article, and return a finite number, also for an empty prediction."
    )
