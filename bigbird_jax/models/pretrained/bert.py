"""BERT and DistilBERT, as the encoder of BertSum."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bigbird_jax.config import Architecture
from bigbird_jax.models.bertsum import FORM
from bigbird_jax.models.pretrained.bart import find_activation
from bigbird_jax.models.spec import Params
from bigbird_jax.runtime.errors import UserError

# Our name for a module, then BERT's and DistilBERT's.
MODULES = (
    ("attention/query", "attention.self.query", "attention.q_lin"),
    ("attention/key", "attention.self.key", "attention.k_lin"),
    ("attention/value", "attention.self.value", "attention.v_lin"),
    ("attention/out", "attention.output.dense", "attention.out_lin"),
    ("attention_residual/norm", "attention.output.LayerNorm", "sa_layer_norm"),
    ("mlp/hidden", "intermediate.dense", "ffn.lin1"),
    ("mlp/out", "output.dense", "ffn.lin2"),
    ("mlp_residual/norm", "output.LayerNorm", "output_layer_norm"),
)


def architecture(config: Mapping[str, Any]) -> Architecture:
    """The shape that config.json describes."""
    if config.get("position_embedding_type", "absolute") != "absolute" or config.get("is_decoder"):
        raise UserError("Only a bidirectional BERT with absolute positions can be converted.")
    names = ("hidden_size", "num_attention_heads", "intermediate_size", "num_hidden_layers")
    if config["model_type"] == "distilbert":
        names = ("dim", "n_heads", "hidden_dim", "n_layers")
    width, heads, mlp_width, depth = (config[name] for name in names)
    activation = find_activation(config.get("hidden_act", config.get("activation", "gelu")))
    form: dict[str, Any] = FORM | {"activation": activation}
    return Architecture(
        **form,
        vocab_size=config["vocab_size"],
        width=width,
        num_heads=heads,
        head_dim=width // heads,
        mlp_width=mlp_width,
        encoder_layers=depth,
        norm_epsilon=config.get("layer_norm_eps", 1e-12),
        max_positions=config.get("max_position_embeddings", 512),
    )


def params(read: Callable[[str], np.ndarray], shape: Architecture, family: str) -> Params:
    """The encoder's weights, from a function that reads one tensor by name."""
    is_distilled, embedding = family == "distilbert", read("embeddings.word_embeddings.weight")
    result = {
        "embedding": embedding,
        "segment_table": np.zeros((2, shape.width), embedding.dtype)
        if is_distilled
        else read("embeddings.token_type_embeddings.weight")[:2],
        "stack/position_table": read("embeddings.position_embeddings.weight"),
        "stack/embedding_norm/scale": read("embeddings.LayerNorm.weight"),
        "stack/embedding_norm/bias": read("embeddings.LayerNorm.bias"),
    }
    start = "transformer.layer" if is_distilled else "encoder.layer"
    for ours, *theirs in MODULES:
        weight = "scale" if ours.endswith("norm") else "kernel"
        for name, part in ((weight, "weight"), ("bias", "bias")):
            names = (
                f"{start}.{i}.{theirs[is_distilled]}.{part}" for i in range(shape.encoder_layers)
            )
            result[f"stack/layers/{ours}/{name}"] = np.stack([read(x).T for x in names])
    return {f"bert/{name}": x for name, x in result.items()}
