"""Documents, and a corpus of them in splits."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Document(NamedTuple):
    """An article and its reference summary."""

    id: str
    article: str
    summary: str


@dataclasses.dataclass(frozen=True)
class Corpus:
    """The splits that a source has, and what a user should know about them."""

    splits: dict[str, list[Document]]
    notes: list[str]
    """Documents that were left out and why, and terms of use."""


def sample(documents: Sequence[Document], count: int, seed: int) -> list[Document]:
    """A random sample, or all if `count` is 0. A larger sample begins with the smaller one."""
    order = np.random.RandomState(seed % 2**32).permutation(len(documents))
    return [documents[i] for i in order[: count or None]]


def digest(documents: Sequence[Document]) -> str:
    """A fingerprint that changes if any document, or their order, does."""
    fingerprint = hashlib.sha256()
    for document in documents:
        fingerprint.update(json.dumps(document).encode())
    return fingerprint.hexdigest()[:16]
