"""BART, Pegasus and BigBird-Pegasus, which share their tensors' names but for a few."""

from collections.abc import Collection, Mapping
from typing import Any

from bigbird_jax.config import Architecture
from bigbird_jax.models.pretrained.names import Place, Places
from bigbird_jax.runtime.errors import UserError

ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "out_proj"}
BIGBIRD_PROJECTIONS = {
    "query": "self.query",
    "key": "self.key",
    "value": "self.value",
    "out": "output",
}


def find_activation(name: str) -> str:
    """Our name for the activation that config.json names."""
    if name not in ACTIVATIONS:
        raise UserError(f"The activation {name!r} is not one of {list(ACTIVATIONS)}.")
    return ACTIVATIONS[name]


def architecture(config: Mapping[str, Any], tensors: Collection[str]) -> Architecture:
    """The shape that config.json describes."""
    family = config["model_type"]
    is_bart, is_bigbird = family == "bart", family == "bigbird_pegasus"
    activation = config.get("activation_function", "gelu_new" if is_bigbird else "gelu")
    for size in ("attention_heads", "ffn_dim"):
        if config[f"encoder_{size}"] != config[f"decoder_{size}"]:
            raise UserError(f"An encoder and a decoder that differ in {size} cannot be converted.")
    return Architecture(
        vocab_size=config["vocab_size"],
        width=config["d_model"],
        num_heads=config["encoder_attention_heads"],
        head_dim=config["d_model"] // config["encoder_attention_heads"],
        mlp_width=config["encoder_ffn_dim"],
        encoder_layers=config["encoder_layers"],
        decoder_layers=config["decoder_layers"],
        activation=find_activation(activation),
        use_bias=True,
        bias_free_attention=is_bigbird and not config.get("use_bias", False),
        logit_bias="final_logits_bias" in tensors,
        norm="layer",
        norm_position="post" if is_bart else "pre",
        embedding_norm=is_bart,
        norm_epsilon=1e-5,
        positions="sinusoidal_halves" if family == "pegasus" else "learned",
        max_positions=config.get("max_position_embeddings", 4096 if is_bigbird else 1024),
        tie_embeddings=config.get("tie_word_embeddings", True),
        scale_embeddings=config.get("scale_embedding", is_bigbird),
        scale_logits=False,
        scale_queries=True,
    )


def config_of(shape: Architecture) -> dict[str, Any]:
    """The settings of config.json that only these families have."""
    return {
        "encoder_attention_heads": shape.num_heads,
        "decoder_attention_heads": shape.num_heads,
        "encoder_ffn_dim": shape.mlp_width,
        "decoder_ffn_dim": shape.mlp_width,
        "encoder_layers": shape.encoder_layers,
        "decoder_layers": shape.decoder_layers,
        "activation_function": next(k for k, x in ACTIVATIONS.items() if x == shape.activation),
        "use_bias": not shape.bias_free_attention,
        "max_position_embeddings": shape.max_positions,
        "scale_embedding": shape.scale_embeddings,
    }


def places(shape: Architecture, family: str) -> Places:
    """Where each weight of the softmax model is kept."""
    result = {"embedding": Place("shared.weight")}
    if not shape.tie_embeddings:
        result["output"] = Place("lm_head.weight")
    if shape.logit_bias:
        result["logit_bias"] = Place("final_logits_bias", is_row=True)
    # BigBird-Pegasus calls its final norm layernorm_embedding.
    norm = "layer_norm" if family == "pegasus" else "layernorm_embedding"
    own_norm = "embedding_norm" if shape.embedding_norm else "final_norm"
    for side, depth in (("encoder", shape.encoder_layers), ("decoder", shape.decoder_layers)):
        result[f"{side}/{own_norm}/scale"] = Place(f"{side}.{norm}.weight")
        result[f"{side}/{own_norm}/bias"] = Place(f"{side}.{norm}.bias")
        if shape.positions == "learned":
            name, unused = f"{side}.embed_positions.weight", 2 if family == "bart" else 0
            result[f"{side}/position_table"] = Place(name, unused_rows=unused)
        for ours, theirs in _layer_names(side, shape, family).items():
            result[f"{side}/layers/{ours}"] = Place(f"{side}.layers.{{}}.{theirs}", layers=depth)
    return result


def _layer_names(side: str, shape: Architecture, family: str) -> dict[str, str]:
    is_sparse = (family, side) == ("bigbird_pegasus", "encoder")
    attentions = [("attention", "self_attn", BIGBIRD_PROJECTIONS if is_sparse else PROJECTIONS)]
    if side == "decoder":
        attentions.append(("cross", "encoder_attn", PROJECTIONS))
    # Our name, theirs, our name for its weight, and whether it has a bias.
    modules = [
        ("mlp/hidden", "fc1", "kernel", True),
        ("mlp/out", "fc2", "kernel", True),
        ("mlp_residual/norm", "final_layer_norm", "scale", True),
    ]
    for ours, theirs, projections in attentions:
        modules.append((f"{ours}_residual/norm", f"{theirs}_layer_norm", "scale", True))
        biased = not shape.bias_free_attention
        modules += [
            (f"{ours}/{a}", f"{theirs}.{b}", "kernel", biased) for a, b in projections.items()
        ]
    names = {f"{ours}/{weight}": f"{theirs}.weight" for ours, theirs, weight, _ in modules}
    return names | {f"{ours}/bias": f"{theirs}.bias" for ours, theirs, _, has in modules if has}
