"""The table that ends a grid, and what a reader must know before comparing its rows."""

import textwrap
from typing import Any

from bigbird_jax.config import RunConfig
from bigbird_jax.config.fields import flatten, names_where
from bigbird_jax.config.systems import UPPER_BOUND
from bigbird_jax.report.wording import (
    FROZEN_NOTE,
    busy_note,
    limit_note,
    other_documents_note,
    overlap_note,
    versions_note,
)
from bigbird_jax.runtime import steal
from bigbird_jax.study.reuse import text_version

# A heading, the key in a run's results, and how to write it.
COLUMNS = (
    ("ROUGE-1", "rouge1", "{:.1f}"),
    ("ROUGE-2", "rouge2", "{:.1f}"),
    ("ROUGE-L", "rougeL", "{:.1f}"),
    ("Lsum", "rougeLsum", "{:.1f}"),
    ("loss", "eval_loss", "{:.3f}"),
    ("train s", "train_seconds", "{:.0f}"),
    ("compile s", "compile_seconds", "{:.0f}"),
    ("s/summary", "seconds_per_summary", "{:.2f}"),
    ("peak GB", "peak_gigabytes", "{:.1f}"),
)
FEW_PAPERS, FEW_SEEDS = 100, 3


def format_results(results: dict[str, Any]) -> str:
    """A row for each run, then notes."""
    runs = results["runs"]
    rows = [["arm", "seed", *(heading for heading, _, _ in COLUMNS)], *map(_row, runs)]
    lines = align(rows)
    notes = [f"{_label(r)} failed: {r['error']}" for r in runs if r["error"]]
    if finished := [run for run in runs if run["status"] == "finished"]:
        notes += _caveats(finished)
    return "\n".join([*lines, "", *(textwrap.fill(note, 100) for note in notes)])


def align(rows: list[list[str]]) -> list[str]:
    """The rows as lines, with the first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([x[0].ljust(widths[0]), *map(str.rjust, x[1:], widths[1:])]) for x in rows]


def _label(run: dict[str, Any]) -> str:
    return f"{run['arm']}/seed_{run['seed']}"


def _row(run: dict[str, Any]) -> list[str]:
    name = run["arm"] + f" ({UPPER_BOUND})" * bool(run.get("upper_bound"))
    if run["status"] != "finished":
        return [name, str(run["seed"]), run["status"], *["-"] * (len(COLUMNS) - 1)]
    if name == "lead":
        name = f"lead (Lead-{run['config']['lead_sentences']})"
    values = run | {"peak_gigabytes": run["peak_memory_bytes"] / 1e9}
    cells = ["-" if values[key] is None else form.format(values[key]) for _, key, form in COLUMNS]
    return [name, str(run["seed"]), *cells]


def _caveats(runs: list[dict[str, Any]]) -> list[str]:
    papers = min(run["num_examples"] for run in runs)
    seeds = len({run["seed"] for run in runs})
    samples = dict.fromkeys(f"{run['num_examples']} {run['split']}" for run in runs)
    notes = [f"ROUGE is mean F1, stemmed, over {' or '.join(samples)} papers."]
    groups: dict[str, list[str]] = {}
    for run in runs:
        groups.setdefault(run["inputs"]["scored documents"], []).append(run["arm"])
    if len(groups) > 1:
        notes.append(
            "Do not compare across these groups, which were scored on different papers: "
            + " | ".join(", ".join(dict.fromkeys(arms)) for arms in groups.values())
        )
    versions: dict[int, list[str]] = {}
    for run in runs:
        versions.setdefault(text_version(run), []).append(_label(run))
    if len(versions) > 1:
        notes.append(versions_note(versions))
    if labels := [_label(run) for run in runs if run.get("from_other_documents")]:
        notes.append(other_documents_note(labels))
    if seen := max(run.get("scored_in_training") or 0 for run in runs):
        notes.append(overlap_note(seen))
    if cut := {_label(run): run for run in runs if run.get("hit_limit")}:
        notes.append(limit_note(cut))
    if papers < FEW_PAPERS or seeds < FEW_SEEDS:
        notes.append(
            f"So small a run cannot rank the arms: with {papers} papers and {seeds} "
            f"seed{'s' * (seeds > 1)}, a gap between two rows may be chance."
        )
    if any(run["config"]["quick_compile"] for run in runs):
        notes.append("The times say nothing of the arms' speed, since quick_compile is on.")
    shares = {_label(run): run.get("stolen_share") or 0 for run in runs}
    if busy := {label: x for label, x in shares.items() if steal.is_busy(x)}:
        notes.append(busy_note(busy))
    if old := [_label(run) for run in runs if run["from_other_code"]]:
        notes.append(f"Made, wholly or in part, by code that has since changed: {', '.join(old)}.")
    if any(
        x["system"] == "bertsum" and x["bertsum"]["freeze"] for x in (r["config"] for r in runs)
    ):
        notes.append(f"BertSum: {FROZEN_NOTE}")
    if any(run.get("upper_bound") for run in runs):
        notes.append("An upper bound chose its text by the reference, as no real system can.")
    if len({run["inputs"].get("pretrained files") for run in runs if run["eval_loss"]}) > 1:
        notes.append("Losses under different vocabularies do not compare.")
    harmless = names_where(RunConfig, "nothing")
    models = [run for run in runs if run["config"]["system"] == "transformer"]
    for what, group, key, ignored in (
        ("settings", models, "config", ("attention.mixer", "attention.graph", *harmless)),
        ("inputs", runs, "inputs", ()),
        ("environments", runs, "environment", ()),
    ):
        values = [flatten(run[key]) for run in group]
        names = dict.fromkeys(name for value in values for name in value if name not in ignored)
        if differing := [
            name for name in names if len({str(v[name]) for v in values if name in v}) > 1
        ]:
            notes.append(f"The runs' {what} differ in: {', '.join(differing)}.")
    return notes
