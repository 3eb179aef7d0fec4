"""Attention as a mixer (how connected tokens combine) over a graph (which blocks connect).

Names end in their shapes: B batch, L length, H heads, D head size, N blocks, M blocks listed for
one row, T query tokens, S key tokens, F features.
"""

from bigbird_jax.attention.api import Attention, attend
from bigbird_jax.attention.bayes import BayesSelector
from bigbird_jax.attention.bias import FactorisedBias, RelativeBias
from bigbird_jax.attention.cached import attend_cached
from bigbird_jax.attention.graph import BlockPattern
from bigbird_jax.attention.head import Head
from bigbird_jax.attention.mixers import Partial

__all__ = [
    "Attention",
    "BayesSelector",
    "BlockPattern",
    "FactorisedBias",
    "Head",
    "Partial",
    "RelativeBias",
    "attend",
    "attend_cached",
]
