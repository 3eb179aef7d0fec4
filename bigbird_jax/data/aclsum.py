"""The 250 ACL papers of ACLSum (Takeshita et al. 2024), with their abstracts as summaries."""

import functools
import importlib.util
import json
from collections.abc import Iterator
from pathlib import Path

from bigbird_jax.data.documents import Document, Reader, Skipped, Source, is_leaked
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.text.stems import words

FILES = {"train": "train.jsonl", "validation": "val.jsonl", "test": "test.jsonl"}
TERMS = (
    "aclsum: papers from the ACL Anthology, collected by Takeshita et al. 2024. Those from before "
    "2016 are under CC BY-NC-SA 3.0, which rules out commercial use."
)
SHORTEST_SUMMARY_WORDS = 20


def aclsum_source() -> Source:
    """The papers that the `aclsum` package ships, in its own splits."""
    package = importlib.util.find_spec("aclsum")
    if package is None or package.origin is None:
        raise UserError("data.source=aclsum needs its package: pip install aclsum")
    folder = Path(package.origin).parent / "dataset"
    splits: dict[str, Reader] = {}
    files = []
    for split, name in FILES.items():
        ids = [json.loads(line)["id"] for line in (folder / name).read_bytes().splitlines()]
        papers = [folder / "paper_jsons" / f"{id_}.json" for id_ in ids]
        splits[split] = functools.partial(_read, papers)
        files += [folder / name, *papers]
    return Source(splits, files, [TERMS])


def _read(paths: list[Path]) -> Iterator[Document | Skipped]:
    for path in paths:
        paper = json.loads(path.read_bytes())
        body = "\n".join(paragraph["text"] for paragraph in paper["pdf_parse"]["body_text"])
        summary = words(paper["abstract"])
        if len(summary) < SHORTEST_SUMMARY_WORDS:
            yield Skipped("a missing abstract", path.stem)
        elif is_leaked(summary, words(body)):
            yield Skipped("an abstract that the body repeats", path.stem)
        else:
            yield Document(path.stem, body, paper["abstract"], paper.get("title", ""))
