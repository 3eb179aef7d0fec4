"""From `data.source` to the readers of its splits."""

import contextlib
import sys
from pathlib import Path

from bigbird_jax.config import DataConfig
from bigbird_jax.data.aclsum import aclsum_source
from bigbird_jax.data.documents import Source
from bigbird_jax.data.user_files import user_source
from bigbird_jax.runtime.errors import UserError


def open_source(config: DataConfig) -> Source:
    """The corpus that `config.source` names. No document is read yet."""
    name, path = config.source, Path(config.source).expanduser()
    if name == "aclsum":
        return aclsum_source()
    if name.startswith("tfds:") or (
        (path / "dataset_info.json").is_file() and any(path.glob("*record-*"))
    ):
        # Imported late: TFDS is slow to load, and most sources do without it.
        from bigbird_jax.data import tfds

        # TFDS prints its progress, and standard output is for results.
        with contextlib.redirect_stdout(sys.stderr):
            if name.startswith("tfds:"):
                return tfds.tfds_source(name.removeprefix("tfds:"), config)
            return tfds.prepared_source(path, config)
    if not name or not (path.is_dir() or path.is_file()):
        raise UserError(
            f"There is no file or folder {name!r}. A corpus is aclsum, tfds:NAME, a file, or a "
            "folder or archive of files."
        )
    return user_source(path, config)
