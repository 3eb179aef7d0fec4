"""Tables as Markdown, LaTeX and CSV. Whatever a user named or wrote stays text in each."""

import csv
import dataclasses
import io
import re
from collections.abc import Sequence
from typing import Any

from bigbird_jax.metrics import rouge
from bigbird_jax.report.runs import Run
from bigbird_jax.report.speed import hardware

PAPER_COLUMNS = (
    *("arm", "seed", "split", "id", "article_words", "reference_words", "summary_words"),
    *("article_tokens", "input_tokens", "output_tokens", *rouge.KINDS, "loss", "loss_tokens"),
    *("seconds", "encode_seconds", "repeated_1grams", "repeated_2grams", "repeated_3grams"),
    *("repeated_sentences", "new_1grams", "new_2grams", "new_3grams"),
    *("attention_path", "hardware", "quick_compile", "upper_bound", "stolen_share", "hit_limit"),
)
LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*`"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


class Strong(str):
    """A cell that the page sets in bold."""


@dataclasses.dataclass(frozen=True)
class Table:
    """Cells of plain text. The first column names the row."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    note: str = ""
    is_folded: bool = False
    """Whether the page shows only its title until it is opened."""
    is_prose: bool = False
    """Whether its cells hold words, which wrap, and not numbers."""


def markdown(table: Table) -> str:
    """A table in GitHub's Markdown, and its note."""

    def escaped(text: str) -> str:
        # An underscore inside a word is no emphasis, and reads better as it is.
        special = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])"
        return re.sub(special, r"\\\g<0>", " ".join(text.split()))

    header, *body = ([*map(escaped, row)] for row in (table.columns, *table.rows))
    rule = ["---", *["--:"] * (len(header) - 1)]
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *body)]
    return "\n".join([*lines, "", escaped(table.note), ""])


def latex(table: Table) -> str:
    """A table float, with its note as the caption."""

    def escaped(text: str) -> str:
        # Two hyphens would become a dash.
        return re.sub("-(?=-)", "-{}", "".join(LATEX.get(x, x) for x in " ".join(text.split())))

    header, *body = (" & ".join(map(escaped, x)) + r" \\" for x in (table.columns, *table.rows))
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}.",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{escaped(table.note)}}}",
        r"\smallskip",
        r"\resizebox{\linewidth}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (len(table.columns) - 1)}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def papers_csv(runs: Sequence[Run]) -> str:
    """A row for each paper of each finished run."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(PAPER_COLUMNS)
    for run in runs:
        if run.status != "finished":
            continue
        shared = {
            **{key: run.result.get(key) for key in ("split", "attention_path", "stolen_share")},
            "arm": run.arm,
            "seed": run.seed,
            "upper_bound": run.is_upper_bound,
            "hardware": hardware(run),
            "quick_compile": run.settings.get("quick_compile"),
        }
        for paper in run.papers:
            writer.writerow(map(_inert, map((paper | shared).get, PAPER_COLUMNS)))
    return text.getvalue()


def _inert(value: Any) -> Any:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|['\t\r]", value)
    return f"'{value}" if is_formula else value
