"""A sparsely gated mixture of X feed-forward experts (Shazeer et al. 2017), without gate noise."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from bigbird_jax.config import Architecture
from bigbird_jax.models.layers import ACTIVATIONS


class Experts(nnx.Module):
    """No expert has a capacity, since a token that later ones could crowd out would see them."""

    def __init__(
        self, shape: Architecture, count: int, used: int, precision: str, rngs: nnx.Rngs
    ) -> None:
        self.activation, self.used, self.precision = shape.activation, used, precision
        init = nnx.initializers.variance_scaling(1, "fan_in", "uniform", batch_axis=0)
        self.gate = nnx.Param(shape.width**-0.5 * rngs.params.normal((shape.width, count)))
        self.hidden_kernel = nnx.Param(init(rngs.params(), (count, shape.width, shape.mlp_width)))
        self.out_kernel = nnx.Param(init(rngs.params(), (count, shape.mlp_width, shape.width)))

    def __call__(self, x_BxLxE: Array) -> tuple[Array, Array]:
        """The output [B, L, E], and the weight [B, L, X] that each token gives each expert.

        Each of the R tokens uses U experts. Those uses are sorted by expert for the products.
        """
        x_RxE, count = jax.lax.collapse(x_BxLxE, 0, 2), self.gate.shape[1]
        logits_RxU, expert_RxU = jax.lax.top_k(x_RxE @ self.gate[...], self.used)
        weight_RxU = jax.nn.softmax(logits_RxU)
        order = jnp.argsort(expert_RxU.ravel())
        sizes_X = jnp.bincount(expert_RxU.ravel(), length=count).astype(jnp.int32)

        def product(x: Array, kernel: nnx.Param) -> Array:
            operands = x.astype(self.precision), kernel[...].astype(self.precision)
            return jax.lax.ragged_dot(*operands, sizes_X)

        hidden = product(x_RxE[order // self.used], self.hidden_kernel)
        sorted_outputs = product(ACTIVATIONS[self.activation](hidden), self.out_kernel)
        y_RxUxE = sorted_outputs[jnp.argsort(order)].reshape(*weight_RxU.shape, -1)
        y_RxE = (weight_RxU[:, :, None] * y_RxUxE).sum(1)
        weight_RxX = (weight_RxU[:, :, None] * jax.nn.one_hot(expert_RxU, count)).sum(1)
        return y_RxE.reshape(x_BxLxE.shape), weight_RxX.reshape(*x_BxLxE.shape[:2], count)


def imbalance(weight_BxLxX: Array, mask_BxL: Array) -> Array:
    """[B]: the squared coefficient of variation of the experts' importance (equation 7)."""
    importance_BxX = weight_BxLxX.sum(1, where=mask_BxL[:, :, None])
    return importance_BxX.var(1) / jnp.maximum(importance_BxX.mean(1) ** 2, 1e-10)
