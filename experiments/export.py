"""Writes a run's model as a folder that Hugging Face's transformers loads.

    python -m experiments.export runs/aft_bayes/full/seed_0 my-model

The folder gets the weights, the tokenizer and the run's search settings. It must be new or empty.
A warning names each thing that transformers will do otherwise, such as a sparse graph.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from bigbird_jax import cli


def main(argv: Sequence[str]) -> int:
    """Exports one run."""
    parser = cli.Parser(__doc__)
    parser.add_argument("run", type=Path, metavar="RUN_FOLDER", help="WORK_FOLDER/ARM/seed_N")
    parser.add_argument("out", type=Path, metavar="OUT", help="the folder to make")
    arguments = parser.parse_args(argv)

    # Imported late, so that --help need not wait for Flax and orbax.
    from bigbird_jax.systems.export import export_run

    # The run's selector or mixer may lie in the current folder.
    sys.path.append(str(Path.cwd()))
    for note in export_run(arguments.run, arguments.out):
        print(f"Warning: {note}", file=sys.stderr)
    print(f"The model is in {arguments.out}. Load it with transformers.AutoModelForSeq2SeqLM.")
    return 0


if __name__ == "__main__":
    cli.run_command(main)
