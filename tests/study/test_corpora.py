"""What the grid makes of a corpus's faults, from the files to the table and the report."""

import pytest

from bigbird_jax.config import RunConfig, fields
from bigbird_jax.config.systems import hit_limit
from bigbird_jax.report.caveats import caveats
from bigbird_jax.report.study import Study
from bigbird_jax.text import TEXT_VERSION
from tests.study.cases import json_lines, predictions_of, rows_of, run


@pytest.mark.slow
def test_the_best_reference_counts_and_papers_seen_in_training_are_flagged(tmp_path):
    references = ["Ice covered one lake.", "The northern pond froze."]
    rows = [
        {"article": f"{references[1]} We counted {n} ducks.", "summary": references} for n in "123"
    ]
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/train.jsonl").write_text(json_lines(rows[:2]))
    (tmp_path / "corpus/test.jsonl").write_text(json_lines(rows))
    workdir = tmp_path / "work"
    process = run(
        workdir, "lead", "--config.lead_sentences=1", "--config.data.summary_list=references"
    )
    assert process.returncode == 0, process.stderr
    row = rows_of(workdir)["lead"]
    assert (row["rouge1"], row["text_version"], row["hit_limit"]) == (100, TEXT_VERSION, None)
    assert [x["best_reference"] for x in predictions_of(workdir, "lead")] == [1, 1, 1]
    report = " ".join(caveats(Study([workdir])))
    for text in (process.stderr, process.stdout, report):
        assert "2 of the scored" in " ".join(text.split())


def test_a_forced_end_token_counts_towards_the_limit():
    config = fields.replace(RunConfig(), "decode.max_length", 10)
    forced = fields.replace(config, "decode.force_end", True)
    assert [hit_limit(x, n) for x in (config, forced) for n in (8, 9, 10)] == [0, 0, 1, 0, 1, 1]
