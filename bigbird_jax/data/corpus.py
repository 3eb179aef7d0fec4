"""A source, read and checked once, and kept on disk in splits."""

import collections
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from bigbird_jax.config import DataConfig
from bigbird_jax.config.schema import SPLITS, EvalConfig
from bigbird_jax.data import cache
from bigbird_jax.data.documents import Document, SkipCount, Skipped, Source, article_key, sample
from bigbird_jax.data.sources import open_source
from bigbird_jax.runtime import files
from bigbird_jax.text.stems import words

# The fields of `DataConfig` that can change which documents each split holds.
READING_FIELDS = (
    "source article_field summary_field id_field title_field encoding summary_list split_seed "
    "held_out_share"
)


class Corpus:
    """The documents in a cache entry. A split that the source lacks is empty."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.splits: dict[str, Sequence[Document]] = {
            split: cache.StoredList(path, split, from_row) for split in SPLITS
        }
        facts = cache.StoredList(path, "facts", json.loads)[0]
        self.notes: list[str] = facts["notes"]
        self.train_digest: str = facts["train_digest"]
        self.titles_digest: str = facts["titles_digest"]
        """Of the titles in all splits, which only tf-idf reads. Empty if there are none."""

    def scored(self, config: EvalConfig) -> Iterator[Document]:
        """The documents that a run summarizes, which the plan fingerprints beforehand."""
        return sample(self.splits[config.split], config.num_examples, config.seed)

    def count_in_training(self, documents: Iterable[Document]) -> int:
        """How many of these documents' articles are also in the training split."""
        keys = collections.Counter(article_key(words(x.article)) for x in documents)
        return sum(keys.pop(key, 0) for key in cache.StoredList(self.path, "train keys", bytes))


def load_corpus(config: DataConfig, cache_folder: Path) -> Corpus:
    """The corpus that the config names. It is parsed again only if its files have changed."""
    source = open_source(config)
    contents = [(str(path), files.digest(path)) for path in source.files]
    settings = [getattr(config, name) for name in READING_FIELDS.split()]
    depends_on = [contents, list(source.splits), settings]
    # What listing the folder found is said afresh, since it can change while the documents do not.
    listing_notes = source.notes.copy()
    source.notes.clear()
    path = cache.entry(cache_folder, "documents", depends_on, lambda: _rows(source, config))
    corpus = Corpus(path)
    corpus.notes += listing_notes
    return corpus


def digest(documents: Iterable[Document]) -> str:
    """A fingerprint that changes if any document, or their order, does."""
    fingerprint = hashlib.sha256()
    for document in documents:
        fingerprint.update(_digested_bytes(document))
    return fingerprint.hexdigest()[:16]


def hashed_split(document: Document, config: DataConfig) -> str:
    """The split of a lone file's document. Copies of an article share one, wherever they lie."""
    text = f"{config.split_seed} {' '.join(words(document.article))}"
    draw = int.from_bytes(hashlib.sha256(text.encode()).digest()[:6]) / 2**48
    share = config.held_out_share
    return "test" if draw < share else "validation" if draw < 2 * share else "train"


def to_row(document: Document) -> bytes:
    """The document's row in a cache entry."""
    return json.dumps(document, ensure_ascii=False).encode()


def from_row(row: bytes) -> Document:
    """The reverse of `to_row`."""
    id_, article, summary, title, other_summaries = json.loads(row)
    return Document(id_, article, summary, title, tuple(other_summaries))


def _digested_bytes(document: Document) -> bytes:
    """Without the title, which has a digest of its own."""
    return json.dumps([*document[:3], *document.other_summaries], ensure_ascii=False).encode()


def _rows(source: Source, config: DataConfig) -> Iterator[tuple[str, bytes]]:
    train, titles, notes = hashlib.sha256(), hashlib.sha256(), []
    counts: collections.Counter[str] = collections.Counter()
    for name, read in source.splits.items():
        skips = SkipCount()
        for item in tqdm(read(), f"reading {name}", unit=" documents", delay=3, mininterval=1):
            if isinstance(item, Skipped):
                skips.add(item)
                continue
            split = hashed_split(item, config) if name == "all" else name
            counts[split] += 1
            counts["titled"] += bool(item.title)
            titles.update(json.dumps(item.title).encode())
            if split == "train":
                train.update(_digested_bytes(item))
                yield "train keys", article_key(words(item.article))
            yield split, to_row(item)
        notes += skips.notes(name)
    sizes = ", ".join(f"{counts[split]:,} {split}" for split in SPLITS)
    how = ", split by a seeded hash" if "all" in source.splits else ""
    notes = [f"Documents: {sizes}{how}.", *source.notes, *notes]
    facts = {
        "notes": notes,
        "train_digest": train.hexdigest()[:16],
        "titles_digest": titles.hexdigest()[:16] if counts["titled"] else "",
    }
    yield "facts", json.dumps(facts).encode()
