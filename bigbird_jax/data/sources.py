"""From `data.source` to a corpus."""

from pathlib import Path

from bigbird_jax.data.aclsum import read_aclsum
from bigbird_jax.data.corpus import Corpus
from bigbird_jax.data.jsonl import read_folder
from bigbird_jax.errors import UserError


def load_corpus(source: str) -> Corpus:
    """The corpus that `source` names."""
    if source == "aclsum":
        return read_aclsum()
    folder = Path(source).expanduser()
    if source and folder.is_dir():
        return read_folder(folder)
    problem = f"there is no folder {source!r}"
    if source.startswith("tfds:"):
        problem = "TFDS data sets cannot be read yet"
    elif folder.is_file():
        problem = f"{source} is a file"
    raise UserError(
        f"data.source: {problem}. Give aclsum, or a folder that holds train.jsonl, "
        "validation.jsonl and test.jsonl."
    )
