"""The runs of a study and their sizes, worked out from shapes, with no documents or weights."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax

from bigbird_jax.config import Architecture, RunConfig, StudyConfig, arm_config
from bigbird_jax.config.systems import has_model
from bigbird_jax.models.layers import Dropout
from bigbird_jax.models.pretrained import FAMILIES, bart, encoders, t5
from bigbird_jax.models.pretrained.storage import Storage, read_json
from bigbird_jax.models.spec import Params, Spec
from bigbird_jax.models.transformer import ModelSpec
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.study.plan import check_attention
from bigbird_jax.systems.rivals import RIVALS
from bigbird_jax.training.sharding import devices_used, map_named, share_of, split_axis
from bigbird_jax.training.step import initial_state


class Size(NamedTuple):
    """A model, and the bytes that each device needs to train it."""

    parameters: int
    devices: int
    state_bytes: int
    """The weights and the optimiser's state. It is exact."""
    step_bytes: int
    """An estimate of the gradients and activations, at the maximum lengths."""


def dry_run(
    study: StudyConfig, local_devices: int, processes: int = 1
) -> list[tuple[str, int, Size | None]]:
    """Each run's arm, seed and size, in the order of --task. A system with no model has no size."""
    shape_of, sizes = functools.cache(_published_shape), {}
    for arm in study.arms:
        config = arm_config(study, arm)
        if has_model(config):
            check_attention(arm, config)
            shape = config.model.architecture
            if config.model.init:
                shape = shape_of(config.system, config.model.init)
            elif config.system in RIVALS:
                shape = dataclasses.replace(shape, **RIVALS[config.system].FORM)
            # A count in the config holds even if this machine has fewer, to plan for another.
            available = config.parallel.devices or local_devices
            sizes[arm] = size(config, shape, processes * devices_used(config, available, processes))
    return [(arm, seed, sizes.get(arm)) for seed in study.seeds for arm in study.arms]


def size(config: RunConfig, shape: Architecture, devices: int) -> Size:
    """The size of one run."""
    lengths = config.data.max_input_length, config.data.max_target_length
    spec: Spec = ModelSpec(shape, config.attention, *lengths, 0, config.model.precision)
    if config.system in RIVALS:
        spec = RIVALS[config.system].spec_for(shape, config, 0)
    state = jax.eval_shape(lambda: initial_state(config.train, spec.init(), spec.precision))
    is_sharded = config.parallel.shard_state and devices > 1

    def own_bytes(name: str, x: Any) -> int:
        is_split = is_sharded and split_axis(name, x.shape, devices) is not None
        return _bytes(x) // (devices if is_split else 1)

    held = map_named(own_bytes, state)
    share = share_of(config.train, devices)
    # Several passes keep a running sum beside each pass's gradient.
    step = sum(held.params.values()) * min(share.passes, 2)
    if is_sharded:
        # What is whole at one time, with its gradient: the embeddings and one layer, or a rival.
        step += 2 * sum(
            _bytes(x) // (len(x) if name.startswith("decoder/layers/") else 1)
            for name, x in state.params.items()
            if not name.startswith("encoder/layers/")
        )
    remat = config.train.remat or is_sharded
    step += share.documents * _activation_bytes(spec, config, remat)
    parameters = sum(x.size for x in state.params.values())
    return Size(parameters, devices, sum(jax.tree.leaves(held)), step)


def _activation_bytes(spec: Spec, config: RunConfig, remat: bool) -> int:
    """For one document: what the forward pass keeps for the backward pass."""
    if not remat or not isinstance(spec, ModelSpec):
        return _kept_bytes(spec, config, remat)
    # Each layer's input is kept, and one layer at a time is computed again.
    shape = dataclasses.replace(spec.shape, encoder_layers=1, decoder_layers=1)
    inputs = spec.shape.encoder_layers * spec.max_source_length
    inputs += spec.shape.decoder_layers * spec.max_target_length
    return 4 * shape.width * inputs + _kept_bytes(dataclasses.replace(spec, shape=shape), config)


def _kept_bytes(spec: Spec, config: RunConfig, remat: bool = False) -> int:
    params = jax.eval_shape(spec.init)

    def backward(params: Params) -> Any:
        batch, dropout = spec.largest_batch(), Dropout(config.train.dropout, jax.random.key(0))
        smoothing = config.train.label_smoothing
        return jax.vjp(lambda p: spec.bind(p).loss(batch, smoothing, dropout, remat), params)[1]

    weights = {x.shape for x in params.values()}
    kept = jax.tree.leaves(jax.eval_shape(backward, params))
    return sum(_bytes(x) for x in kept if x.shape not in weights)


def _published_shape(system: str, name: str) -> Architecture:
    """From config.json alone, taking the checkpoint to have the optional tensors of its family."""
    if system in RIVALS:
        return encoders.describe(Storage(name), system)[1]
    config = read_json(Storage(name).need("config.json"))
    if (family := config.get("model_type")) not in FAMILIES:
        raise UserError(f"{name} is a {family} model. These convert: {', '.join(FAMILIES)}.")
    try:
        tensors = ("lm_head.weight", "final_logits_bias")
        return (t5 if family == "t5" else bart).architecture(config, tensors)
    except (KeyError, TypeError) as error:
        raise UserError(f"The model {name} is damaged or incomplete: {error!r}.") from error


def _bytes(x: Any) -> int:
    return int(math.prod(x.shape) * x.dtype.itemsize)
