"""A checkpoint's files, in a folder or on the Hugging Face hub, and the tensors in them."""

import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors
from huggingface_hub import errors

from bigbird_jax.models.pretrained.torch_files import Tensor, read_torch_file
from bigbird_jax.runtime.errors import UserError

WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# OWNER/NAME@REVISION. A colon does too, since in an arm's name an @ starts the next setting.
BEFORE_REVISION = re.compile("[@:]")
LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


def at_revision(name: str, revision: str) -> str:
    """The name of the same model on the hub, at this revision."""
    return f"{BEFORE_REVISION.split(name)[0]}@{revision}"


class Storage:
    """The files of the folder `name`, or else of the hub's model `name`, fetched as needed.

    A hub id may end in @REVISION: a branch, a tag or a commit. The first file that is fetched
    resolves it to a commit, and every later file comes from that commit.
    """

    def __init__(self, name: str) -> None:
        self.name, self._folder = name, Path(name).expanduser()
        self._repository, *named = BEFORE_REVISION.split(name, maxsplit=1)
        self._requested = named[0] if named else "main"
        self.revision: str | None = None
        """The hub's commit, once a file has been fetched. None for a folder."""
        self.used: list[Path] = []
        self.unreachable: list[str] = []
        """Files that the hub may have, but that are not cached and could not be asked for."""
        is_path = name.startswith((".", "/", "~")) or self._repository.count("/") > 1
        if not name or ((is_path or self._folder.exists()) and not self._folder.is_dir()):
            raise UserError(f"There is no folder {name} to hold a model.")
        if not self._requested and not self._folder.is_dir():
            raise UserError(f"{name} lacks its revision. Add a branch, a tag or a commit.")

    def find(self, file: str) -> Path | None:
        """The file on this machine, or None if the checkpoint has no such file."""
        path = self._folder / file if self._folder.is_dir() else self._fetch(file)
        if path is None or not path.is_file():
            return None
        self.used.append(path)
        return path

    def _fetch(self, file: str) -> Path | None:
        repository, commit = self._repository, self.revision
        # A commit never changes, so what the cache knows of it is final, a file's absence too.
        if commit and (
            cached := huggingface_hub.try_to_load_from_cache(repository, file, revision=commit)
        ):
            return Path(cached) if isinstance(cached, str) else None
        try:
            path = Path(
                huggingface_hub.hf_hub_download(
                    repository, file, revision=commit or self._requested
                )
            )
        except Exception as error:
            if commit is None or not isinstance(error, errors.EntryNotFoundError):
                raise UserError(self._advice(file, error)) from error
            if isinstance(error, errors.LocalEntryNotFoundError):
                self.unreachable.append(file)
            return None
        # The cache keeps each file as snapshots/COMMIT/FILE.
        self.revision = path.parent.name
        return path

    def _advice(self, file: str, error: Exception) -> str:
        repository = self._repository
        if isinstance(error, errors.GatedRepoError):
            return (
                f"The model {repository} is gated. Ask for access at "
                f"https://huggingface.co/{repository}, then {LOG_IN}."
            )
        if isinstance(error, errors.RepositoryNotFoundError):
            return (
                f"The model {repository} is not a folder, and the Hugging Face hub does not show "
                f"it. Check the name. If the model is private, {LOG_IN}."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return (
                f"The model {repository} has no revision {self._requested}. Name one of its "
                "branches, tags or commits."
            )
        reason = str(error).strip().partition("\n")[0]
        return (
            f"The model {self.name} is not a folder, and the Hugging Face hub did not give its "
            f"{file} ({type(error).__name__}: {reason}). Check the name and network."
        )

    def need(self, file: str) -> Path:
        """The file on this machine."""
        if (path := self.find(file)) is None:
            raise self.lacks(file)
        return path

    def lacks(self, what: str) -> UserError:
        """The refusal of a checkpoint without some file."""
        why = " in the cache, and the hub cannot be reached" if self.unreachable else ""
        return UserError(f"The model {self.name} has no {what}{why}.")

    def tensors(self) -> dict[str, Tensor]:
        """The weights by name, from one file or from shards."""
        path = next(filter(None, map(self.find, WEIGHTS)), None)
        if path is None:
            raise self.lacks("model.safetensors or pytorch_model.bin")
        shards = [path]
        if path.name.endswith(".json"):
            index = read_json(path)
            names = _guarded(path, lambda: {Path(x).name for x in index["weight_map"].values()})
            shards = [self.need(name) for name in sorted(names)]
        return {name: tensor for shard in shards for name, tensor in _open(shard).items()}


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    return _guarded(path, lambda: dict(json.loads(path.read_bytes())))


def _open(path: Path) -> dict[str, Tensor]:
    read = _read_safetensors if path.name.endswith(".safetensors") else read_torch_file
    tensors = _guarded(path, lambda: read(path))
    return {
        k: Tensor(x.shape, functools.partial(_guarded, path, x.read)) for k, x in tensors.items()
    }


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    def read(name: str) -> np.ndarray:
        with safetensors.safe_open(path, "numpy") as file:
            return file.get_tensor(name)

    with safetensors.safe_open(path, "numpy") as file:
        names = file.keys()
        return {
            k: Tensor(tuple(file.get_slice(k).get_shape()), functools.partial(read, k))
            for k in names
        }


def _guarded(path: Path, read: Callable[[], Any]) -> Any:
    try:
        return read()
    except MemoryError:
        raise
    # A damaged pickle can raise nearly anything.
    except Exception as error:
        raise UserError(f"Cannot read {path}: {error or type(error).__name__}.") from error
