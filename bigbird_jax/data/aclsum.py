"""The 250 ACL papers of ACLSum (Takeshita et al. 2024), with their abstracts as summaries."""

import importlib.util
import json
import re
from pathlib import Path

from bigbird_jax.data.corpus import Corpus, Document
from bigbird_jax.errors import UserError

FILES = {"train": "train.jsonl", "validation": "val.jsonl", "test": "test.jsonl"}
TERMS = (
    "aclsum: papers from the ACL Anthology, collected by Takeshita et al. 2024. Those from before "
    "2016 are under CC BY-NC-SA 3.0, which rules out commercial use."
)
# A body that holds this share of its abstract's 8-word runs would reward copying.
LEAK_LIMIT = 0.4
SHORTEST_SUMMARY_WORDS = 20


def read_aclsum() -> Corpus:
    """The papers that the `aclsum` package ships, in its own splits."""
    package = importlib.util.find_spec("aclsum")
    if package is None or package.origin is None:
        raise UserError("data.source=aclsum needs its package: pip install aclsum")
    folder = Path(package.origin).parent / "dataset"
    splits, notes = {}, [TERMS]
    for split, name in FILES.items():
        ids = [json.loads(line)["id"] for line in (folder / name).read_bytes().splitlines()]
        papers = [_read_paper(folder / "paper_jsons" / f"{id_}.json") for id_ in ids]
        splits[split] = [paper for paper in papers if _is_fair(paper)]
        if left_out := [paper.id for paper in papers if paper not in splits[split]]:
            notes.append(
                f"aclsum {split}: left out {', '.join(left_out)}, whose abstract is missing, or "
                "repeated in the body."
            )
    return Corpus(splits, notes)


def _read_paper(path: Path) -> Document:
    paper = json.loads(path.read_bytes())
    body = "\n".join(paragraph["text"] for paragraph in paper["pdf_parse"]["body_text"])
    return Document(path.stem, body, paper["abstract"])


def _is_fair(paper: Document) -> bool:
    summary, article = (re.findall(r"\w+", text.lower()) for text in (paper.summary, paper.article))
    if len(summary) < SHORTEST_SUMMARY_WORDS:
        return False
    body = f" {' '.join(article)} "
    runs = [f" {' '.join(summary[i : i + 8])} " for i in range(len(summary) - 7)]
    return sum(run in body for run in runs) < LEAK_LIMIT * len(runs)
