"""The Attention Free Transformer in plain JAX."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention.bias import Bias, FactorisedBias, RelativeBias
from bigbird_jax.attention.blocks import Blocks, Measure, T, Tokens
from bigbird_jax.attention.mixers import aft_blocks, aft_dense
from bigbird_jax.attention.mixers.base import BlockMixer
from bigbird_jax.attention.mixers.priors import Prior, aft_prior
from bigbird_jax.attention.mixers.remainder import aft_remainder
from bigbird_jax.attention.partial import Partial, Weight, merge
from bigbird_jax.attention.plugin import Sizes

if TYPE_CHECKING:
    from bigbird_jax.attention.head import Head


@dataclasses.dataclass(frozen=True)
class AttentionFree(BlockMixer):
    """Zhai et al. 2021, equation 2: sigmoid(Q_t) sum_s exp(K_s + w_ts) V_s / sum_s exp(K_s + w_ts).

    Keys may have any size. The bias is clipped to +-60.
    """

    form: Literal["relative", "full", "local", "simple", "conv"] = "relative"
    """The position bias w: T5's, or that of AFT-full, AFT-local, AFT-simple (none) or AFT-conv."""
    rank: int = 64
    """Of w_ts = u_t . v_s (equation 6), in AFT-full and AFT-local."""
    window: int = 32
    """In AFT-local and AFT-conv, w is 0 from this distance on."""

    matches_queries_to_keys = False
    takes_softmax_weights = False

    def __call__(
        self, q_TxD: Array, k_SxD: Array, v_SxD: Array, bias: Array, visible: Array
    ) -> Partial:
        return aft_blocks.mix(q_TxD, k_SxD, v_SxD, bias, visible)

    def rows(self, blocks: Blocks, rows_N: Array, columns_NxM: Array) -> Partial:
        if blocks.pairs is not None:
            return super().rows(blocks, rows_N, columns_NxM)
        if not blocks.causal:
            return aft_blocks.mix_rows(blocks, rows_N, columns_NxM)
        # Only in a row's own block do its queries see different keys, which is the costly case.
        own_Nx1 = rows_N[:, None]
        earlier_NxM = jnp.where(columns_NxM < own_Nx1, columns_NxM, -1)
        own_Nx1 = jnp.where((columns_NxM == own_Nx1).any(1, keepdims=True), own_Nx1, -1)
        return merge(
            self.rows(dataclasses.replace(blocks, causal=False), rows_N, earlier_NxM),
            super().rows(blocks, rows_N, own_Nx1),
        )

    def weigh(
        self, blocks: Blocks, rows_N: Array, columns_NxM: Array | None, measure: Measure[T]
    ) -> tuple[Partial, T]:
        blocks, mixer = aft_blocks.with_exp_table(blocks)
        return blocks.weigh_cells(mixer, rows_N, blocks.or_everything(rows_N, columns_NxM), measure)

    def dense(self, tokens: Tokens) -> Array:
        if tokens.pairs is not None:
            return super().dense(tokens)
        return aft_dense.attend(tokens)

    def remainder(self, blocks: Blocks, left_out_NxN: Array) -> Partial:
        return aft_remainder(self, blocks, left_out_NxN)

    def prior(self, head: "Head", fixed: Weight) -> Prior:
        return aft_prior(head, fixed.log())

    def ranking_queries(self, blocks: Blocks) -> Array:
        # Q is a gate. The logit, averaged over channels, is that of a constant query.
        return jnp.full_like(blocks.q, 1 / blocks.q.shape[2])

    def key_channels(self, head_dim: int) -> int:
        return 1 if self.form == "conv" else head_dim

    def uses_relative_bias(self, model_has_one: bool) -> bool:
        return self.form == "relative"

    def init_position_bias(self, new_key: Callable[[], Array], sizes: Sizes) -> dict[str, Array]:
        if self.form in ("full", "local"):
            shape = sizes.max_length, self.rank
            return {name: 0.1 * jax.random.normal(new_key(), shape) for name in ("u", "v")}
        if self.form == "conv":
            w = jax.random.normal(new_key(), (sizes.num_heads, 2 * self.window - 1))
            return {"w": w, "gamma": jnp.zeros_like(w[:, :1]), "beta": jnp.zeros_like(w[:, :1])}
        return {}

    def position_bias(self, params: dict[str, Array]) -> Bias:
        if self.form == "conv":
            # Each head's filter is gamma * (w - mean) / std + beta, and 0 outside the window.
            inside = params["gamma"] * jax.nn.standardize(params["w"], axis=1) + params["beta"]
            return RelativeBias(jnp.pad(inside, ((0, 0), (1, 1))))
        window = self.window if self.form == "local" else None
        return FactorisedBias(params["u"], params["v"], window)

    def from_softmax(self, weights: dict[str, Array], mean_query_HxD: Array) -> dict[str, Array]:
        """With each query replaced by the mean query, the logit q . k is a linear key: AFT's K."""
        key_ExHxD = weights["key/kernel"].reshape(-1, *mean_query_HxD.shape)
        key_ExH = (key_ExHxD * mean_query_HxD).sum(2)
        key = jnp.repeat(key_ExH, self.key_channels(mean_query_HxD.shape[1]), axis=1)
        # The gate starts at sigmoid(0) = 1/2, so the output doubles.
        new = {"key/kernel": key, "out/kernel": 2 * weights["out/kernel"]}
        new |= {name: jnp.zeros_like(x) for name, x in weights.items() if name.startswith("query/")}
        if "key/bias" in weights:
            # What all keys share cancels in AFT's ratio.
            new["key/bias"] = jnp.zeros_like(key[0])
        return new


aft = AttentionFree()
