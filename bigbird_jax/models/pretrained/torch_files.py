"""PyTorch's checkpoint files, read without PyTorch and without running anything that they name."""

import collections
import math
import pickle
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

STORAGES = {
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "DoubleStorage": np.float64,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "BoolStorage": np.bool_,
    "ByteStorage": np.uint8,
}


class Tensor(NamedTuple):
    """A stored tensor, whose shape is known before its bytes are read."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


class _View(NamedTuple):
    storage: str
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    """Knows dictionaries and tensors. A pickle that names anything else is refused."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.dtypes: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module == "torch" and name in STORAGES:
            return name
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, *layout: _View._make([*storage, *layout[:3]])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda view, *_: view
        raise pickle.UnpicklingError(
            f"it names {module}.{name}, which is no tensor and was not run"
        )

    def persistent_load(self, reference: Any) -> tuple[str, str]:
        _, dtype, key, *_ = reference
        self.dtypes[key] = dtype
        return key, dtype


def read_torch_file(path: Path) -> dict[str, Tensor]:
    """The tensors that `torch.save` wrote, as a zip archive or in its format before 1.6."""
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
    views, read_storage = _zipped(path) if is_zip else _legacy(path)

    def read(view: _View) -> np.ndarray:
        dtype = np.dtype(STORAGES[view.dtype])
        data, strides = read_storage(view.storage), [s * dtype.itemsize for s in view.strides]
        if math.prod(view.shape) * dtype.itemsize > len(data):
            raise ValueError("a tensor is larger than its storage")
        # NumPy refuses an offset or strides that would leave the buffer.
        return np.ndarray(view.shape, dtype, data, view.offset * dtype.itemsize, strides)

    def tensor(view: _View) -> Tensor:
        return Tensor(tuple(view.shape), lambda: read(view))

    return {name: tensor(view) for name, view in views.items() if isinstance(view, _View)}


def _zipped(path: Path) -> tuple[dict[str, Any], Callable[[str], bytes]]:
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{root}/data.pkl") as file:
            views = _Unpickler(file).load()

    def read_storage(key: str) -> bytes:
        with zipfile.ZipFile(path) as archive:
            return archive.read(f"{root}/data/{key}")

    return views, read_storage


def _legacy(path: Path) -> tuple[dict[str, Any], Callable[[str], bytes]]:
    """Three pickles of headers, the tensors, the storages' keys, then each one's size and bytes."""
    places = {}
    with path.open("rb") as file:
        for _ in range(3):
            _Unpickler(file).load()
        unpickler = _Unpickler(file)
        views = unpickler.load()
        for key in _Unpickler(file).load():
            (count,) = struct.unpack("<q", file.read(8))
            size = count * np.dtype(STORAGES[unpickler.dtypes[key]]).itemsize
            places[key] = file.tell(), size
            if not 0 <= size <= path.stat().st_size - file.tell():
                raise ValueError("it is cut short")
            file.seek(size, 1)

    def read_storage(key: str) -> bytes:
        with path.open("rb") as file:
            file.seek(places[key][0])
            return file.read(places[key][1])

    return views, read_storage
