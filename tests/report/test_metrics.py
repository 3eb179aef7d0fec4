import contextlib
import math
import re
import shutil
from pathlib import Path
from statistics import fmean

import pytest

from bigbird_jax.report.build import sample_record
from bigbird_jax.report.runs import read_runs
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.runtime.monitor import Monitor
from experiments import report
from tests.report.cases import add_log, add_run, only_sample


def keep(workdir, target):
    assert report.main([str(workdir), "--keep-metrics", str(target)]) == 0


def test_runs_kept_one_by_one_give_the_same_statistics_with_no_text_or_path(tmp_path):
    whole, kept = tmp_path / "whole", tmp_path / "kept"
    for arm, seed in (("bigbird", 0), ("bigbird", 1), ("bayes", 0), ("lead", 0)):
        for workdir in (whole, tmp_path / "part"):
            folder = add_run(
                workdir,
                arm,
                seed,
                settings={"data.source": str(tmp_path / "papers"), "model.init": "other"},
                request={"plug_in_folders": [str(tmp_path)]},
                edit=lambda paper: paper | {"references": ["a mouse", "a rat"]},
            )
            folder.write("model.json", {"architecture": {"encoder_layers": 2}})
        keep(tmp_path / "part", kept)
        shutil.rmtree(tmp_path / "part")
    keep(whole, kept)

    ours, theirs = (sample_record(only_sample(folder)) for folder in (kept, whole))
    assert ours["attention"]["bayes"]["flops"]
    for record in (ours, theirs):
        assert record["redundancy"].pop("(the references)")["summary_words"] == 12
    assert ours == theirs
    contents = "".join(path.read_text() for path in kept.rglob("*.json*"))
    assert "mouse" in (whole / "bayes/seed_0/predictions.jsonl").read_text()
    assert "mouse" not in contents
    assert str(tmp_path) not in contents
    assert only_sample(kept).examples() == []


def test_kept_curves_are_the_logs_finite_points_and_outlast_it(tmp_path):
    work, kept = tmp_path / "work", tmp_path / "kept"
    folder = add_run(work, "bayes")
    add_log(folder)
    curves = read_runs(work)[0].log.curves
    assert [len(curve) for curve in curves.values()] == [20, 4]
    with contextlib.closing(Monitor(folder.label, folder.events)) as monitor:
        monitor.scalars(21, {"validation/loss": math.inf})
    keep(work, kept)
    shutil.rmtree(folder.events)
    keep(work, kept)
    assert read_runs(kept)[0].log.curves == curves

    path = kept / "bayes/seed_0/curves.json"
    path.write_text(path.read_text().replace('"5"', '"five"'))
    with pytest.raises(UserError, match=r"curves\.json is damaged"):
        report.main([str(kept)])


def test_keeping_metrics_overwrites_no_other_run(tmp_path):
    add_run(tmp_path / "a", "bayes")
    add_run(tmp_path / "b", "bayes", rouge1=20, seconds=3)
    keep(tmp_path / "a", tmp_path / "kept")
    for target, message in (("kept", "holds another run"), ("a", "is a work folder")):
        with pytest.raises(UserError, match=message):
            keep(tmp_path / "b", tmp_path / target)
    assert read_runs(tmp_path / "kept")[0].result == read_runs(tmp_path / "a")[0].result


def test_the_kept_study_opens_and_the_docs_give_its_scores():
    root = Path(__file__).parents[2]
    docs = (root / "docs/results.md").read_text().partition("## The eLife study")[2]
    runs = read_runs(root / "results/elife")
    assert runs
    for run in runs:
        kinds = ("rouge1", "rouge2", "rougeLsum")
        scores = " | ".join(f"{fmean(paper[x] for paper in run.papers):.1f}" for x in kinds)
        assert re.search(rf"^\| `{run.arm}`[^|]*\| {re.escape(scores)} \|", docs, re.M), run.arm
