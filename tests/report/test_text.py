"""Repetition in summaries, and users' text in each format."""

import contextlib
import csv
import html
import io
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from bigbird_jax.metrics.redundancy import against_article, repetition
from bigbird_jax.report.exports import Table, latex, markdown, papers_csv
from bigbird_jax.report.runs import read_runs
from bigbird_jax.runtime.monitor import Monitor
from tests.report.cases import add_run

MARKUP = st.text("ab1 \n\\`*_{}[]()<>|&#!~^$%;-", max_size=20)


def test_repetition_counts_what_came_before_whatever_its_case():
    assert repetition("The cat sat. A dog ran. the cat sat!") == pytest.approx(
        {
            "repeated_1grams": 3 / 9,
            "repeated_2grams": 2 / 8,
            "repeated_3grams": 1 / 7,
            "repeated_sentences": 1 / 3,
        }
    )
    assert set(repetition("...").values()) == {None}


def test_new_ngrams_are_those_that_the_article_lacks():
    assert against_article("the cat sat down", "The cat ran down") == pytest.approx(
        {"article_words": 4, "new_1grams": 1 / 4, "new_2grams": 2 / 3, "new_3grams": 1}
    )


@settings(max_examples=60)
@given(MARKUP)
def test_markdown_shows_a_cell_as_it_was_written(text):
    source = markdown(Table("", ["arm", "x"], [[text, "1"]]))
    page = MarkdownIt("gfm-like", {"linkify": False}).render(source)
    cells = re.findall("<td[^>]*>(.*?)</td>", page)
    assert "<" not in cells[0]
    assert list(map(html.unescape, cells)) == [" ".join(text.split()), "1"]


@settings(max_examples=60)
@given(MARKUP)
def test_latex_gets_no_command_and_no_special_character_from_a_cell(text):
    row = latex(Table("", ["arm", "x"], [[text, "1"]])).split("\\midrule\n")[1].splitlines()[0]
    harmless = r"\\[&%$#_{}]|\\text(backslash|ascii\w+|less|greater|bar)\{\}|\{[\[\]*`]?\}"
    assert re.fullmatch(r"[ab1 ()!;-]* & 1 \\\\", re.sub(harmless, "", row))
    assert len(re.sub(harmless, "x", row.replace("-{}", "-"))) == len(" ".join(text.split())) + 7


def test_a_spreadsheet_runs_no_id_as_a_formula(tmp_path):
    ids = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "'quoted", 'a,"b"\nc', "plain"]
    names = iter(ids)
    add_run(tmp_path, "full", papers=len(ids), edit=lambda paper: paper | {"id": next(names)})
    cells = [row["id"] for row in csv.DictReader(io.StringIO(papers_csv(read_runs(tmp_path))))]
    assert not [cell for cell in cells if cell.lstrip()[0] in "=+-@"]
    assert sorted(cell.removeprefix("'") for cell in cells) == sorted(ids)


def test_tensorboard_shows_a_summary_as_it_was_written(tmp_path):
    text = "<b>x</b> & *y* `z`\n\n# [a](b) ![c](d)\n\n    e | f"
    with contextlib.closing(Monitor("run", tmp_path)) as monitor:
        monitor.texts(0, "summary", {"prediction": text})
    (event,) = EventAccumulator(str(tmp_path)).Reload().Tensors("summary")
    page = markdown_to_safe_html(event.tensor_proto.string_val[0])
    assert re.findall(r"<(\w+)", page) == ["h4", "p"]
    assert text in html.unescape(page)
