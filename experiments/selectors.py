"""Measures how much of a model's true attention each selector's extra blocks hold.

    python -m experiments.selectors --model google-t5/t5-small --data aclsum --pictures pictures
    python -m experiments.selectors --model runs/aft_bayes/aft/seed_0 --data aclsum \\
        --selectors random,prior,bayes,bayes@rounds=1,bayes@acquisition=ei,oracle

docs/bayesian-selector.md says what the figures mean.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from bigbird_jax import cli
from bigbird_jax.config.schema import SPLITS

SELECTORS = (
    "none,random,table,nearest,pooled,quest,prior,bayes,oracle,"
    "random@remainder=true,bayes@remainder=true"
)


def main(argv: Sequence[str]) -> int:
    """Prints the figures."""
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("--model", required=True, help="a hub id, a checkpoint's folder, or a run's folder")
    add("--data", required=True, help="a file, a folder or zip of splits, aclsum, or tfds:NAME")
    add("--split", choices=SPLITS, default="validation", help="(default: validation)")
    parser.add_count("--documents", "--papers", default=10, help="(default: 10)")
    add(
        "--selectors",
        default=SELECTORS,
        help="names or module:name, each with any @option=value; `own` is the model's own "
        "selector, as it was trained (default: %(default)s)",
    )
    add("--attention", metavar="ARM", help="the mixer and pattern, as aft@attention.num_extra=5")
    parser.add_count("--length", help="tokens read (default: 4096, or the model's limit)")
    parser.add_count("--block-size", help="(default: 1/64 of the length, up to 64)")
    add("--no-kl", action="store_true", help="skip the divergence, which takes most of the time")
    add("--pictures", type=Path, metavar="DIR", help="draw one head there, and in DIR/tensorboard")
    add("--layer", type=int, default=0, metavar="N", help="the layer of that head")
    add("--head", type=int, default=0, metavar="N", help="its number")
    add("--json", action="store_true", help="print JSON")
    parser.add_data_flags("article_field", "summary_field", "id_field", "encoding")
    given = parser.parse_args(argv)
    data = cli.data_of(given, source=given.data)

    # Imported late, so that --help need not wait for JAX.
    from bigbird_jax.selection.command import Request, study_selectors
    from bigbird_jax.selection.summary import format_summary

    # A selector of the user's own may lie in the current folder.
    sys.path.append(str(Path.cwd()))
    summary = study_selectors(
        Request(
            model=given.model,
            data=data,
            split=given.split,
            documents=given.documents,
            selectors=[name.strip() for name in given.selectors.split(",")],
            attention=given.attention,
            length=given.length,
            block_size=given.block_size,
            divergence=not given.no_kl,
            pictures=given.pictures,
            layer=given.layer,
            head=given.head,
        )
    )
    print(json.dumps(summary, indent=2) if given.json else format_summary(summary))
    return 0


if __name__ == "__main__":
    cli.run_command(main)
