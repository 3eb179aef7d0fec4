"""The grid, run as a user runs it."""

import csv
import json
import shutil
import statistics
from pathlib import Path

import pytest
from rouge_score.rouge_scorer import RougeScorer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import bigbird_jax
from bigbird_jax.runtime.errors import UserError
from tests.study.cases import ROOT, predictions_of, records, rows_of, run, write_corpus

pytestmark = pytest.mark.slow
DIVERGES = "full@train.learning_rate=1e30"
TOO_LARGE = "full@decode.beams=20000@decode.max_length=100000"
TIMED = (
    "--config.eval.timing_papers=2",
    "--config.eval.timing_lengths=3",
    "--config.take_turns=True",
)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("study") / "work"
    write_corpus(workdir.parent / "corpus")
    return workdir, run(workdir, f"{DIVERGES},{TOO_LARGE},bigbird,lead", *TIMED, report=True)


@pytest.fixture
def copy(study, tmp_path):
    """A copy of the study's work folder, beside the same corpus."""
    return Path(shutil.copytree(study[0], study[0].with_name(tmp_path.name)))


def test_a_run_that_diverges_or_runs_out_of_memory_fails_alone(study):
    workdir, process = study
    assert process.returncode == 1, process.stderr
    assert "Traceback" not in process.stderr
    assert "lower train.learning_rate" in rows_of(workdir)[DIVERGES]["error"]
    assert "out of memory" in rows_of(workdir)[TOO_LARGE]["error"]
    assert f"{TOO_LARGE}/seed_0 train" not in process.stderr
    assert [row["status"] for row in rows_of(workdir).values()] == [
        *["failed"] * 2,
        *["finished"] * 2,
    ]


def test_the_output_has_the_device_the_table_and_the_caveat(study):
    workdir, process = study
    assert "Device: " in process.stderr
    assert "cannot rank the arms" in process.stdout
    line = next(x for x in process.stdout.splitlines()[-2:] if x.startswith("bigbird"))
    assert line.split()[2] == f"{rows_of(workdir)['bigbird']['rouge1']:.1f}"


def test_the_grid_ends_with_a_report_of_its_runs_and_their_trial_of_lengths(study):
    workdir, process = study
    assert f"Report: {workdir / 'report.html'}\n" in process.stdout
    assert 'id="growth"' in (workdir / "report.html").read_text("utf-8")
    # The papers have 85 tokens, and so do not fill the third length, 128.
    trial = rows_of(workdir)["bigbird"]["length_trial"]
    assert [(x["input_tokens"], x["output_tokens"]) for x in trial] == [(32, 32), (64, 32)] * 2
    assert len({x["id"] for x in trial}) == 2
    assert rows_of(workdir)["lead"]["length_trial"] == []


def test_the_results_follow_from_the_predictions(study):
    workdir, _ = study
    row, predictions = rows_of(workdir)["bigbird"], predictions_of(workdir, "bigbird")
    scorer = RougeScorer(["rouge1"], use_stemmer=True)
    f1 = [scorer.score(p["reference"], p["prediction"])["rouge1"].fmeasure for p in predictions]
    assert row["rouge1"] == pytest.approx(100 * statistics.mean(f1))
    assert row["rouge1"] > 10
    nats = sum(p["loss"] * p["loss_tokens"] for p in predictions)
    assert row["eval_loss"] == pytest.approx(nats / sum(p["loss_tokens"] for p in predictions))
    assert row["seconds_per_summary"] == pytest.approx(sum(p["seconds"] for p in predictions) / 3)
    assert [p["id"] for p in predictions] == [p["id"] for p in predictions_of(workdir, "lead")]
    with (workdir / "results.csv").open() as file:
        assert float(list(csv.DictReader(file))[2]["rouge1"]) == row["rouge1"]


def test_the_results_hold_the_settings_and_each_runs_own_memory(study):
    results, rows = json.loads((study[0] / "results.json").read_text()), rows_of(study[0])
    assert results["format_version"] == 1
    assert results["config"]["train"]["dropout"] == 0.1
    assert {"versions", "commit", "cpu", "device"} <= results["environment"].keys()
    assert rows["lead"]["peak_memory_bytes"] < rows["bigbird"]["peak_memory_bytes"]
    assert rows["lead"]["eval_loss"] is rows["lead"]["train_seconds"] is None


def test_tensorboard_has_one_folder_for_each_run_with_all_its_kinds(study):
    folder = study[0] / "tensorboard"
    assert len({path.parent for path in folder.rglob("events*")}) == 4
    events = EventAccumulator(str(folder / "bigbird/seed_0")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 41))
    wanted = {"train/learning_rate", "train/tokens_per_second", "validation/loss", "results/rouge1"}
    assert wanted <= set(events.Tags()["scalars"])
    assert events.Tags()["images"] == ["block_graph"]
    assert len(events.PluginTagToContent("text")) == 3
    assert "_hparams_/session_start_info" in events.PluginTagToContent("hparams")


def test_finished_runs_are_skipped_and_others_keep_their_rows(study, copy):
    process = run(copy, "bigbird", *TIMED)
    assert process.returncode == 0
    assert "already finished" in process.stderr
    assert rows_of(copy) == rows_of(study[0])


def test_rows_that_were_scored_on_other_papers_are_marked(copy):
    process = run(copy, "lead", "--config.eval.seed=1")
    assert "different papers: bigbird (3 test papers) | lead" in " ".join(process.stdout.split())


def test_a_runs_folder_summarizes_elsewhere_as_it_did_in_the_grid(study, tmp_path):
    folder = shutil.copytree(study[0] / "bigbird/seed_0", tmp_path / "copied")
    articles = {row["id"]: row["article"] for row in records(4, "test")}
    summarizer = bigbird_jax.Summarizer(folder, max_input_length=128)
    for wanted in predictions_of(study[0], "bigbird"):
        assert summarizer.summarize(articles[wanted["id"]]).text == wanted["prediction"]
    with pytest.raises(UserError, match="Name one, such as"):
        bigbird_jax.Summarizer(study[0])
    lead = predictions_of(study[0], "lead")[0]
    summarizer = bigbird_jax.Summarizer(study[0] / "lead/seed_0")
    assert summarizer.summarize(articles[lead["id"]]).text == lead["prediction"]
    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(UserError, match="no checkpoint"):
        bigbird_jax.Summarizer(folder)


def test_other_settings_are_refused_with_the_difference(study, copy):
    process = run(copy, "bigbird", "--config.train.steps=39")
    assert process.returncode == 2
    assert "train.steps: was 40, is now 39" in process.stderr
    assert (copy / "results.json").read_bytes() == (study[0] / "results.json").read_bytes()


def test_the_example_in_the_docs_runs(grid):
    docs = (ROOT / "docs/extending.md").read_text()
    small = "data.source=corpus", "train.steps=2", "eval.num_examples=1", "arms=pooled,softplus"
    grid(f"--config={ROOT}/examples/my_study.py", *(f"--config.{x}" for x in small), workdir="new")
    assert not Path("new/report.html").exists()
    assert len({row["eval_loss"] for row in rows_of(Path("new")).values()}) == 2
    for function in (ROOT / "examples/my_attention.py").read_text().split("\n\n\n")[1:]:
        assert function.strip() in docs
