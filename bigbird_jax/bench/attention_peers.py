"""Other libraries' attention, each on the layout that it prefers, and with no padding mask."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from jax import Array
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from bigbird_jax.attention import BlockPattern
from bigbird_jax.bench import pytorch
from bigbird_jax.bench.race import Entry

Function = Callable[[Tensor, Tensor, Tensor], Tensor]


def sdpa() -> Function:
    """Fused full attention."""
    return torch.nn.functional.scaled_dot_product_attention


def flex(connected_HxNxN: np.ndarray, block_size: int) -> Function:
    """Compiled FlexAttention. Every block is listed as full, so it masks nothing within one."""
    connected = torch.tensor(connected_HxNxN[None], device=pytorch.device()).int()
    counts = connected.sum(-1).int()
    blocks = connected.argsort(dim=-1, descending=True, stable=True).int()
    mask = BlockMask.from_kv_blocks(
        torch.zeros_like(counts), torch.zeros_like(blocks), counts, blocks, BLOCK_SIZE=block_size
    )
    # A GPU's default tiles are larger than a block; only tuning finds those that fit.
    mode = "max-autotune-no-cudagraphs" if connected.is_cuda else None
    compiled: Any = torch.compile(flex_attention, mode=mode, dynamic=False)
    return functools.partial(compiled, block_mask=mask)


def huggingface(size: tuple[int, ...], pattern: BlockPattern, precision: str) -> Function:
    """BigBird's block-sparse function, without projections, for a q of our `size`.

    It is in evaluation mode, which draws no random blocks and is its faster one.
    """
    from transformers.models.big_bird import modeling_big_bird

    library: Any = modeling_big_bird
    (batch, length, heads, head_dim), block = size, pattern.block_size
    config = library.BigBirdConfig(
        hidden_size=heads * head_dim, num_attention_heads=heads, max_position_embeddings=length
    )
    layer = library.BigBirdBlockSparseAttention(config).eval()
    real = torch.ones(batch, length, dtype=getattr(torch, precision), device=pytorch.device())
    blocked, *masks = library.BigBirdModel.create_masks_for_block_sparse_attn(real, block)
    sizes = heads, pattern.num_extra, head_dim, block, block, batch, length, length
    plan: dict[str, Any] = {"seed": None, "plan_from_length": None, "plan_num_rand_blocks": None}
    if "output_attentions" in layer.bigbird_block_sparse_attention.__code__.co_varnames:
        plan["output_attentions"] = False

    def function(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        output, _ = layer.bigbird_block_sparse_attention(
            q, k, v, *masks, blocked, blocked, *sizes, **plan
        )
        return output.transpose(1, 2)

    return function


def entry(function: Function, qkv: Sequence[Array], cotangent: Array | None = None) -> Entry:
    """Returns the output, and with a cotangent the gradients of q, k and v too."""
    inputs = [_theirs(x).requires_grad_(cotangent is not None) for x in qkv]
    if cotangent is None:
        return pytorch.entry(torch.no_grad()(lambda: [function(*inputs)]))
    weights = _theirs(cotangent)

    def both() -> list[Tensor]:
        output = function(*inputs)
        return [output.detach(), *torch.autograd.grad(output, inputs, weights)]

    return pytorch.entry(both)


def in_our_layout(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """What an entry returned, for comparing."""
    return [x.transpose(1, 2).float().cpu().numpy() for x in tensors]


def _theirs(x_BxLxHxD: Array) -> Tensor:
    tensor = torch.tensor(np.asarray(x_BxLxHxD, np.float32)).transpose(1, 2).contiguous()
    return tensor.to(pytorch.device(), getattr(torch, x_BxLxHxD.dtype.name))
