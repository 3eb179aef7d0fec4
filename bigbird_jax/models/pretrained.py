"""Finding a pretrained checkpoint, in a folder or on the Hugging Face hub, and reading it."""

import dataclasses
import json
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import safetensors

from bigbird_jax.config import Architecture, AttentionConfig
from bigbird_jax.errors import UserError
from bigbird_jax.models import t5
from bigbird_jax.models.transformer import ModelSpec, Params
from bigbird_jax.text.tokenizer import Tokenizer

FILES = ("config.json", "tokenizer.json", "model.safetensors")


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A checkpoint whose files are at hand, and whose tensors fit its config."""

    folder: Path
    shape: Architecture
    tokenizer: Tokenizer

    def params(self) -> Params:
        """The weights of the softmax model, in float32."""
        with safetensors.safe_open(self.folder / "model.safetensors", "numpy") as file:
            return t5.params(lambda name: file.get_tensor(name).astype(np.float32), self.shape)


def find_pretrained(name: str) -> Pretrained:
    """The checkpoint in the folder `name`, or else with the hub id `name`."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = _download(name)
    for file in FILES:
        if not (folder / file).is_file():
            raise UserError(f"model.init: {name} has no {file}. It needs {', '.join(FILES)}.")
    try:
        config = json.loads((folder / "config.json").read_bytes())
        _check_family(name, config)
        with safetensors.safe_open(folder / "model.safetensors", "numpy") as weights:
            names = weights.keys()
            sizes = {key: weights.get_slice(key).get_shape() for key in names}
        shape = t5.architecture(config, separate_output="lm_head.weight" in sizes)
        _check_sizes(name, shape, sizes)
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise UserError(f"model.init: {name} is damaged or incomplete: {error!r}.") from error
    tokenizer = Tokenizer.load(folder / "tokenizer.json")
    if tokenizer.vocab_size > shape.vocab_size:
        raise UserError(f"model.init: the tokenizer of {name} has more tokens than its model.")
    return Pretrained(folder, shape, tokenizer)


def find_tokenizer(name: str) -> Tokenizer:
    """The tokenizer of a checkpoint or of a run's folder, without any weights."""
    folder = Path(name).expanduser()
    return Tokenizer.load(folder / FILES[1] if folder.is_dir() else _fetch(name, FILES[1]))


def _check_family(name: str, config: object) -> None:
    family = config.get("model_type") if isinstance(config, dict) else None
    if family != "t5":
        raise UserError(f"model.init: {name} is a {family} model. Only T5 can be converted.")


def _check_sizes(name: str, shape: Architecture, sizes: dict[str, list[int]]) -> None:
    # Tensors of a type with no bytes stand in for the weights, which need not be read for this.
    found = t5.params(lambda key: np.empty(sizes[key], np.dtype([])), shape)
    for key, wanted in jax.eval_shape(ModelSpec(shape, AttentionConfig(), 1, 1).init).items():
        if found[key].shape != wanted.shape:
            raise UserError(
                f"model.init: in {name}, {key} is {found[key].shape}, but config.json makes it "
                f"{wanted.shape}."
            )


def _download(name: str) -> Path:
    # The small file comes first, so that a model of another family is refused before its weights.
    _check_family(name, json.loads(_fetch(name, "config.json").read_bytes()))
    return [_fetch(name, file) for file in FILES][-1].parent


def _fetch(name: str, file: str) -> Path:
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name).exists():
        raise UserError(f"There is no folder {name} to hold a model.")
    try:
        return Path(huggingface_hub.hf_hub_download(name, file))
    except Exception as error:
        reason = (str(error).strip().splitlines() or [""])[0]
        raise UserError(
            f"The model {name} is not a folder, and the Hugging Face hub did not give its {file} "
            f"({type(error).__name__}: {reason}). Check the name and the network, or name a folder."
        ) from error
