"""A learned selector: a small gate that is distilled from the model's own dense attention.

The idea is that of SeerAttention (Gao et al. 2024). examples/learned_study.py trains it.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention import BlockSelector, Head, Sizes


@dataclasses.dataclass(frozen=True)
class Gate(BlockSelector):
    """Pooled top-k, with a learned correction from each block's mean and largest channels."""

    rank: int = 16
    loss_weight: float = 1.0

    def init(self, key: Array, sizes: Sizes) -> dict[str, Array]:
        """The correction starts at zero, so an untrained gate is pooled top-k."""
        shape = 2 * sizes.head_dim, self.rank
        return {"query": jnp.zeros(shape), "key": jax.random.normal(key, shape) / shape[0] ** 0.5}

    def __call__(self, head: Head) -> Array:
        return head.best(self.logits(head))

    def losses(self, head: Head) -> dict[str, Array]:
        """KL(true attention, gate) over the blocks that a row may pick, as a mean over rows."""
        open_NxN = head.graph.open_NxN
        mass_NxN = jnp.where(open_NxN, jax.lax.stop_gradient(head.true_mass()), 0)
        p_NxN = mass_NxN / jnp.maximum(mass_NxN.sum(1, keepdims=True), 1e-30)
        log_q_NxN = jax.nn.log_softmax(jnp.where(open_NxN, self.logits(head), -1e9))
        kl = (jax.scipy.special.xlogy(p_NxN, p_NxN) - p_NxN * log_q_NxN).sum()
        return {"distillation": self.loss_weight * kl / jnp.maximum(open_NxN.any(1).sum(), 1)}

    def logits(self, head: Head) -> Array:
        """[N, N]. Only the gate learns from them: the model's arrays are stopped."""
        pooled_NxN = head.mean(head.q) @ head.mean(head.k).T + head.pooled_bias()
        q_NxF, k_NxF = (jnp.concatenate([head.mean(x), x.max(1)], axis=1) for x in (head.q, head.k))
        pooled_NxN, q_NxF, k_NxF = jax.lax.stop_gradient((pooled_NxN, q_NxF, k_NxF))
        return pooled_NxN + (q_NxF @ self.params["query"]) @ (k_NxF @ self.params["key"]).T
