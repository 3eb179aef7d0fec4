"""Summarizes text, Markdown, PDF, LaTeX, JATS, HTML, .docx or JSON Lines, or a folder of them.

    python -m experiments.summarize --model runs/aft_bayes/bayes/seed_0 paper.pdf notes.md
    python -m experiments.summarize --model facebook/bart-large-cnn --attention bayes \\
        --max-input-length 4096 paper.txt

A file that cannot be read is named, the others still get their summaries, and the exit status is 2.
"""

import json
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from bigbird_jax import cli
from bigbird_jax.config.arms import ATTENTION_ARMS
from bigbird_jax.config.systems import hit_limit
from bigbird_jax.runtime.errors import UserError

OPTIONS = {
    "max_input_length": "tokens to read; learned positions are stretched to fit",
    "beams": "hypotheses kept; 1 is greedy",
    "min_length": "tokens before a summary may end, however short the text",
    "max_length": "the most tokens in a summary",
}


def main(argv: Sequence[str]) -> int:
    """Prints a summary of each article, and returns the exit status."""
    parser = cli.Parser(__doc__)
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="a file or a folder; none, or -, for standard input",
    )
    parser.add_argument(
        "--model", required=True, help="a run's folder, a hub id, or a checkpoint's folder"
    )
    arms = ", ".join(ATTENTION_ARMS)
    parser.add_argument("--attention", metavar="ARM", help=f"{arms} (default: the model's own)")
    parser.add_argument(
        "--json", "--jsonl", action="store_true", help="print JSON Lines, with timings"
    )
    for name, purpose in OPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, metavar="N", help=purpose)
    parser.add_data_flags("article_field", "id_field", "title_field", "encoding")
    arguments = parser.parse_intermixed_args(argv)
    if not arguments.files and sys.stdin.isatty():
        raise UserError("Name a file to summarize, or pipe a text in.")
    data = cli.data_of(arguments)

    # Imported late, so that --help need not wait for JAX.
    from bigbird_jax.data.articles import read_articles
    from bigbird_jax.systems.summarizer import Summarizer, SummarizerWarning

    # A run's own selector may lie in the current folder.
    sys.path.append(str(Path.cwd()))
    status, notes = 0, list[str]()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SummarizerWarning)

        def report(where: str) -> None:
            for text in [*notes, *(f"Warning: {where}{warning.message}" for warning in caught)]:
                print(text, file=sys.stderr)
            notes.clear()
            caught.clear()

        options = {name: getattr(arguments, name) for name in OPTIONS}
        summarizer = Summarizer(arguments.model, arguments.attention, **options)
        report("")
        for name in arguments.files or ["-"]:
            for article in read_articles(name, data, notes):
                if isinstance(article, UserError):
                    report("")
                    print(f"error: {article}", file=sys.stderr)
                    status = 2
                    continue
                figures = summarizer.summarize(article.text, article.title)._asdict()
                summary = figures.pop("text")
                figures["hit_limit"] = hit_limit(summarizer.config, figures["output_tokens"])
                report(f"{article.where}: ")
                if arguments.json:
                    summary = json.dumps(
                        {"id": article.id, "file": article.file, "summary": summary, **figures}
                    )
                elif len(arguments.files) > 1 or article.where not in (name, "standard input"):
                    summary = f"== {article.id}\n{summary}\n"
                print(summary, flush=True)
    return status


if __name__ == "__main__":
    cli.run_command(main)
