"""What a back end is given: the arrays of one call, and the blocks that each row reads.

P counts the heads of all documents: head number p is head p % H of document p // H.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from bigbird_jax.attention.bias import Bias, from_token
from bigbird_jax.attention.blocks import Tokens
from bigbird_jax.attention.mixers import Mixer
from bigbird_jax.attention.plugin import for_head

# Selectors hold several numbers for each cell, which is each pair of blocks.
CELLS_AT_ONCE = 2**20

_PICKS = "picks"
# Under this policy of `jax.checkpoint`, the backward pass keeps the picks. It then selects again
# only where the selector's own attention is the output.
KEEP_PICKS = jax.checkpoint_policies.save_only_these_names(_PICKS)


def keep_picks(picks: Array) -> Array:
    """Marks the picks for `KEEP_PICKS`."""
    return checkpoint_name(picks, _PICKS)


class BlockList(NamedTuple):
    """Which key blocks each query block reads. Where a back end gets None, all read all."""

    columns_PxNxM: Array
    """-1 in an empty slot. A block that is listed twice counts twice."""
    global_rows_BxG: Array
    """Rows that read every block, whatever they list; -1 in an empty slot."""


@struct.dataclass
class Problem:
    """q, k and v as the caller holds them, with all that decides a pair's weight.

    A back end must keep masked tokens out of every result, even if they are NaN, and give 0 to
    masked queries.
    """

    q: Array
    """[B, T, H, D], in float32 or wider, and not yet scaled."""
    k: Array
    """[B, S, G, D], where H / G consecutive query heads share each key head."""
    v: Array
    bias: Bias
    query_mask_BxT: Array
    key_mask_BxS: Array
    pairs: Array | None
    """[B or 1, H or 1, T, S]: whether a query may see a key, where the masks do not say it all."""
    start_B: Array | None
    """The token from which a document's blocks are counted. All before it is masked."""
    mixer: Mixer = struct.field(pytree_node=False)
    scale: float = struct.field(pytree_node=False)
    block_size: int = struct.field(pytree_node=False)
    causal: bool = struct.field(pytree_node=False)
    precision: str = struct.field(pytree_node=False)
    """The type that q came in, and so the narrowest that products may use."""
    mixer_params: Mapping[str, Array] | None = None
    """The mixer's own parameters, each with a first axis of heads."""

    @property
    def num_heads(self) -> int:
        """H."""
        return self.q.shape[2]

    @property
    def num_blocks(self) -> int:
        """N, of the queries."""
        return -(-self.q.shape[1] // self.block_size)

    def mixer_of(self, number: Array) -> Mixer:
        """The mixer of head number p, with that head's parameters."""
        return for_head(self.mixer, self.mixer_params, number % self.num_heads)

    def split(self) -> tuple[tuple[Any, ...], Self]:
        """q, k, v and the bias, which have gradients; and the problem without them."""
        return (self.q, self.k, self.v, self.bias), self.join((None,) * 4)

    def join(self, inputs: tuple[Any, ...]) -> Self:
        """The reverse of `split`."""
        q, k, v, bias = inputs
        return dataclasses.replace(self, q=q, k=k, v=v, bias=bias)

    def map_heads(self, function: Callable[..., Any], *more: Any, at_once: int = 1) -> Any:
        """Stacks function(head number, its `Tokens`, its part of each of `more`) along P.

        A CPU takes `at_once` heads at a time; its cache holds about one. An accelerator takes all.
        The backward pass computes each head again, so that it holds little.
        """

        def one_head(number: Array, q: Array, k: Array, v: Array, *more: Any) -> Any:
            return function(number, self._tokens(number, q, k, v), *more)

        group = self.num_heads // self.k.shape[2]
        k, v = (_heads_first(x, self.key_mask_BxS).repeat(group, axis=0) for x in (self.k, self.v))
        q = _heads_first(self.q, self.query_mask_BxT) * self.scale
        arguments = jnp.arange(len(q), dtype=jnp.int32), q, k, v, *more
        if at_once >= len(q) or jax.default_backend() != "cpu":
            return jax.vmap(jax.checkpoint(one_head))(*arguments)
        step = jax.checkpoint(one_head, prevent_cse=False)
        return jax.lax.map(
            lambda x: step(*x), arguments, batch_size=at_once if at_once > 1 else None
        )

    def heads_that_fit(self) -> int:
        """The most heads that divide P and have at most `CELLS_AT_ONCE` cells; at least 1."""
        total = len(self.q) * self.num_heads
        most = max(1, min(total, CELLS_AT_ONCE // self.num_blocks**2))
        return max(count for count in range(1, most + 1) if total % count == 0)

    def from_start(self, x_BxL: Array) -> Array:
        """Each document's row from its start, with the padding before that moved to the end."""
        if self.start_B is None:
            return x_BxL
        return jax.vmap(lambda x, start: jnp.roll(x, -start, axis=0))(x_BxL, self.start_B)

    def to_tokens(self, x_PxLxD: Array) -> Array:
        """[B, T, H, D], from heads' rows that count from the start and may have more at the end."""
        batch, length = self.query_mask_BxT.shape
        x_BxHxLxD = x_PxLxD.reshape(batch, -1, *x_PxLxD.shape[1:])
        if self.start_B is None:
            x_BxHxTxD = x_BxHxLxD[:, :, :length]
        else:
            place_BxT = (jnp.arange(length) - self.start_B[:, None]) % length
            take = jax.vmap(lambda x, place: x.at[:, place].get(mode="promise_in_bounds"))
            x_BxHxTxD = take(x_BxHxLxD, place_BxT)
        return jnp.where(self.query_mask_BxT[:, :, None, None], x_BxHxTxD.swapaxes(1, 2), 0)

    def to_blocks(self, x_BxTxHxD: Array) -> Array:
        """[P, N, block_size, D]: the reverse of `to_tokens`, in blocks."""
        x_PxTxD = _heads_first(self.from_start(x_BxTxHxD), self.from_start(self.query_mask_BxT))
        x_PxLxD = jnp.pad(x_PxTxD, ((0, 0), (0, -x_PxTxD.shape[1] % self.block_size), (0, 0)))
        return x_PxLxD.reshape(len(x_PxLxD), -1, self.block_size, x_PxLxD.shape[2])

    def _tokens(self, number: Array, q: Array, k: Array, v: Array) -> Tokens:
        document, index = jnp.divmod(number, self.num_heads)
        mask, bias, pairs = self.key_mask_BxS[document], self.bias.head(index), self.pairs
        if pairs is not None:
            pairs = pairs[document % pairs.shape[0], index % pairs.shape[1]]
        if self.start_B is not None:
            start = self.start_B[document]
            q, k, v, mask = (jnp.roll(x, -start, axis=0) for x in (q, k, v, mask))
            pairs = None if pairs is None else jnp.roll(pairs, -start, axis=(0, 1))
            bias = from_token(bias, start)
        return Tokens(q, k, v, mask, bias, self.causal, pairs)


def _heads_first(x_BxLxHxD: Array, mask_BxL: Array) -> Array:
    # Zeroed, so that not even a NaN in the padding can reach a real token.
    x_BxLxHxD = jnp.where(mask_BxL[:, :, None, None], x_BxLxHxD, 0)
    return jax.lax.collapse(x_BxLxHxD.swapaxes(1, 2), 0, 2)
