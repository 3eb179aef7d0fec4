"""Tables as text, Markdown, LaTeX and CSV. Whatever a user named or wrote stays text in each."""

import csv
import io
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tabulate
from anyascii import anyascii
from pylatexenc.latexencode import unicode_to_latex

from bigbird_jax.metrics import rouge
from bigbird_jax.report.runs import Run
from bigbird_jax.report.speed import hardware
from bigbird_jax.report.wording import MISSING, one_line, printable, significant

tabulate.MIN_PADDING = 0
# A row's cells by their heading. The first names the row. A number gets three significant figures.
Row = dict[str, str | float | None]
PAPER_COLUMNS = (
    *("arm", "seed", "split", "id", "article_words", "reference_words", "summary_words"),
    *("article_tokens", "input_tokens", "output_tokens", *rouge.KINDS, "loss", "loss_tokens"),
    *("seconds", "encode_seconds", "repeated_1grams", "repeated_2grams", "repeated_3grams"),
    *("repeated_sentences", "new_1grams", "new_2grams", "new_3grams"),
    *("attention_path", "hardware", "quick_compile", "upper_bound", "stolen_share", "hit_limit"),
    "work_folder",
)
# Beyond ASCII, pdflatex can set these with no further package: accents, Greek, and some signs.
NOT_IN_PLAIN_LATEX = re.compile(
    r"[^ -~\xc0-\xcf\xd1-\xdd\xdf-\xef\xf1-\xfd\u03b1-\u03be\u03c0-\u03c9±\u2013—“”≤≥]"
)
# LaTeX would take these as a command's argument, or join them into a dash or a quotation mark.
IN_BRACES = re.compile(r"([\[\]*`]|-(?=-))")


def cells(rows: Iterable[Row]) -> list[list[str]]:
    """The headings and then each row, as text, without the columns that no row fills."""
    texts = [{k: x if isinstance(x, str) else significant(x) for k, x in r.items()} for r in rows]
    if not texts:
        return []
    first, *others = texts[0]
    headings = [first, *(x for x in others if any(row[x] != MISSING for row in texts))]
    return [headings, *([row[x] for x in headings] for row in texts)]


def plain(rows: Sequence[Row]) -> str:
    """For the terminal. Long headings wrap."""
    return _tabulated(rows, "simple", str, lambda x: textwrap.fill(x, 8, break_long_words=False))


def markdown(rows: Sequence[Row], note: str) -> str:
    """A table in GitHub's Markdown, and its note."""

    def escaped(text: str) -> str:
        # An underscore inside a word is no emphasis, and reads better as it is.
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))

    return f"{_tabulated(rows, 'pipe', escaped)}\n\n{escaped(note)}\n"


def latex(rows: Sequence[Row], note: str) -> str:
    """A table float, with its note as the caption. Other scripts are spelt in Latin letters."""

    def escaped(text: str) -> str:
        text = NOT_IN_PLAIN_LATEX.sub(lambda x: one_line(anyascii(x[0])), one_line(text))
        pieces = [unicode_to_latex(x).replace("|", r"\textbar{}") for x in IN_BRACES.split(text)]
        return "".join(f"{{{x}}}" if i % 2 else x for i, x in enumerate(pieces))

    first, _, header, _, *body, _, last = _tabulated(rows, "latex_raw", escaped).splitlines()
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}.",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{escaped(note)}}}",
        r"\smallskip\setlength{\tabcolsep}{4pt}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        *(first, r"\toprule", header, r"\midrule", *body, r"\bottomrule", last + "}"),
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def papers_csv(runs: Sequence[Run]) -> str:
    """A row for each paper of each finished run."""
    columns = dict.fromkeys([*PAPER_COLUMNS, *(name for run in runs for name in run.metrics)])
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_inert, columns))
    for run in (run for run in runs if run.status == "finished"):
        shared = {
            **{key: run.result.get(key) for key in ("split", "attention_path", "stolen_share")},
            "arm": run.arm,
            "seed": run.seed,
            "upper_bound": run.traits.is_upper_bound,
            "hardware": hardware(run),
            "quick_compile": run.settings["quick_compile"],
            "work_folder": run.source,
        }
        for paper in run.papers_with_repetition:
            writer.writerow(map(_inert, map((paper | shared).get, columns)))
    return text.getvalue()


def _tabulated(rows: Sequence[Row], form: str, escaped: Callable, wrapped: Callable = str) -> str:
    headings, *body = ([*map(escaped, row)] for row in cells(rows))
    headings, sides = list(map(wrapped, headings)), ["left", *["right"] * (len(headings) - 1)]
    return tabulate.tabulate(body, headings, form, disable_numparse=True, colalign=sides)


def _inert(value: Any) -> Any:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    return printable(f"'{value}" if re.match(r"\s*[=+\-@]|['\t]", value) else value)
