"""Tiny rivals, with weights that are not at their tidy starting values."""

import dataclasses

import jax
import numpy as np

from bigbird_jax.config import Architecture
from tests.models.peers import peer
from tests.study.cases import small_tokenizer

SHAPE = Architecture(
    vocab_size=23,
    width=8,
    num_heads=2,
    head_dim=4,
    mlp_width=12,
    encoder_layers=2,
    max_positions=16,
)


def shaped(**form):
    return dataclasses.replace(SHAPE, **form)


def random_params(spec):
    rng = np.random.default_rng(0)
    sizes = jax.eval_shape(spec.init)
    return {
        name: jax.device_put(
            name.endswith("scale") + rng.normal(0, 0.4, x.shape).astype(np.float32)
        )
        for name, x in sizes.items()
    }


def save_peer(model, folder):
    """A PyTorch model, given random weights and saved with a tokenizer."""
    torch = peer("torch")
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.3 * torch.randn_like(weight))
    model.eval().save_pretrained(folder)
    (folder / "tokenizer.json").write_text(small_tokenizer().to_json())
    return folder


def tokens(*size, seed=0):
    return np.random.default_rng(seed).integers(2, SHAPE.vocab_size, size, np.int32)
