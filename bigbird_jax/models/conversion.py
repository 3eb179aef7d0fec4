"""Pretrained softmax weights as the starting point of any arm, at any length."""

import dataclasses

import jax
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
    softmax = stretch_positions(spec, softmax)
    converted = dict(softmax)
    # In float32, so that runs in every precision start from the same weights.
    original = dataclasses.replace(spec, attention=AttentionConfig(), precision="float32").bind(
        softmax
    )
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


def stretch_positions(spec: ModelSpec, params: Params) -> Params:
    """Each learned position table, repeated until it has the length that `spec` needs.

    Repeating leaves short inputs as they were, and keeps the step from each position to the next,
    which heads that look at a neighbour rely on. Interpolating would change both.
    """
    tables = {k: x for k, x in jax.eval_shape(spec.init).items() if k.endswith("position_table")}
    return params | {k: jnp.resize(params[k], x.shape) for k, x in tables.items()}


def _to_aft(
    spec: ModelSpec, params: Params, side: str, mean_YxE: Array, scalar_keys: bool
) -> Params:
    """With each query replaced by the mean query, the logit q . k is a linear key: AFT's K."""
    prefix, shape = f"{side}/layers/attention/", spec.shape
    old = {name.removeprefix(prefix): x for name, x in params.items() if name.startswith(prefix)}
    query_YxI = jnp.einsum("ye,yei->yi", mean_YxE, old["query/kernel"]) + old.get("query/bias", 0)
    query_YxI *= shape.head_dim**-0.5 if shape.scale_queries else 1
    products_YxExI = old["key/kernel"] * query_YxI[:, None]
    key_YxExH = products_YxExI.reshape(*mean_YxE.shape, shape.num_heads, -1).sum(3)
    key = key_YxExH if scalar_keys else jnp.repeat(key_YxExH, shape.head_dim, axis=2)
    # The gate starts at sigmoid(0) = 1/2, so the output doubles.
    new = {"key/kernel": key, "out/kernel": 2 * old["out/kernel"]}
    new |= {name: jnp.zeros_like(x) for name, x in old.items() if name.startswith("query/")}
    if "key/bias" in old:
        # What all keys share cancels in AFT's ratio.
        new["key/bias"] = jnp.zeros_like(key[:, 0])
    return {prefix + name: x for name, x in new.items()}
