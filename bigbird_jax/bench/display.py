"""A benchmark's results as text."""

import textwrap
from typing import Any

from bigbird_jax.bench.scaling import peak_of
from bigbird_jax.report.table import align


def format_results(results: dict[str, Any]) -> str:
    """The machine, the tables, the ratios between their rows, and notes."""
    here = results["environment"]
    cpu = f"{here['cpu']}, {here['cores']} {'core' if here['cores'] == 1 else 'cores'}"
    device = cpu if here["backend"] == "cpu" else here["device"]
    shown = ("jax", "torch", "transformers", "ctranslate2")
    versions = [f"{name} {here['versions'][name]}" for name in shown if here["versions"][name]]
    parts = [[f"{device}; {results['settings']['precision']}; {', '.join(versions)}"]]
    parts += _scaling(results) if "points" in results else map(_race, results["tables"])
    if rows := [[x["ratio"], _number(x["value"])] for x in results.get("ratios", ())]:
        parts.append(align([["ratio", "measured"], *rows]))
    if "agreement" in results:
        parts += _gpu_checks(results)
    parts += [textwrap.wrap(note, 100) for note in results["notes"]]
    return "\n\n".join("\n".join(line.rstrip() for line in lines) for lines in parts)


def _race(table: dict[str, Any]) -> list[str]:
    first, notes = table["entries"][0], []
    rows = [[table["work"], "median ms", "min", "max", f"over {first['name']}", ""]]
    for entry in table["entries"]:
        if (seconds := entry["seconds"]) is None:
            rows.append([entry["name"], "missing", "-", "-", "-", ""])
            notes.append(f"{entry['name']} is missing: {entry['missing']}")
            continue
        ratio = seconds["median"] / first["seconds"]["median"]
        rows.append([entry["name"], *_times(seconds), _number(ratio), entry.get("path", "")])
    for name, x in table.get("tokens", {}).items():
        notes.append(
            f"A token of {name} takes {_milliseconds(x['seconds'])} ms. "
            f"Its {x['bytes'] / 1e6:.0f} MB take {_milliseconds(x['limit_seconds'])} ms "
            f"at {x['bytes_per_second'] / 1e9:.1f} GB/s."
        )
    if floor := table.get("floor"):
        notes.append(
            f"Floor: {_milliseconds(floor['seconds'])} ms, for {floor['flops'] / 1e9:.3g} GFLOP "
            f"at {floor['flops_per_second'] / 1e9:,.0f} GFLOP/s."
        )
    return align(rows) + notes


def _gpu_checks(results: dict[str, Any]) -> list[list[str]]:
    rows = [["against the equation", "type", "path", "largest error"]]
    for x in results["agreement"]:
        rows.append([x["case"], x["precision"], x["path"], f"{max(x['errors'].values()):.2%}"])
    lines = [
        f"Training on the {x['path']} path: the loss went from {x['losses'][0]:.3f} to "
        f"{x['losses'][-1]:.3f}."
        for x in results["training"]
    ]
    lines += [f"Not run: {x}" for x in results["not_run"]]
    lines += [f"FAILED: {x}" for x in results["failed"]]
    return [align(rows), [*lines, f"Results: {results['settings']['output']}"]]


def _scaling(results: dict[str, Any]) -> list[list[str]]:
    points = [["attention", "tokens", "median ms", "min", "max", "MB", "path"]]
    for x in sorted(results["points"], key=lambda x: list(results["growth"]).index(x["arm"])):
        figures = ["failed", "-", "-", "-", "-"]
        if not x["failed"]:
            figures = [*_times(x["seconds"]), f"{x['memory_bytes'] / 1e6:,.1f}", x["path"]]
        points.append([x["arm"], f"{x['length']:,}", *figures])

    growth = [["growth", "time exponent", "memory exponent", "faster than full from"]]
    for arm, x in results["growth"].items():
        start = f"{x['overtakes_full_at']:,}" if x["overtakes_full_at"] else "-"
        growth.append([arm, _number(x["time_exponent"]), _number(x["memory_exponent"]), start])

    encoders = [["encoder", "tokens", "seconds", "peak GB", "path"]]
    for x in results["encoders"]:
        figures = ["failed", "-", "-"]
        if not x["failed"]:
            figures = [_number(x["seconds"]["median"]), _number(peak_of(x) / 1e9), x["path"]]
        encoders.append([x["arm"], f"{x['length']:,}", *figures])
    tables = [align(rows) for rows in (points, growth, encoders) if len(rows) > 1]
    return [*tables, [f"Plot: {results['settings']['plot']}"]]


def _times(seconds: dict[str, float]) -> list[str]:
    return [_milliseconds(seconds[key]) for key in ("median", "min", "max")]


def _milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.{3 if seconds < 0.01 else 1}f}"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"
