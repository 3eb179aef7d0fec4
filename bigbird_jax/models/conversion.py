"""Pretrained softmax weights as the starting point of any arm."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from bigbird_jax.config import AttentionConfig
from bigbird_jax.models.transformer import ModelSpec, Params


def convert(
    spec: ModelSpec,
    softmax: Params,
    source_BxS: Array,
    source_mask_BxS: Array,
    previous_BxT: Array,
    target_mask_BxT: Array,
) -> Params:
    """The arm's weights. Only AFT layers change, using the tokens of a few training documents."""
    converted = dict(softmax)
    original = dataclasses.replace(spec, attention=AttentionConfig()).bind(softmax)
    memory_BxSxE, encoder = original.encode(source_BxS, source_mask_BxS)
    _, decoder = original.decode(memory_BxSxE, source_mask_BxS, previous_BxT)
    for name, side, trace, mask_BxL in (
        ("encoder", spec.encoder, encoder, source_mask_BxS),
        ("decoder", spec.decoder, decoder, target_mask_BxT),
    ):
        if side.aft_form is not None:
            mean_YxE = trace.input_BxLxE.mean((1, 2), where=mask_BxL[:, :, None])
            converted |= _to_aft(spec, softmax, name, mean_YxE, side.aft_form == "conv")
    # Under jit, only the fresh weights that the checkpoint has no match for are ever computed.
    return {name: converted.get(name, fresh) for name, fresh in spec.init().items()}


def _to_aft(
    spec: ModelSpec, params: Params, side: str, mean_YxE: Array, scalar_keys: bool
) -> Params:
    """With each query replaced by the mean query, the logit q . k is a linear key: AFT's K."""
    names = [f"{side}/layers/attention/{part}/kernel" for part in ("query", "key", "out")]
    query, key, out = (params[name] for name in names)
    by_head = (*key.shape[:2], spec.shape.num_heads, spec.shape.head_dim)
    mean_YxHxD = jnp.einsum("ye,yehd->yhd", mean_YxE, query.reshape(by_head))
    key_YxExH = jnp.einsum("yehd,yhd->yeh", key.reshape(by_head), mean_YxHxD)
    key = key_YxExH if scalar_keys else jnp.repeat(key_YxExH, spec.shape.head_dim, axis=2)
    # The gate starts at sigmoid(0) = 1/2, so the output doubles.
    return dict(zip(names, (jnp.zeros_like(query), key, 2 * out), strict=True))
