"""Assesses a corpus before anyone trains on it: sizes, lengths, language, duplicates and leaks.

python -m experiments.inspect_data papers.csv
python -m experiments.inspect_data aclsum --tokenizer google-t5/t5-small --plot lengths.png
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from bigbird_jax import cli
from bigbird_jax.config.loading import data_config
from bigbird_jax.data.sources import open_source
from bigbird_jax.report import corpus, corpus_display
from bigbird_jax.runtime.errors import UserError

SETTINGS = ("article_field", "summary_field", "id_field", "summary_list", "encoding", "tfds_dir")


def main(argv: Sequence[str]) -> int:
    """Prints the assessment."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("path", help="a file, a folder, an archive, aclsum, or tfds:NAME")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--length", type=int, default=2048, help="count articles above this length")
    parser.add_argument(
        "--tokenizer", help="a hub id or folder: --length is in its tokens, not words"
    )
    parser.add_argument("--plot", type=Path, help="draw the lengths in this .png, .pdf or .svg")
    cli.add_data_flags(parser, SETTINGS)
    arguments = parser.parse_args(argv)
    if arguments.length < 1:
        raise UserError(f"--length must be at least 1, not {arguments.length}.")

    settings = {"source": arguments.path, **{name: getattr(arguments, name) for name in SETTINGS}}
    source = open_source(data_config(settings))
    tokenizer = None
    if arguments.tokenizer:
        # Imported late, since it brings in JAX.
        from bigbird_jax.models.pretrained import find_tokenizer

        tokenizer = find_tokenizer(arguments.tokenizer)
    tallies = corpus.tally(source, arguments.length, tokenizer)
    assessment = corpus.assess(tallies, source.notes)
    unit = "tokens" if arguments.tokenizer else "words"
    assessment["cut_off_at"] = {"length": arguments.length, "unit": unit}

    if arguments.json:
        print(json.dumps(assessment, indent=2))
    else:
        print(corpus_display.format_assessment(assessment, tallies))
    for line in [*assessment["notes"], *(f"Warning: {text}" for text in assessment["warnings"])]:
        print(line, file=sys.stderr)
    if arguments.plot:
        corpus_display.plot_lengths(tallies, arguments.plot)
    return 0


if __name__ == "__main__":
    cli.run_command(main)
