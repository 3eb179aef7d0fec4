"""Summarizes text, Markdown, PDF, LaTeX, JATS, HTML, .docx or JSON Lines, or a folder of them.

    python -m experiments.summarize --model runs/aft_bayes/bayes/seed_0 paper.pdf notes.md
    python -m experiments.summarize --model facebook/bart-large-cnn --attention bayes \\
        --max-input-length 4096 paper.txt

A file that cannot be read is named, the others still get their summaries, and the exit status is 2.
"""

import itertools
import json
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bigbird_jax import cli
from bigbird_jax.config import RunConfig
from bigbird_jax.config.arms import ATTENTION_ARMS
from bigbird_jax.config.systems import hit_limit
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.runtime.files import cache_home

OPTIONS = {
    "max_input_length": "tokens to read, or all; learned positions are stretched to fit a number",
    "beams": "hypotheses kept; 1 is greedy",
    "min_length": "tokens before a summary may end, however short the text",
    "max_length": "the most tokens in a summary",
    "precision": "float32, or int8, which is faster and rounds the weights",
    "batch_size": "papers that each device takes at a time; more is faster for many papers",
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
        parser.add_argument(f"--{name.replace('_', '-')}", metavar="VALUE", help=purpose)
    parser.add_data_flags("article_field", "id_field", "title_field", "encoding")
    arguments = parser.parse_intermixed_args(argv)
    if not arguments.files and sys.stdin.isatty():
        raise UserError("Name a file to summarize, or pipe a text in.")
    data = cli.data_of(arguments)

    # Imported late, so that --help need not wait for JAX.
    from bigbird_jax.data.articles import read_articles
    from bigbird_jax.runtime import compile_cache
    from bigbird_jax.systems.summarizer import Summarizer, SummarizerWarning

    # A run's own selector may lie in the current folder.
    sys.path.append(str(Path.cwd()))
    compile_cache.enable(cache_home() / "programs", most_bytes=2**30)
    status, notes = 0, list[str]()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SummarizerWarning)

        def report() -> None:
            for text in [*notes, *(f"Warning: {warning.message}" for warning in caught)]:
                print(text, file=sys.stderr)
            notes.clear()
            caught.clear()

        def readable_articles() -> Iterator[tuple[Any, bool]]:
            """Each article, and whether its summary needs a heading."""
            nonlocal status
            for name in arguments.files or ["-"]:
                for article in read_articles(name, data, notes):
                    report()
                    if isinstance(article, UserError):
                        print(f"error: {article}", file=sys.stderr)
                        status = 2
                    else:
                        is_part = article.where not in (name, "standard input")
                        yield article, is_part or len(arguments.files) > 1

        options = {name: getattr(arguments, name) for name in OPTIONS}
        summarizer = Summarizer(arguments.model, arguments.attention, **options)
        report()
        waiting = readable_articles()
        size = summarizer.system.articles_at_once if arguments.batch_size else 1
        while group := list(itertools.islice(waiting, size)):
            results = summarizer.results([x.text for x, _ in group], [x.title for x, _ in group])
            for (article, has_heading), (result, messages) in zip(group, results, strict=True):
                notes += [f"Warning: {article.where}: {message}" for message in messages]
                report()
                text = f"== {article.id}\n{result.text}\n" if has_heading else result.text
                print(
                    _as_json(article, result, summarizer.config) if arguments.json else text,
                    flush=True,
                )
        report()
    return status


def _as_json(article: Any, result: Any, config: RunConfig) -> str:
    figures = result._asdict() | {"hit_limit": hit_limit(config, result.output_tokens)}
    line = {"id": article.id, "file": article.file, "summary": figures.pop("text")}
    return json.dumps(line | figures)


if __name__ == "__main__":
    cli.run_command(main)
