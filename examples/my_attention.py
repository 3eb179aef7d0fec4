"""A selector and a mixer of one's own. examples/my_study.py puts them in a grid."""

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.attention import Head, Partial


def pooled(head: Head) -> Array:
    """Picks the blocks whose mean key best matches the row's mean query."""
    return head.best(head.mean(head.q) @ head.mean(head.k).T + head.pooled_bias())


def softplus(q_TxD: Array, k_SxD: Array, v_SxD: Array, bias: Array, visible: Array) -> Partial:
    """Weighs each key by softplus(logit), where softmax has exp(logit)."""
    weight_TxS = jnp.where(visible, jax.nn.softplus(q_TxD @ k_SxD.T + bias), 0)
    total_Tx1 = weight_TxS.sum(1, keepdims=True)
    return Partial(weight_TxS @ v_SxD, total_Tx1, log_scale=jnp.zeros_like(total_Tx1))
