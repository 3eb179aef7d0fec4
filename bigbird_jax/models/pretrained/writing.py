"""A model as the files that Hugging Face's `transformers` loads. It needs no PyTorch."""

import dataclasses
import json
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers

from bigbird_jax.config import Architecture
from bigbird_jax.models.positions import sinusoids
from bigbird_jax.models.pretrained import FAMILIES, bart, names, places_of, t5
from bigbird_jax.models.spec import Params
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.text.tokenizer import UNKNOWN, Tokenizer

CLASSES = {"t5": "T5", "bart": "Bart", "pegasus": "Pegasus", "bigbird_pegasus": "BigBirdPegasus"}
# The BART family keeps all its other tensors under "model.".
OUTSIDE_THE_MODEL = ("lm_head.weight", "final_logits_bias")


def find_family(shape: Architecture) -> str:
    """The family whose config.json reads back as this shape. Raises `UserError` if none does."""
    changes = {family: _changes_needed(shape, family) for family in FAMILIES}
    nearest = min(changes, key=lambda family: len(changes[family]))
    if changes[nearest]:
        raise UserError(
            f"transformers has no model of this architecture. The nearest is {CLASSES[nearest]}: "
            f"train with these in model.architecture to export: {', '.join(changes[nearest])}."
        )
    return nearest


def model_config(shape: Architecture, family: str) -> dict[str, Any]:
    """What config.json says of the shape."""
    return {
        "architectures": [f"{CLASSES[family]}ForConditionalGeneration"],
        "model_type": family,
        "is_encoder_decoder": True,
        "dtype": "float32",
        "vocab_size": shape.vocab_size,
        "d_model": shape.width,
        "tie_word_embeddings": shape.tie_embeddings,
        **(t5 if family == "t5" else bart).config_of(shape),
    }


def weights_file(shape: Architecture, family: str, params: Params) -> bytes:
    """model.safetensors. Position tables repeat to `shape.max_positions` rows, as in our model."""
    size = shape.max_positions, shape.width
    tables = {k: np.resize(x, size) for k, x in params.items() if k.endswith("position_table")}
    tensors = names.to_tensors(places_of(shape, family), params | tables)
    if family == "pegasus":
        table = sinusoids(jnp.arange(shape.max_positions), shape.width, halves=True)
        tensors |= {
            f"{x}.embed_positions.weight": np.asarray(table) for x in ("encoder", "decoder")
        }
    if family != "t5":
        tensors = {k if k in OUTSIDE_THE_MODEL else f"model.{k}": x for k, x in tensors.items()}
    # safetensors would write a transposed array's memory as it lies.
    tensors = {name: np.ascontiguousarray(x) for name, x in tensors.items()}
    return safetensors.numpy.save(tensors, metadata={"format": "pt"})


def tokenizer_files(tokenizer: Tokenizer, longest: int) -> dict[str, Any]:
    """The contents of tokenizer.json and tokenizer_config.json, by name."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    # We add the first and last tokens when making a batch. There the tokenizer must.
    marks = [(backend.id_to_token(i), i) for i in (*tokenizer.begin_ids, tokenizer.end_id)]
    *begin, end = (token for token, _ in marks)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=[*begin, "$A", end], special_tokens=marks
    )
    settings = {
        # This class takes tokenizer.json as it is. A family's own would rebuild it in its own way.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": longest,
        "clean_up_tokenization_spaces": False,
        "pad_token": backend.id_to_token(tokenizer.pad_id),
        "eos_token": end,
        "unk_token": next((x for x in UNKNOWN if backend.token_to_id(x) is not None), None),
    }
    return {"tokenizer.json": json.loads(backend.to_str()), "tokenizer_config.json": settings}


def _changes_needed(shape: Architecture, family: str) -> list[str]:
    """The fields that the family cannot express, each as NAME=VALUE with the value that it can."""
    tensors = [place.name for place in places_of(shape, family).values()]
    theirs = (t5 if family == "t5" else bart).architecture(model_config(shape, family), tensors)
    unread = ["max_positions"] if family == "t5" else ["relative_buckets", "relative_distance"]
    if not theirs.use_bias:
        unread.append("bias_free_attention")
    return [
        f"{name}={value}"
        for name, value in dataclasses.asdict(theirs).items()
        if value != getattr(shape, name) and name not in unread
    ]
