"""Which files of a folder or an archive make up each split of a corpus."""

import collections
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from bigbird_jax.config import DataConfig
from bigbird_jax.data.formats.archives import Tree
from bigbird_jax.data.formats.streams import File
from bigbird_jax.runtime.errors import UserError

SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test",),
}
FOLDER_NAMES = {
    "article": ("article", "document", "doc", "text", "paper", "source", "report"),
    "summary": ("summary", "summaries", "abstract", "highlight", "target"),
}
DATA_SUFFIXES = (
    *(".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".tab", ".txt"),
    *(".parquet", ".pq", ".arrow", ".feather", ".xlsx"),
)
# What lies beside the data, as `save_to_disk` and people leave it.
_NOT_DATA = re.compile(
    r"(state|dataset_(infos?|dict))\.json|cache-.*\.arrow|(readme|licen[cs]e)\.txt", re.IGNORECASE
)


class Pair(NamedTuple):
    """An article and its summary, as files of the same name in two folders."""

    id: str
    article: File | None
    summary: File | None

    @property
    def files(self) -> list[File]:
        """Those of the two that are there."""
        return [file for file in (self.article, self.summary) if file]


def find_splits(name: str, tree: Tree, config: DataConfig) -> Mapping[str, Sequence[File | Pair]]:
    """What each split is read from. A corpus that names no splits has the one split `all`."""
    pairs = _find_pairs(tree, config)
    paired = {file for each in pairs.values() for file in files_of(each)}
    rest = {path: file for path, file in tree.items() if file not in paired}
    return _find_tables(name, rest) or pairs or {"all": _find_unsplit(name, tree)}


def files_of(items: Sequence[File | Pair]) -> list[File]:
    """The files that a split is read from."""
    return [file for x in items for file in (x.files if isinstance(x, Pair) else [x])]


def _find_tables(name: str, tree: Tree) -> dict[str, list[File]]:
    """The files of records in each split that is named as one. There may be none."""
    if splits := _splits_in(tree):
        return splits
    # An archive, or a download from a hub, has its splits one folder down.
    below: dict[str, Tree] = collections.defaultdict(dict)
    for path, file in tree.items():
        if len(path) > 1:
            below[path[0]][path[1:]] = file
    places = {place: splits for place, files in below.items() if (splits := _splits_in(files))}
    if len(places) > 1:
        raise UserError(f"{name} holds several corpora: {', '.join(places)}. Name one.")
    return next(iter(places.values()), {})


def _find_unsplit(name: str, tree: Tree) -> list[File]:
    """The one file of records, its shards, or a JSON file for each paper."""
    # pandas gives the table in papers.csv.tar.gz the archive's own name.
    files = [x for path, x in tree.items() if _is_data(path, x) or path[-1] == Path(name).name]
    if not files or (len(files) > 1 and all(file.suffix == ".txt" for file in files)):
        raise UserError(
            f"{name} has no train, validation or test file, no other file of records such as "
            "papers.csv, and no two folders such as articles/ and summaries/."
        )
    return _one_corpus(files, "corpus")


def _find_pairs(tree: Tree, config: DataConfig) -> dict[str, list[Pair]]:
    """The pairs in parallel folders, within folders of splits or around them. There may be none."""
    names = {
        kind: [given.lower()] if (given := getattr(config, f"{kind}_field")) else usual
        for kind, usual in FOLDER_NAMES.items()
    }
    kinds = {x + plural: kind for kind in names for x in names[kind] for plural in ("", "s")}
    splits = {x: split for split in SPLIT_NAMES for x in SPLIT_NAMES[split]}
    found: dict[tuple[str, str], dict[str, File]] = collections.defaultdict(dict)
    clashes = []
    for path, file in tree.items():
        folders = [part.lower() for part in path[:-1]]
        places = [i for i, folder in enumerate(folders) if folder in kinds]
        if places and (file.suffix == ".txt" or file.suffix not in DATA_SUFFIXES):
            kind = kinds[folders[places[-1]]]
            split = next((splits[folder] for folder in folders if folder in splits), "all")
            inner = "/".join(x for x in path[places[-1] + 1 :] if x.lower() not in splits)
            id_ = re.sub(r"\.\w+(\.(gz|bz2|xz|zst))?$", "", inner)
            if (other := found[split, id_].setdefault(kind, file)) is not file:
                clashes.append(f"Both {other.name} and {file.name} could be one {kind}. Keep one.")
    if not any(len(files) == 2 for files in found.values()):
        return {}
    if clashes:
        raise UserError(clashes[0])
    pairs = collections.defaultdict(list)
    for (split, id_), files in found.items():
        pairs[split].append(Pair(id_, files.get("article"), files.get("summary")))
    return {split: pairs[split] for split in SPLIT_NAMES if split in pairs} or dict(pairs)


def _splits_in(tree: Tree) -> dict[str, list[File]]:
    """The data files that a split's name marks, in their own name or as their folder's."""
    in_folders: list[tuple[str, File]] = []
    by_name: list[tuple[str, File]] = []
    other_json_files = 0
    for path, file in tree.items():
        if len(path) > 2 or not _is_data(path, file):
            continue
        words = {path[0].lower()} if len(path) == 2 else set(re.findall("[a-z]+", path[0].lower()))
        named = [split for split, names in SPLIT_NAMES.items() if words.intersection(names)]
        if len(named) == 1:
            (in_folders if len(path) == 2 else by_name).append((named[0], file))
        else:
            other_json_files += len(path) == 1 and file.suffix == ".json"
    # Among many papers, "a-test-of-attention.json" is one more paper.
    if other_json_files > 5 * len(by_name) and all(file.suffix == ".json" for _, file in by_name):
        by_name = []
    splits = {x: [file for y, file in in_folders + by_name if x == y] for x in SPLIT_NAMES}
    return {split: _one_corpus(files, f"{split} split") for split, files in splits.items() if files}


def _one_corpus(files: list[File], what: str) -> list[File]:
    """The files. Raises `UserError` unless they are numbered shards, or JSON for each paper."""
    shards = {re.sub(r"[-_.]?[0-9a-f]{12,}|\d+", "", x.name.rpartition("/")[2]): x for x in files}
    if len(shards) > 1 and any(file.suffix != ".json" for file in files):
        first, second, *_ = shards.values()
        raise UserError(f"Both {first.name} and {second.name} could be the {what}. Keep one.")
    return files


def _is_data(path: tuple[str, ...], file: File) -> bool:
    return file.suffix in DATA_SUFFIXES and not _NOT_DATA.fullmatch(path[-1])
