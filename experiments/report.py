"""Ranks the arms of work folders, and writes report.html and the tables and figures in report/.

    python -m experiments.report runs/aft_bayes --baseline full
    python -m experiments.report runs/aft_bayes runs/mine --output runs/both
    python -m experiments.report runs/aft_bayes --formats pdf,png --output paper/
    python -m experiments.report runs/aft_bayes --keep-metrics results/aft_bayes

The runs may be unfinished. It needs no checkpoints, no data and no accelerator.
"""

from collections.abc import Sequence
from pathlib import Path

from bigbird_jax import cli


def main(argv: Sequence[str]) -> int:
    """Writes the report, and prints its ranked table."""
    parser = cli.Parser(__doc__)
    parser.add_argument("workdir", type=Path, nargs="+", help="the work folders of grids")
    parser.add_argument(
        "--baseline", default="", metavar="ARM", help="what the other arms are compared with"
    )
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--output", type=Path, help="where to write (default: the first folder)")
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
    from bigbird_jax.report.build import FOLDER, write_report
    from bigbird_jax.report.keeping import keep_metrics
    from bigbird_jax.report.ranking import terminal_text
    from bigbird_jax.report.study import Study

    workdirs = [path.expanduser() for path in arguments.workdir]
    if arguments.keep_metrics:
        kept = [run for path in workdirs for run in keep_metrics(path, arguments.keep_metrics)]
        print(f"Kept in {arguments.keep_metrics}: {', '.join(kept) or 'no run has finished'}.")
        return 0
    formats = [kind.strip().lower() for kind in arguments.formats.split(",") if kind.strip()]
    page = write_report(workdirs, arguments.output, formats, arguments.baseline)
    print(f"The report is {page}, and its tables and figures are in {page.parent / FOLDER}/.")
    print(f"\n{terminal_text(Study(workdirs, arguments.baseline))}")
    return 0


if __name__ == "__main__":
    cli.run_command(main)
