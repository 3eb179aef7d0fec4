"""Checkpoints that are no encoder-decoder: BERT and DistilBERT for BertSum, and XLNet."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import tokenizers

from bigbird_jax.config import Architecture
from bigbird_jax.config.schema import BertSumConfig, XLNetConfig
from bigbird_jax.models.bertsum import BertSumSpec
from bigbird_jax.models.pretrained import Pretrained, bert, check_sizes, find_backend, xlnet
from bigbird_jax.models.pretrained.storage import Storage, read_json
from bigbird_jax.models.pretrained.torch_files import Tensor
from bigbird_jax.models.spec import Params
from bigbird_jax.models.xlnet import XLNetSpec
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.text.tokenizer import Tokenizer

FAMILIES = {"bertsum": ("bert", "distilbert"), "xlnet": ("xlnet",)}


class Encoder(Pretrained):
    """Its `params` are XLNet's, or those of BertSum without the head."""

    def mapped(self, array_of: Callable[[Tensor], np.ndarray]) -> Params:
        def read(name: str) -> np.ndarray:
            return array_of(self.tensors[name])

        if self.family == "xlnet":
            return xlnet.params(read, self.shape, self.tensors)
        return bert.params(read, self.shape, self.family)


def published_shape(name: str, system: str) -> Architecture:
    """The checkpoint's shape, from its config.json alone."""
    return describe(Storage(name), system)[1]


def describe(storage: Storage, system: str) -> tuple[dict[str, Any], Architecture]:
    """config.json and the shape in it, if the checkpoint is of a family that the system takes."""
    config = read_json(storage.need("config.json"))
    if (family := config.get("model_type")) not in FAMILIES[system]:
        raise UserError(
            f"{storage.name} is a {family} model, and {system} starts from "
            f"{' or '.join(FAMILIES[system])}. Give the arm a checkpoint of its own, with "
            "--config.overrides.ARM.model.init=NAME."
        )
    try:
        return config, (xlnet if system == "xlnet" else bert).architecture(config)
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise UserError(f"The model {storage.name} is damaged or incomplete: {error!r}.") from error


def find_encoder(name: str, system: str) -> Encoder:
    """The checkpoint in the folder `name`, or else with the hub id `name`."""
    storage = Storage(name)
    config, shape = describe(storage, system)
    family = config["model_type"]
    try:
        tokenizer = (
            Tokenizer(find_backend(storage, family)) if system == "xlnet" else _bert(storage)
        )
        tensors = {_plain(key, family): x for key, x in storage.tensors().items()}
        found = Encoder(family, shape, tokenizer, config, storage, tensors)
        if system == "xlnet":
            check_sizes(name, found, XLNetSpec(shape, XLNetConfig()))
        else:
            check_sizes(name, found, BertSumSpec(shape, BertSumConfig(), 8), within="bert/")
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise UserError(f"The model {name} is damaged or incomplete: {error!r}.") from error
    return found


def _plain(name: str, family: str) -> str:
    """A tensor's name without the task's prefix, and with the first BERTs' norms renamed."""
    name = name.removeprefix("transformer." if family == "xlnet" else f"{family}.")
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))


def _bert(storage: Storage) -> Tokenizer:
    if storage.find("tokenizer.json"):
        backend = find_backend(storage, "bert")
    elif vocabulary := storage.find("vocab.txt"):
        path = storage.find("tokenizer_config.json")
        lowercase = read_json(path).get("do_lower_case", True) if path else True
        built = tokenizers.BertWordPieceTokenizer(str(vocabulary), lowercase=lowercase)
        backend = tokenizers.Tokenizer.from_str(built.to_str())
    else:
        raise storage.lacks("tokenizer.json or vocab.txt")
    pad, start, end = map(backend.token_to_id, ("[PAD]", "[CLS]", "[SEP]"))
    if None in (pad, start, end):
        raise ValueError("its tokenizer lacks [PAD], [CLS] or [SEP]")
    return Tokenizer(backend, pad, start, end)
