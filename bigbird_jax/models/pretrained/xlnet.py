"""XLNet's checkpoints."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from bigbird_jax.config import Architecture
from bigbird_jax.models.pretrained.bart import find_activation
from bigbird_jax.models.spec import Params
from bigbird_jax.models.xlnet import FORM
from bigbird_jax.runtime.errors import UserError

# Each is stored as [width, heads, head_dim].
PROJECTIONS = {
    "attention/query": "q",
    "attention/key": "k",
    "attention/value": "v",
    "attention/out": "o",
    "position": "r",
}
MODULES = {
    "attention_residual/norm": "rel_attn.layer_norm",
    "mlp/hidden": "ff.layer_1",
    "mlp/out": "ff.layer_2",
    "mlp_residual/norm": "ff.layer_norm",
}


def architecture(config: Mapping[str, Any]) -> Architecture:
    """The shape that config.json describes."""
    if config.get("attn_type", "bi") != "bi" or config.get("clamp_len", -1) > 0:
        raise UserError("Only an XLNet with attn_type bi and no clamp_len can be converted.")
    form: dict[str, Any] = FORM | {
        "activation": find_activation(config.get("ff_activation", "gelu"))
    }
    return Architecture(
        **form,
        vocab_size=config.get("vocab_size") or config["n_token"],
        width=config["d_model"],
        num_heads=config["n_head"],
        head_dim=config["d_model"] // config["n_head"],
        mlp_width=config["d_inner"],
        encoder_layers=config["n_layer"],
        norm_epsilon=config.get("layer_norm_eps", 1e-12),
    )


def params(
    read: Callable[[str], np.ndarray], shape: Architecture, tensors: Collection[str]
) -> Params:
    """The weights, from a function that reads one tensor by name.

    Those that tell two texts apart are left out: with one text they cancel in the softmax.
    """

    def stacked(name: str) -> np.ndarray:
        return np.stack([read(f"layer.{i}.{name}") for i in range(shape.encoder_layers)])

    layers = {
        "content_bias": stacked("rel_attn.r_w_bias"),
        "position_bias": stacked("rel_attn.r_r_bias"),
    }
    for ours, theirs in PROJECTIONS.items():
        x = stacked(f"rel_attn.{theirs}")
        x = x.reshape(*x.shape[:2], x.shape[2] * x.shape[3])
        layers[f"{ours}/kernel"] = x.swapaxes(1, 2) if theirs == "o" else x
    for ours, theirs in MODULES.items():
        if ours.endswith("norm"):
            layers[f"{ours}/scale"] = stacked(f"{theirs}.weight")
        else:
            layers[f"{ours}/kernel"] = stacked(f"{theirs}.weight").swapaxes(1, 2)
        layers[f"{ours}/bias"] = stacked(f"{theirs}.bias")
    embedding, has_bias = read("word_embedding.weight"), "lm_loss.bias" in tensors
    return {
        "embedding": embedding,
        "query_start": read("mask_emb")[0, 0],
        "logit_bias": read("lm_loss.bias")
        if has_bias
        else np.zeros(len(embedding), embedding.dtype),
        **{f"stack/layers/{name}": x for name, x in layers.items()},
    }
