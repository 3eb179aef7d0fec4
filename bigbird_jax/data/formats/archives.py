"""The files in a folder, a zip archive or a tar archive. Nothing is extracted under its name."""

import functools
import os
import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bigbird_jax.data.formats import streams
from bigbird_jax.data.formats.streams import File, read_as

ARCHIVES = (".zip", ".tar", ".tgz", ".tbz2", ".txz")
# Symbolic links can make a folder endless.
DEEPEST_FOLDER = 8

# Each file, in order of name, under the parts of its path.
Tree = dict[tuple[str, ...], File]


def folder_files(folder: Path) -> Tree:
    """The files in a folder and in its subfolders."""
    found: Tree = {}
    for parent, folders, names in os.walk(folder, followlinks=True):
        parts = Path(parent).relative_to(folder).parts
        folders[:] = [x for x in folders if not _is_hidden(x) and len(parts) < DEEPEST_FOLDER]
        paths = (Path(parent, name) for name in names)
        found |= {(*parts, path.name): streams.on_disk(path) for path in paths if path.is_file()}
    return _visible(found)


def archive_files(archive: File) -> Tree:
    """The regular files in an archive, which stays open for as long as they are in use."""
    found: Tree = {}

    def add(name: str, size: int, open_member: Callable[[], Any]) -> None:
        found[Path(name).parts] = File(f"{archive.name}/{name}", size, open_member)

    if archive.suffix == ".zip":
        with read_as("a zip archive", archive):
            zipped = zipfile.ZipFile(archive.name)
        for entry in zipped.infolist():
            if not entry.is_dir():
                add(entry.filename, entry.compress_size, functools.partial(zipped.open, entry))
    else:
        with read_as("a tar archive", archive):
            tar = tarfile.TarFile(fileobj=streams.open_seekable(archive))
            members = [member for member in tar if member.isfile()]
        # A sparse member takes no room in the archive.
        streams.check_unpacked_size(archive, sum(member.size for member in members))
        for member in members:
            add(member.name, member.size, functools.partial(tar.extractfile, member))
    return _visible(found)


def not_read(names: list[str], reason: str) -> list[str]:
    """A note that names these files, if there are any."""
    more = f" and {len(names) - 8:,} more" if len(names) > 8 else ""
    return [f"Not read, since {reason}: {', '.join(names[:8])}{more}."] if names else []


def _visible(files: Tree) -> Tree:
    return {x: files[x] for x in sorted(files) if x and not any(map(_is_hidden, x))}


def _is_hidden(name: str) -> bool:
    """Whether it is a dot file, or one that macOS, Python or Office left beside the real ones."""
    return name.startswith((".", "__", "~$"))
