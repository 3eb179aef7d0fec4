"""The inputs of the attention benchmarks, and each arm as a call of the public `attend`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bigbird_jax.attention import Attention, BlockPattern, RelativeBias, attend
from bigbird_jax.attention.api import attention_path
from bigbird_jax.attention.bias import NoBias
from bigbird_jax.bench.race import Entry
from bigbird_jax.bench.settings import HeadSettings
from bigbird_jax.config import ARMS, Architecture
from bigbird_jax.models.positions import relative_buckets


class Inputs(NamedTuple):
    """One document with no padding."""

    qkv: tuple[Array, Array, Array]
    mask_BxL: Array
    bias: RelativeBias | None

    def without_bias(self) -> "Inputs":
        """As the peers take them."""
        return self._replace(bias=None)


def make_inputs(settings: HeadSettings, length: int) -> Inputs:
    """Normal q, k and v, and a random relative bias that reaches as far as T5's."""
    rng, t5 = np.random.default_rng(0), Architecture()
    size = (1, length, settings.heads, settings.head_dim)
    dtype = jnp.dtype(settings.precision)
    q, k, v = (rng.standard_normal(size, np.float32).astype(dtype, copy=False) for _ in range(3))
    buckets = relative_buckets(t5.relative_buckets, t5.relative_distance, causal=False)
    table = rng.standard_normal((settings.heads, t5.relative_buckets), np.float32)[:, buckets]
    qkv, mask_BxL, table = jax.device_put(((q, k, v), np.ones((1, length), bool), table))
    return Inputs(qkv, mask_BxL, RelativeBias(table))


def make_cotangent(settings: HeadSettings, length: int) -> Array:
    """A gradient of the output."""
    shape = 1, length, settings.heads, settings.head_dim
    return jax.random.normal(jax.random.key(1), shape, settings.precision)


def forward(arm: str, block_size: int, fused: bool = True) -> Callable[[Inputs], Attention]:
    """The arm's attention over the default pattern."""
    options = _options(arm, block_size)
    return lambda x: attend(*x.qkv, mask=x.mask_BxL, bias=x.bias, fused=fused, **options)


def path(arm: str, settings: HeadSettings, inputs: Inputs) -> str:
    """The back end that `forward` uses on this device, unless it is told not to fuse."""
    options = _options(arm, settings.block_size)
    bias = NoBias if inputs.bias is None else RelativeBias
    return attention_path(settings.precision, settings.head_dim, bias=bias, **options)


def _options(arm: str, block_size: int) -> dict[str, Any]:
    """An arm's name may end in +remainder."""
    arm, has_remainder, _ = arm.partition("+remainder")
    graph, mixer = ARMS[arm]["attention.graph"], ARMS[arm]["attention.mixer"]
    sparse = {} if graph == "dense" else {"pattern": BlockPattern(block_size), "selector": graph}
    return {"mixer": mixer, "remainder": bool(has_remainder), **sparse}


def entry(
    function: Callable[[Inputs], Attention], inputs: Inputs, cotangent: Array | None
) -> Entry:
    """Gives the output. With the output's gradient, it gives those of q, k, v and any bias too."""
    if cotangent is None:
        return Entry(functools.partial(jax.jit(lambda x: [function(x).output]), inputs))

    def both(inputs: Inputs, cotangent: Array) -> list[Array]:
        def output_of(qkv: tuple[Array, Array, Array], bias: RelativeBias | None) -> Array:
            return function(inputs._replace(qkv=qkv, bias=bias)).output

        output, pull = jax.vjp(output_of, inputs.qkv, inputs.bias)
        return [output, *jax.tree.leaves(pull(cotangent))]

    return Entry(functools.partial(jax.jit(both), inputs, cotangent))


def connected_blocks(picks_HxNxM: np.ndarray) -> np.ndarray:
    """[H, N, N]: the default pattern with these picks, written out apart from the library's."""
    block_N = np.arange(picks_HxNxM.shape[1])
    is_global_N = (block_N == 0) | (block_N == block_N[-1])
    fixed_NxN = (abs(block_N[:, None] - block_N) <= 1) | is_global_N | is_global_N[:, None]
    return fixed_NxN | (picks_HxNxM[..., None] == block_N).any(2)
