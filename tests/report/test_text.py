"""Repetition in summaries, and users' text in each format."""

import contextlib
import csv
import html
import io
import re
import shutil
import subprocess

import pypdfium2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from bigbird_jax.metrics.redundancy import against_article, repetition
from bigbird_jax.report.exports import latex, markdown, papers_csv, plain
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
    source = markdown([{"arm": text, "x": "1"}], "")
    page = MarkdownIt("gfm-like", {"linkify": False}).render(source)
    cells = re.findall("<td[^>]*>(.*?)</td>", page)
    assert "<" not in cells[0]
    assert list(map(html.unescape, cells)) == [" ".join(text.split()), "1"]


@settings(max_examples=60)
@given(st.text(st.characters(max_codepoint=0x2100) | st.characters(categories=["Cs"]), max_size=9))
def test_no_control_character_reaches_a_table_or_adds_a_line_to_it(text):
    for write in (markdown, latex):
        ours, usual = (write([{"arm": x, f"{x}!": "1"}], x) for x in (f"a{text}", "a"))
        assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", ours.encode().decode())
        assert ours.count("\n") == usual.count("\n")


@settings(max_examples=60)
@given(MARKUP)
def test_latex_gets_no_command_and_no_special_character_from_a_cell(text):
    row = latex([{"arm": f"a{text}", "x": "1"}], "").split("\\midrule\n")[1].splitlines()[0]
    escape = r"\\[&%$#_{}]|\{?\\text(backslash|ascii\w+|bar)\b(\{?\})?|\\ensuremath\{[<>]\}"
    rest = re.sub(r"\{[\[\]*`-]\}", "x", re.sub(escape, "x", row))
    assert re.fullmatch(r"[abx1 ()!;-]* & +1 \\\\", rest)
    assert len(rest.partition("&")[0].strip()) == len(" ".join(f"a{text}".split()))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on the PATH")
def test_latex_compiles_and_prints_any_name_as_text(tmp_path):
    names = [
        r"\input{x} 50% & $a^b$ #1",
        "[2pt] a--b",
        "*star",
        "a\x00\x1b[0m\n\nb",
        "要 Привет 🙂",
    ]
    every = "".join(map(chr, [*range(0x500), *range(0x2000, 0x2300)]))
    rest = [every[start : start + 70] for start in range(0, len(every), 70)]
    table = latex([{"arm": name, names[0]: "1"} for name in (*names, *rest)], names[0])
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\n{table}\\end{{document}}\n", "ascii")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-800:]
    printed = pypdfium2.PdfDocument(tmp_path / "paper.pdf")[0].get_textpage().get_text_range()
    for words in (r"\input{x} 50% & $a", "[2pt] a--b", "*star", r"a\x00\x1b[0m b", "Privet"):
        assert words in printed


def test_the_terminals_columns_line_up_under_wide_characters():
    *_, wide, narrow = plain([{"arm": "要要", "x": "1"}, {"arm": "abcd", "x": "1"}]).splitlines()
    assert wide.replace("要", "ab") == narrow.replace("cd", "ab")


def test_a_spreadsheet_runs_no_id_as_a_formula(tmp_path):
    ids = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "'quoted", 'a,"b"\nc', "plain"]
    ids += ["\r=1", "a\x00\x1b\ud800"]
    names = iter(ids)
    add_run(tmp_path, "full", papers=len(ids), edit=lambda paper: paper | {"id": next(names)})
    cells = [row["id"] for row in csv.DictReader(io.StringIO(papers_csv(read_runs(tmp_path))))]
    assert not [cell for cell in cells if cell.lstrip()[0] in "=+-@"]
    assert sorted(cell.removeprefix("'") for cell in cells) == sorted(
        [*ids[:-2], r"\r=1", r"a\x00\x1b\ud800"]
    )


def test_tensorboard_shows_a_summary_as_it_was_written(tmp_path):
    text = "<b>x</b> & *y* `z`\n\n# [a](b) ![c](d)\n\n    e | f"
    with contextlib.closing(Monitor("run", tmp_path)) as monitor:
        monitor.texts(0, "summary", {"prediction": text})
    (event,) = EventAccumulator(str(tmp_path)).Reload().Tensors("summary")
    page = markdown_to_safe_html(event.tensor_proto.string_val[0])
    assert re.findall(r"<(\w+)", page) == ["h4", "p"]
    assert text in html.unescape(page)
