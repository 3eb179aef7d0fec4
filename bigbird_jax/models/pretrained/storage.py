"""A checkpoint's files, in a folder or on the Hugging Face hub, and the tensors in them."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from bigbird_jax.models.pretrained.torch_files import Tensor, read_torch_file
from bigbird_jax.runtime.errors import UserError

WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)


class Storage:
    """The files of the folder `name`, or else of the hub's model `name`, fetched as needed."""

    def __init__(self, name: str) -> None:
        self.name, self._folder = name, Path(name).expanduser()
        self.used: list[Path] = []
        self.unreachable: list[str] = []
        """Files that the hub may have, but that are not cached and could not be asked for."""
        is_path = name.startswith((".", "/", "~")) or name.count("/") > 1 or self._folder.exists()
        if not name or (is_path and not self._folder.is_dir()):
            raise UserError(f"There is no folder {name} to hold a model.")

    def find(self, file: str) -> Path | None:
        """The file on this machine, or None if the checkpoint has no such file."""
        path = self._folder / file
        if not self._folder.is_dir():
            try:
                path = Path(huggingface_hub.hf_hub_download(self.name, file))
            except Exception as error:
                if isinstance(error, EntryNotFoundError) and self.used:
                    known_absent = (
                        huggingface_hub.try_to_load_from_cache(self.name, file) is not None
                    )
                    if isinstance(error, LocalEntryNotFoundError) and not known_absent:
                        self.unreachable.append(file)
                    return None
                reason = (str(error).strip().splitlines() or [""])[0]
                raise UserError(
                    f"The model {self.name} is not a folder, and the Hugging Face hub did not give "
                    f"its {file} ({type(error).__name__}: {reason}). Check the name and network."
                ) from error
        if not path.is_file():
            return None
        self.used.append(path)
        return path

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
