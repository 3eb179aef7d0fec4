"""Rebuilds a work folder's report.html, and the tables and figures in its report/ folder.

    python -m experiments.report runs/aft_bayes
    python -m experiments.report runs/aft_bayes --formats pdf,png --output paper/
    python -m experiments.report runs/aft_bayes --keep-metrics results/aft_bayes

The runs may be unfinished. It needs no checkpoints, no data and no accelerator.
"""

import argparse
import json
import textwrap
from collections.abc import Sequence
from pathlib import Path

from bigbird_jax import cli


def main(argv: Sequence[str]) -> int:
    """Writes the report, and prints its answers."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workdir", type=Path, help="the work folder of a grid")
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--output", type=Path, help="where to write (default: the work folder)")
    parser.add_argument(
        "--formats", default="pdf", help="of the figures' files: pdf (default), png, svg, or a list"
    )
    place.add_argument(
        "--keep-metrics",
        type=Path,
        metavar="FOLDER",
        help="instead, add the finished runs' numbers, with no texts or weights, to this folder",
    )
    arguments = parser.parse_args(argv)

    # Imported late, so that --help need not wait for SciPy and Matplotlib.
    from bigbird_jax.report.build import FOLDER, RECORD, write_report
    from bigbird_jax.report.metrics import keep_metrics

    if arguments.keep_metrics:
        kept = keep_metrics(arguments.workdir, arguments.keep_metrics)
        print(f"Kept in {arguments.keep_metrics}: {', '.join(kept) or 'no run has finished'}.")
        return 0
    formats = [kind.strip().lower() for kind in arguments.formats.split(",") if kind.strip()]
    page = write_report(arguments.workdir, arguments.output, formats)
    record = json.loads((page.parent / FOLDER / RECORD).read_bytes())
    lines = []
    for sample in record["samples"]:
        lines.append(f"On {sample['split']} papers ({sample['papers']}):")
        lines += [f"  {answer['question']} {answer['short']}" for answer in sample["answers"]]
    for line in [*(lines or ["No run has finished."]), *record["caveats"]]:
        print(textwrap.fill(line, 100, subsequent_indent="    "))
    print(f"The report is {page}, and its tables and figures are in {page.parent / FOLDER}/.")
    return 0


if __name__ == "__main__":
    cli.run_command(main)
