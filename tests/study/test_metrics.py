"""A metric is one function, which scores the saved summaries."""

import csv
import shutil
import statistics
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bigbird_jax.metrics import METRICS
from tests.study.cases import ROOT, predictions_of, records, rows_of

WORK = Path("new")


@pytest.fixture
def score(grid):
    def run(metrics, body=None, *more, status=0):
        if body is not None:
            Path("own.py").write_text(f"def size(prediction, reference, article):\n    {body}\n")
            shutil.rmtree("__pycache__", ignore_errors=True)
        sys.modules.pop("own", None)
        flags = "--config.arms=lead", f"--config.eval.metrics={metrics}"
        return grid(*flags, *more, workdir=WORK, status=status)

    return run


def test_the_built_in_metrics_count_bigrams():
    summary, article = "Cats sleep, cats sleep, dogs bark.", "Most cats sleep. Dogs dig."
    assert METRICS["novel_bigrams"](summary, "", article) == pytest.approx(2 / 5)
    assert METRICS["repetition"](summary, "", article) == pytest.approx(1 / 5)
    assert [metric("", "", article) for metric in METRICS.values()] == [0, 0]


def test_the_example_reaches_the_results_and_tensorboard(score):
    shutil.copy(ROOT / "examples/my_metric.py", ".")
    score("my_metric:length_gap,repetition")
    # Lead-6 has 36 words, and each reference 12.
    row = rows_of(WORK)["lead"]
    assert [x["length_gap"] for x in predictions_of(WORK, "lead")] == [24, 24, 24]
    assert (row["length_gap"], list(row["metrics"])[-2:]) == (24, ["length_gap", "repetition"])
    assert row["metrics"]["length_gap"] == {"label": "Length gap", "higher_is_better": False}
    assert next(csv.DictReader((WORK / "results.csv").read_text().splitlines()))["length_gap"]
    events = EventAccumulator(str(WORK / "tensorboard/lead/seed_0")).Reload()
    assert events.Scalars("results/length_gap")[-1].value == 24


def test_adding_editing_or_dropping_a_metric_makes_no_run_again(grid, score):
    score("rouge1")
    before = rows_of(WORK)["lead"], predictions_of(WORK, "lead")
    for argument, field in (("article", "article"), ("reference", "abstract")):
        score("own:size", f"return len({argument})")
        sizes = {x["id"]: len(x[field]) for x in records(4, "test")}
        wanted = [sizes[x["id"]] for x in before[1]]
        assert [x["size"] for x in predictions_of(WORK, "lead")] == wanted
        assert (rows_of(WORK)["lead"]["size"], grid.made) == (statistics.fmean(wanted), [])
    score("rouge1")
    assert (rows_of(WORK)["lead"], predictions_of(WORK, "lead")) == (
        before[0] | {"metric_code": {}},
        before[1],
    )


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        ("absent:size", "pass", "Cannot import"),
        ("novel_bigram", "pass", "Did you mean novel_bigrams?"),
        ("own:size", "return (", "SyntaxError"),
        ("own:size", "return 1 / 0", "own.py, line 2"),
        ("own:size", "pass", "returns None"),
        ("own:size", "return '1'", "returns '1'"),
        ("own:size", "return float('nan')", "returns nan"),
        ("own:loss", "return 1\nloss = size", "another name"),
        ("math:sqrt", "pass", "TypeError"),
    ],
)
def test_a_faulty_metric_is_named_before_any_run(grid, score, name, body, message):
    errors = score(name, body, status=2)
    assert (name in errors, message in errors, grid.made) == (True, True, [])


def test_a_metric_that_fails_late_stops_no_run_and_loses_nothing(grid, score):
    seeds = "--config.seeds=0,1"
    assert "own:size" in score(
        "own:size", "return 1 / (len(prediction.split()) < 30)", seeds, status=2
    )
    assert grid.made == ["lead", "lead"]
    score("own:size", "return 2", seeds)
    assert (rows_of(WORK)["lead"]["size"], grid.made) == (2, [])


def test_an_edit_after_the_import_is_not_taken_for_the_code_that_scored(grid, score):
    score("own:size", "return 1")
    Path("own.py").write_text("def size(prediction, reference, article):\n    return 20\n")
    grid("--config.arms=lead", "--config.eval.metrics=own:size", workdir=WORK)
    assert rows_of(WORK)["lead"]["size"] == 1
    score("own:size")
    assert rows_of(WORK)["lead"]["size"] == 20


def test_a_metric_from_a_notebook_is_scored_again_when_it_is_redefined(score, monkeypatch):
    for function, wanted in ((lambda *_: 1, 1), (lambda *_: 2, 2)):
        monkeypatch.setattr(sys.modules["__main__"], "size", function, raising=False)
        score("__main__:size")
        assert rows_of(WORK)["lead"]["size"] == wanted
