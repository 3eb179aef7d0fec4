"""A linear-time mixer (Katharopoulos et al. 2020). examples/linear_study.py trains it."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention import BlockMixer, Partial, Sizes, Tokens


@dataclasses.dataclass(frozen=True)
class LinearAttention(BlockMixer):
    """Weighs each key by phi(q) . phi(k), with a learned map phi. It ignores any position bias."""

    num_features: int = 16

    def init(self, key: Array, sizes: Sizes) -> dict[str, Array]:
        shape = sizes.head_dim, self.num_features
        return {"projection": jax.random.normal(key, shape) / sizes.head_dim**0.5}

    def phi(self, x_LxD: Array) -> Array:
        """[L, F]: positive features, equation 7 of the paper after a projection."""
        return jax.nn.elu(x_LxD @ self.params["projection"]) + 1

    def __call__(
        self, q_TxD: Array, k_SxD: Array, v_SxD: Array, bias: Array, visible: Array
    ) -> Partial:
        """The definition, pair by pair, which serves any graph and the decoder."""
        weight_TxS = jnp.where(visible, self.phi(q_TxD) @ self.phi(k_SxD).T, 0)
        total_Tx1 = weight_TxS.sum(1, keepdims=True)
        return Partial(weight_TxS @ v_SxD, total_Tx1, log_scale=jnp.zeros_like(total_Tx1))

    def dense(self, tokens: Tokens) -> Array:
        """Equation 5: where all queries see the same keys, those are summed once."""
        if tokens.causal or tokens.pairs is not None:
            return super().dense(tokens)
        q_TxF, k_SxF = self.phi(tokens.q), jnp.where(tokens.mask[:, None], self.phi(tokens.k), 0)
        total_T = jnp.maximum(q_TxF @ k_SxF.sum(0), 1e-30)
        return q_TxF @ (k_SxF.T @ tokens.v) / total_T[:, None]
