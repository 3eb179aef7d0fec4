"""Trains each arm of a study, summarizes held-out papers, and prints ROUGE and wall-clock results.

    python -m experiments.grid --config configs/aft_bayes.py
    python -m experiments.grid --config smoke --config.arms=bayes,bigbird --config.seeds=0,1,2

The same command again skips the runs that are finished, and resumes the rest.
Exit status: 0 if every run finished, 1 if one did not, and 2 for a mistake in the command.
"""

from collections.abc import Sequence
from pathlib import Path

from bigbird_jax import cli


def main(argv: Sequence[str]) -> int:
    """Runs the grid, and returns the exit status."""
    parser = cli.config_parser(__doc__)
    parser.add_argument("--workdir", type=Path, help="the work folder (default: runs/CONFIG_NAME)")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--reuse", action="store_true", help="keep runs whose code has changed")
    choice.add_argument(
        "--rerun", action="store_true", help="make runs whose code has changed again"
    )
    arguments, study = cli.parse_with_config(parser, argv)

    # Imported late, so that --help and a mistyped field need not wait for JAX.
    from bigbird_jax.report.table import format_results
    from bigbird_jax.study.grid import run_grid

    workdir = arguments.workdir or Path("runs", arguments.config.stem)
    results = run_grid(
        study, workdir, "reuse" if arguments.reuse else "rerun" if arguments.rerun else "refuse"
    )
    print(format_results(results))
    print(f"Summaries are in {workdir}/ARM/seed_N/predictions.jsonl, and figures in results.json.")
    print(f"Curves: tensorboard --logdir {workdir / 'tensorboard'}")
    asked = [r for r in results["runs"] if r["arm"] in study.arms and r["seed"] in study.seeds]
    return int(any(run["status"] != "finished" for run in asked))


if __name__ == "__main__":
    cli.run_command(main)
