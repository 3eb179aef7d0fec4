"""Another system's summaries as an arm."""

import csv
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from bigbird_jax import Summarizer
from bigbird_jax.runtime.errors import UserError
from tests.study.cases import json_lines, predictions_of, records, rows_of

WORK = Path("new")
PERFECT = [{"id": x["id"], "prediction": x["abstract"]} for x in records(4, "test")]


def write_csv(path, rows):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        table = [["ID", "model", "Prediction"], *([x["id"], "m", x["prediction"]] for x in rows)]
        csv.writer(file, delimiter=";").writerows(table)


WRITERS = {
    "jsonl": lambda path, rows: path.write_text(json_lines(rows)),
    "json": lambda path, rows: path.write_text(json.dumps(rows, indent=2)),
    "csv": write_csv,
    "parquet": lambda path, x: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(x), path),
}


def test_each_format_is_paired_by_paper_and_has_one_run_with_no_timings(grid):
    for kind, write in WRITERS.items():
        write(Path(f"out.{kind}"), PERFECT[::-1])
    flags = [f"--predictions={kind}=out.{kind}" for kind in WRITERS]
    more = "--config.arms=lead", "--config.seeds=0,1", "--config.eval.metrics=novel_bigrams"
    grid(*flags, *more, workdir=WORK)
    assert sorted(grid.made) == sorted(["lead", "lead", *WRITERS])
    ids = [x["id"] for x in predictions_of(WORK, "lead")]
    for kind in WRITERS:
        row, lines = rows_of(WORK)[kind], predictions_of(WORK, kind)
        assert (row["outside"], row["rouge2"], [x["id"] for x in lines]) == (True, 100, ids)
        assert row["seconds_per_summary"] is row["peak_memory_bytes"] is lines[0]["seconds"] is None
        assert "novel_bigrams" in row
    with pytest.raises(UserError, match="came from a file"):
        Summarizer(WORK / "csv/seed_0")


def test_it_is_scored_again_only_when_the_files_contents_change(grid):
    def run(name, rows):
        Path(name).write_text(json_lines(rows))
        errors = grid("--config.arms=lead", f"--predictions=theirs={name}", workdir=WORK)
        return rows_of(WORK)["theirs"]["rouge1"], grid.made, "are empty" in errors

    assert run("a.jsonl", PERFECT) == (100, ["lead", "theirs"], False)
    assert run("b.jsonl", PERFECT) == (100, [], False)
    assert run("b.jsonl", [x | {"prediction": None} for x in PERFECT]) == (0, ["theirs"], True)


@pytest.mark.parametrize(
    ("flag", "rows", "message"),
    [
        ("x=out.jsonl", PERFECT[:1], "3 missing"),
        ("x=out.jsonl", PERFECT + PERFECT[:2], "2 doubled"),
        ("x=out.jsonl", [*PERFECT, {"id": 7, "prediction": "a"}], "1 unknown (such as '7')"),
        ("x=out.jsonl", [{"id": "test0", "summary": "a"}], "no prediction"),
        ("x=out.jsonl", [{"prediction": "a"}], "no id"),
        ("x=out.jsonl", [{"id": "test0", "prediction": 3}], "must be text"),
        ("x=absent.jsonl", [], "no file"),
        ("out.jsonl", PERFECT, "NAME=FILE"),
        ("lead=out.jsonl", PERFECT, "has an arm lead"),
        ("../x=out.jsonl", PERFECT, "cannot name an arm"),
        ("bigbird=out.jsonl --workdir=work --reuse", PERFECT, "other settings"),
    ],
)
def test_a_mistake_is_refused_before_any_run(grid, flag, rows, message):
    Path("out.jsonl").write_text(json_lines(rows))
    flags = "--config.arms=lead", "--config.eval.num_examples=0", "--predictions", *flag.split()
    assert message in grid(*flags, workdir=WORK, status=2)
    assert grid.made == []
