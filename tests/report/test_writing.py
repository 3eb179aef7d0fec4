"""The command and its files, from whole, unfinished and odd work folders."""

import concurrent.futures
import contextlib
import csv
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import PIL.Image
import pypdfium2
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bigbird_jax.report import drawing, figures
from bigbird_jax.report.build import write_report
from bigbird_jax.report.events import read_log
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.runtime.monitor import Monitor
from experiments.report import main
from tests.report.cases import GPU, SIX, add_log, add_run, only_sample

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")

ODD_ARM = r"_mine@data.prefix=<i>$\x$ 50% & 要"
ODD_TEXT = '<script>document.title = "ran"</script><img src=x> &amp; {{ 1 + 1 }} ' + "long" * 80
CONTROLS, SPELT = "\x00\x1b[2J\u202e\ud800", r"\x00\x1b[2J\u202e\ud800"
FIGURES = {
    *("scores", "against_bigbird", "against_full", "factors", "seconds", "time_against_length"),
    *("growth", "time_and_memory", "rouge_against_time", "redundancy", "block_graphs"),
    *("learning_curves", "planned"),
}


def record(folder):
    return json.loads((folder / "report/report.json").read_text())


def add_unfinished(workdir, arm, error=None):
    folder = add_run(workdir, arm)
    (folder.path / "result.json").unlink()
    if error:
        folder.write_failure(error)
    return folder


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A whole study, and what the command printed, in a process that cannot import JAX."""
    workdir = tmp_path_factory.mktemp("study")
    for arm, seed in [*((arm, 0) for arm in SIX), ("bayes", 1), ("bayes", 2)]:
        add_log(add_run(workdir, arm, seed))
    add_run(workdir, "lead", seconds=0.002)
    add_run(workdir, ODD_ARM, like="bayes", edit=lambda x: x | {"prediction": ODD_TEXT + CONTROLS})
    add_run(workdir, "pooled", settings={"display_name": f"<i>Pooled</i>{CONTROLS[:-1]}"})
    add_unfinished(workdir, "bigbird_hf", ODD_TEXT + CONTROLS[:-1])
    code = "import sys; sys.modules['jax'] = None; from bigbird_jax.cli import main; main()"
    command = [sys.executable, "-c", code, "report", workdir]
    process = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert (process.returncode, process.stderr) == (0, "")
    return workdir, process.stdout


@pytest.mark.slow
def test_a_whole_study_gives_every_figure_and_table(study):
    workdir, printed = study
    page = (workdir / "report.html").read_text("utf-8")
    assert not re.search("[\x00\x1b\u202e]", page + printed)
    assert {path.stem for path in workdir.glob("report/*.pdf")} == FIGURES
    words = pypdfium2.PdfDocument(workdir / "report/seconds.pdf")[0].get_textpage().get_text_range()
    assert all(x in words for x in ("kurtosis", "aft_bayes", ODD_ARM[:-2], "Some CPU"))

    with (workdir / "report/papers.csv").open(encoding="utf-8") as file:
        rows = {(x["arm"], x["seed"], x["id"]): x for x in csv.DictReader(file)}
    assert len(rows) == 11 * 12
    lines = (workdir / "full/seed_0/predictions.jsonl").read_text().splitlines()
    papers = list(map(json.loads, lines))
    for paper in papers:
        row = rows["full", "0", paper["id"]]
        for key in ("rouge1", "loss", "seconds", "article_words"):
            assert float(row[key]) == paper[key]
        assert int(row["summary_words"]) == len(paper["prediction"].split())
    mean = f"{sum(paper['rouge1'] for paper in papers) / 12:.1f}"
    markdown, latex = ((workdir / f"report/table.{x}").read_text("utf-8") for x in ("md", "tex"))
    assert re.search(rf"full +& +1 & +{mean} ", latex)
    table = [line.strip("|").split("|") for line in markdown.splitlines()[2:11]]
    assert ["full", "1", mean] in [" ".join(row).split()[:3] for row in table]
    for row, line in zip(table, printed.splitlines()[-9:], strict=True):
        assert line.split()[-len(cells := " ".join(row[1:]).split()) :] == cells


@pytest.mark.slow
def test_the_page_reads_in_a_browser_wide_and_narrow(study, tmp_path):
    chromium = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    # CI sets the variable, so that a failed installation cannot turn this test off.
    if chromium is None and not os.environ.get("REQUIRE_BROWSER"):
        pytest.skip("needs chromium or google-chrome on the PATH")
    assert chromium
    from playwright.sync_api import sync_playwright

    # By itself in a folder, it can lean on no other file.
    address = Path(shutil.copy(study[0] / "report.html", tmp_path)).as_uri()
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        requests, messages = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: messages.append(message.text))
        page.goto(address)
        assert (requests, messages) == ([address], [])
        assert [page.locator(f"{x}:visible").count() for x in ("table", "img")] == [1, 1]
        shown = page.locator("body").inner_text()
        assert len(shown.partition("arm\tseeds")[0].split()) <= 150
        page.evaluate("document.querySelectorAll('details').forEach(x => x.open = true)")
        assert page.locator("script, i").count() == 0
        assert page.get_by_text(ODD_TEXT + SPELT, exact=True).first.is_visible()
        assert page.get_by_role("rowheader", name=ODD_ARM, exact=True).first.is_visible()
        for width in (1400, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            drawn = "[...document.images].filter(x => x.naturalWidth && x.width > 280)"
            assert set(page.evaluate(f"{drawn}.map(x => x.closest('figure').id)")) == FIGURES


def test_a_folder_of_the_first_version_gives_a_report(tmp_path):
    def released(paper):
        return {k: x for k, x in paper.items() if k != "article_words" and "new_" not in k}

    for arm in ("bayes", "lead"):
        folder = add_run(tmp_path, arm, edit=released)
        request, result = folder.read("run.json"), folder.result()
        del result["length_trial"], result["attention_path"], request["traits"]
        for config in (request["config"], request["shared"]):
            del config["report"], config["display_name"]
        folder.write("run.json", request)
        folder.write("result.json", result)
    page = write_report(tmp_path, formats=()).read_text("utf-8")
    assert 'id="growth"' not in page
    assert all(f'id="{x}"' in page for x in ("time_against_length", "against_first_arm"))


def test_tick_labels_do_not_collide_however_long_or_far_apart_their_numbers(tmp_path):
    for arm, loss in (("full", 123456.1), ("bigbird", 123456.1001), ("bayes", 123456.1002)):
        add_run(tmp_path, arm, loss=loss)
    add_run(tmp_path / "far", "aft", loss=9e6, rouge1=1e5)
    near, both = only_sample(tmp_path), only_sample(tmp_path, tmp_path / "far")
    for rows in (near.means, both.against(both.baseline)):
        with drawing.styled():
            drawing.render(figure := figures.intervals(rows), (), "")
            labels = [x for a in figure.axes for x in (*a.get_xticklabels(), *a.get_yticklabels())]
            boxes = [label.get_window_extent() for label in labels]
        assert len(boxes) > 8
        assert not [1 for a, b in itertools.combinations(boxes, 2) if a.overlaps(b)]


@pytest.mark.parametrize("papers", [1, 7])
def test_runs_with_no_spread_give_a_report_with_no_finding(tmp_path, papers):
    flat = dict.fromkeys(("rouge1", "rouge2", "rougeL", "rougeLsum", "article_words"), 0)
    flat |= {"prediction": "", "reference": "\ud800", "seconds": 1, "loss": 3}
    for arm in ("full", "bayes"):
        add_run(tmp_path, arm, papers=papers, edit=lambda paper: paper | flat)
    page = write_report(tmp_path, formats=()).read_text("utf-8")
    assert "cannot be tested" in page
    assert not [
        word for word in ("more than chance", ">nan", ">inf", " nan", " inf") if word in page
    ]


def test_unfinished_runs_are_listed_and_their_files_left_alone(tmp_path, capsys):
    pending = add_unfinished(tmp_path, "bayes")
    add_log(pending)
    add_unfinished(tmp_path, "aft", "It ran out of memory.")
    (add_run(tmp_path, "full").path / "predictions.jsonl").unlink()
    path = pending.path / "predictions.jsonl"
    path.write_bytes(cut := path.read_bytes()[:-30])
    assert main([str(tmp_path), "--formats=png,svg", "--output", str(tmp_path / "a/b")]) == 0
    assert "No run has finished" in capsys.readouterr().out
    page = (tmp_path / "a/b/report.html").read_text("utf-8")
    assert all(x in page for x in ("pending</td><td>11<", "failed: It ran out", "incomplete<"))
    assert PIL.Image.open(tmp_path / "a/b/report/learning_curves.png").width > 1000
    assert path.read_bytes() == cut
    assert not (tmp_path / "report").exists()


def test_other_papers_and_other_hardware_get_files_of_their_own(tmp_path):
    add_run(tmp_path, "lead", 0, papers=3)
    add_run(tmp_path, "lead", 1, papers=3, result={"environment": GPU})
    add_run(tmp_path, "lead", 2, papers=2, settings={"eval.split": "validation"})
    page = write_report(tmp_path, formats=()).read_text("utf-8")
    assert all(f'id="{x}"' in page for x in ("seconds", "seconds_2", "seconds_sample2"))
    assert "2 validation papers" in (tmp_path / "report/table_sample2.md").read_text("utf-8")
    assert [x["papers"] for x in record(tmp_path)["samples"]] == [3, 2]


def test_several_folders_give_one_report_with_an_outside_arm_and_the_chosen_baseline(tmp_path):
    def untimed(paper):
        return {k: x for k, x in paper.items() if k != "seconds"}

    outside = {"outside": True, "environment": None, "peak_memory_bytes": None}
    add_run(tmp_path / "a", "full", papers=3, result={"train_seconds": None, "length_trial": []})
    add_run(tmp_path / "b", "theirs", like="lead", papers=3, edit=untimed, result=outside)
    arguments = [tmp_path / "a", tmp_path / "b", "--baseline=theirs", "--formats="]
    assert main([*map(str, arguments), f"--output={tmp_path}"]) == 0
    (sample,) = record(tmp_path)["samples"]
    assert [(x["arm"], x["minus"]) for x in sample["planned"]] == [("full", "theirs")]
    assert [list(x["seconds"]) for x in sample["timings"]] == [["full"]]
    assert 'id="against_theirs"' in (tmp_path / "report.html").read_text("utf-8")
    with pytest.raises(UserError, match="Did you mean full"):
        main([str(tmp_path / "a"), "--baseline=ful"])


def test_writers_at_once_leave_the_same_files_and_remove_only_their_outdated_ones(tmp_path):
    add_log(add_unfinished(tmp_path, "full"))

    def contents():
        return {x.name: x.read_bytes() for x in tmp_path.glob("report*/*")} | {
            "page": (tmp_path / "report.html").read_bytes()
        }

    write_report(tmp_path)
    (tmp_path / "report/mine.pdf").write_text("mine")
    first = contents()
    write_report(tmp_path, formats=["svg"])
    assert "learning_curves.svg" in contents()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(write_report, [tmp_path] * 3))
    assert contents() == first


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("result.json", "{", "result.json is damaged"),
        ("result.json", '{"format_version": 2}', "newer bigbird-jax"),
        ("result.json", '{"format_version": 1, "status": "", "length_trial": [{}]}', "damaged"),
        ("run.json", '{"format_version": 1}', "run.json is damaged"),
        ("predictions.jsonl", "[]\n", "damaged .line 1"),
        ("predictions.jsonl", '{"seconds": NaN}\n', "seconds is nan"),
        ("../../report", "", "Choose another folder with --output"),
    ],
)
def test_a_damaged_folder_gets_a_plain_message(tmp_path, name, contents, message):
    (add_run(tmp_path, "full").path / name).write_text(contents)
    with pytest.raises(UserError, match=message):
        write_report(tmp_path)


def test_a_wrong_folder_or_format_gets_a_plain_message_and_nothing_is_made(tmp_path):
    for arguments, message in (
        ([tmp_path / "typo"], "is not a folder"),
        ([tmp_path], "holds no runs"),
        ([tmp_path, "--formats=jpg"], "pdf, png, svg"),
    ):
        with pytest.raises(UserError, match=message):
            main(list(map(str, arguments)))
    assert not list(tmp_path.iterdir())


def test_curves_are_those_that_tensorboard_shows_after_a_resume_and_a_crash(tmp_path):
    for start, stop in ((0, 8), (4, 7)):
        with contextlib.closing(Monitor("run", tmp_path)) as monitor:
            monitor.rewind(start)
            for step in range(start + 1, stop + 1):
                monitor.scalars(step, {"train/loss": start + step / 8})
    last = max(tmp_path.iterdir())
    last.write_bytes(last.read_bytes()[:-7])
    theirs = EventAccumulator(str(tmp_path)).Reload().Scalars("train/loss")
    ours = read_log(tmp_path).curves["train/loss"]
    assert ours == {x.step: x.value for x in theirs}
    assert list(ours) == [1, 2, 3, 4, 5, 6]
