"""T5 checkpoints in Hugging Face's format, as a mapping onto the encoder-decoder."""

from collections.abc import Collection, Mapping
from typing import Any

from bigbird_jax.config import Architecture
from bigbird_jax.models.pretrained.names import Place, Places
from bigbird_jax.runtime.errors import UserError

FEED_FORWARD = {"relu": ("relu", False), "gated-gelu": ("gelu_tanh", True)}
PROJECTIONS = {"query": "q", "key": "k", "value": "v", "out": "o"}


def architecture(config: Mapping[str, Any], tensors: Collection[str]) -> Architecture:
    """The shape that config.json describes."""
    kind = config.get("feed_forward_proj", "relu")
    if kind not in FEED_FORWARD:
        raise UserError(f"T5's feed_forward_proj {kind!r} is not one of {list(FEED_FORWARD)}.")
    activation, gated = FEED_FORWARD[kind]
    tied = config.get("tie_word_embeddings", True)
    scaled = config.get("scale_decoder_outputs", tied)
    return Architecture(
        vocab_size=config["vocab_size"],
        width=config["d_model"],
        num_heads=config["num_heads"],
        head_dim=config["d_kv"],
        mlp_width=config["d_ff"],
        encoder_layers=config["num_layers"],
        decoder_layers=config.get("num_decoder_layers") or config["num_layers"],
        activation=activation,
        gated_mlp=gated,
        use_bias=False,
        norm="rms",
        norm_position="pre",
        norm_epsilon=config.get("layer_norm_epsilon", 1e-6),
        positions="relative",
        relative_buckets=config.get("relative_attention_num_buckets", 32),
        relative_distance=config.get("relative_attention_max_distance", 128),
        # The first T5 ties and scales; later ones do neither, though a config may say they tie.
        tie_embeddings=(tied and scaled) or "lm_head.weight" not in tensors,
        scale_embeddings=False,
        scale_logits=scaled,
        scale_queries=False,
    )


def config_of(shape: Architecture) -> dict[str, Any]:
    """The settings of config.json that only T5 has, as near to the shape as they can be."""
    return {
        "num_heads": shape.num_heads,
        "d_kv": shape.head_dim,
        "d_ff": shape.mlp_width,
        "num_layers": shape.encoder_layers,
        "num_decoder_layers": shape.decoder_layers,
        "feed_forward_proj": "gated-gelu" if shape.gated_mlp else "relu",
        "layer_norm_epsilon": shape.norm_epsilon,
        "relative_attention_num_buckets": shape.relative_buckets,
        "relative_attention_max_distance": shape.relative_distance,
    }


def places(shape: Architecture) -> Places:
    """Where each weight of the softmax model is kept."""
    result = {"embedding": Place("shared.weight")}
    if not shape.tie_embeddings:
        result["output"] = Place("lm_head.weight")
    for side, depth in (("encoder", shape.encoder_layers), ("decoder", shape.decoder_layers)):
        table = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        result[f"{side}/positions/table"] = Place(table)
        result[f"{side}/final_norm/scale"] = Place(f"{side}.final_layer_norm.weight")
        for ours, theirs in _layer_names(side, shape.gated_mlp).items():
            name = f"{side}.block.{{}}.layer.{theirs}.weight"
            result[f"{side}/layers/{ours}"] = Place(name, layers=depth)
    return result


def _layer_names(side: str, gated: bool) -> dict[str, str]:
    mlp = (
        {"hidden": "wi_0", "gate": "wi_1", "out": "wo"} if gated else {"hidden": "wi", "out": "wo"}
    )
    sublayers = [("attention", "SelfAttention", PROJECTIONS), ("mlp", "DenseReluDense", mlp)]
    if side == "decoder":
        sublayers.insert(1, ("cross", "EncDecAttention", PROJECTIONS))
    names = {}
    for number, (ours, theirs, matrices) in enumerate(sublayers):
        names[f"{ours}_residual/norm/scale"] = f"{number}.layer_norm"
        names |= {f"{ours}/{a}/kernel": f"{number}.{theirs}.{b}" for a, b in matrices.items()}
    return names
