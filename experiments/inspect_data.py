"""Assesses a corpus before anyone trains on it: sizes, lengths, language, duplicates and leaks.

python -m experiments.inspect_data papers.csv
python -m experiments.inspect_data aclsum --tokenizer google-t5/t5-small --plot lengths.png
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from bigbird_jax import cli
from bigbird_jax.data.sources import open_source
from bigbird_jax.report import corpus, corpus_display


def main(argv: Sequence[str]) -> int:
    """Prints the assessment."""
    parser = cli.Parser(__doc__)
    parser.add_argument("path", help="a file, a folder, an archive, aclsum, or tfds:NAME")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_count("--length", default=2048, help="count articles above this length")
    parser.add_argument(
        "--tokenizer", help="a hub id or folder: --length is in its tokens, not words"
    )
    parser.add_argument("--plot", type=Path, help="draw the lengths in this .png, .pdf or .svg")
    parser.add_data_flags(
        "article_field", "summary_field", "id_field", "summary_list", "encoding", "tfds_dir"
    )
    arguments = parser.parse_args(argv)

    source = open_source(cli.data_of(arguments, source=arguments.path))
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
