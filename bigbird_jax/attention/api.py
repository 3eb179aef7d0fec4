"""The entry point for whole sequences: `attend`."""

import functools
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from bigbird_jax.attention import cudnn, published, selectors
from bigbird_jax.attention.bayes import BayesSelector
from bigbird_jax.attention.bias import Bias, FactorisedBias, NoBias, RelativeBias
from bigbird_jax.attention.dense import attend_dense
from bigbird_jax.attention.graph import BlockPattern
from bigbird_jax.attention.head import Head
from bigbird_jax.attention.mixers import MIXERS, Mixer, aft, softmax
from bigbird_jax.attention.selectors import Selector
from bigbird_jax.attention.sparse import KEEP_PICKS, attend_sparse
from bigbird_jax.errors import UserError, suggest

SELECTORS: dict[str, Selector | BayesSelector] = {
    "none": selectors.none,
    "random": selectors.random,
    "table": published.table,
    "nearest": selectors.nearest,
    "pooled": selectors.pooled,
    "quest": selectors.quest,
    "prior": selectors.prior,
    "bayes": BayesSelector(),
    "oracle": selectors.oracle,
    "huggingface": published.huggingface,
    "huggingface_padded": published.huggingface_padded,
}


class Attention(NamedTuple):
    """What `attend` returns."""

    output: Array
    """The shape of q. In self-attention it is 0 at padding."""
    extra: Array
    """The picks: int32 [batch, heads, blocks, num_extra], -1 in an empty slot. Empty if dense."""


def attend(
    q: Array,
    k: Array,
    v: Array,
    *,
    pattern: BlockPattern | None = None,
    selector: str | Selector | BayesSelector = "random",
    mixer: str | Mixer = "softmax",
    mask: ArrayLike | None = None,
    bias: Bias | None = None,
    causal: bool = False,
    cross: bool = False,
    scale: float | None = None,
    key: Array | None = None,
    layer: ArrayLike = 0,
    remainder: bool = False,
    fused: bool = True,
) -> Attention:
    """Attention of any mixer over any graph. Sums and softmax are in float32 or wider.

    Args:
        q: [batch, length, heads, head_dim].
        k: The shape of q, except that in cross-attention it has a length of its own.
        v: The shape of k.
        pattern: The block graph. None connects everything.
        selector: Picks the pattern's extra blocks: "random", "bayes", another name in
            `SELECTORS`, a `BayesSelector`, or a function or its import path.
        mixer: "softmax", "aft", or a function or its import path.
        mask: [batch, length of k], True on real tokens. Padding is on the right.
        bias: A `RelativeBias` or a `FactorisedBias`.
        causal: Hides later keys. Only without a pattern.
        cross: The queries come from another sequence, so the mask does not describe them.
            Implied when the lengths differ. Only without a pattern, and not with AFT.
        scale: Multiplies q; head_dim ** -0.5 by default. AFT's q is a gate and is never scaled.
        key: Seeds the selector; `jax.random.key(0)` by default.
        layer: Folded into the key, so that each layer has random blocks of its own.
        remainder: Lets each block that a row leaves out stand in as one key.
        fused: On a GPU, sends softmax of 16-bit inputs through cuDNN. See `attention_path`.
    """
    mixer = find_mixer(mixer)
    _check_shapes(q, k, v, mask, bias)
    cross = cross or q.shape[1] != k.shape[1]
    if pattern is not None and (causal or cross):
        raise ValueError("A block pattern applies only to bidirectional self-attention.")
    if cross and (causal or mixer is aft):
        raise ValueError("Causal attention and AFT need q and k from the same sequence.")
    path = attention_path(q.dtype, q.shape[-1], pattern, selector, mixer, remainder, fused)
    return _attend(
        q,
        k,
        v,
        jnp.ones(k.shape[:2], bool) if mask is None else jnp.asarray(mask, bool),
        NoBias() if bias is None else bias,
        query_scale(mixer, scale, q.shape[-1]),
        jax.random.key(0) if key is None else key,
        jnp.asarray(layer, jnp.int32),
        pattern=pattern,
        selector=find_selector(selector),
        mixer=mixer,
        causal=causal,
        cross=cross,
        remainder=bool(remainder),
        fused=q.dtype.name if path == "cudnn" else None,
    )


def attention_path(
    dtype: DTypeLike,
    head_dim: int,
    pattern: BlockPattern | None = None,
    selector: str | Selector | BayesSelector = "random",
    mixer: str | Mixer = "softmax",
    remainder: bool = False,
    fused: bool = True,
) -> str:
    """How `attend` computes such a call on the default device: "cudnn" or "portable"."""
    suits = fused and find_mixer(mixer) is softmax
    if pattern is not None:
        suits &= pattern.block_size > 1 and not remainder
        suits &= not published.breaks_rules(find_selector(selector))
    return "cudnn" if suits and cudnn.usable(dtype, head_dim) else "portable"


def find_mixer(mixer: str | Mixer) -> Mixer:
    """The mixer with this name or import path."""
    return _find("mixer", mixer, MIXERS)


def find_selector(selector: str | Selector | BayesSelector) -> Selector | BayesSelector:
    """The selector with this name or import path."""
    return _find("selector", selector, SELECTORS)


def _find(kind: str, name: Any, built_in: Mapping[str, Any]) -> Any:
    if not isinstance(name, str):
        return name
    if name in built_in:
        return built_in[name]
    if "." not in name and ":" not in name:
        raise UserError(
            f"There is no {kind} named {name!r}. {suggest(name, built_in)} "
            "Name one of your own as module:function."
        )
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:
        raise UserError(f"Cannot import the {kind} {name!r}: {error!r}.") from error
    if not callable(found) and not isinstance(found, BayesSelector):
        raise UserError(f"The {kind} {name!r} is not a function. Name it as module:function.")
    return found


def query_scale(mixer: Mixer, scale: float | None, head_dim: int) -> float:
    """What q is multiplied by."""
    if mixer is aft:
        return 1.0
    return head_dim**-0.5 if scale is None else scale


def head_keys(key: Array, layer: Array, num_heads: int) -> Array:
    """A random key for each head of a layer."""
    layer_key = jax.random.fold_in(key, layer)
    return jax.vmap(jax.random.fold_in, (None, 0))(layer_key, jnp.arange(num_heads))


def _check_shapes(q: Array, k: Array, v: Array, mask: Any, bias: Bias | None) -> None:
    alike = q.ndim == 4 and q.shape[:1] + q.shape[2:] == k.shape[:1] + k.shape[2:]
    if not alike or k.shape != v.shape or 0 in q.shape + k.shape:
        raise ValueError(
            "q, k and v must be [batch, length, heads, head_dim], alike and not empty, "
            f"not {q.shape}, {k.shape} and {v.shape}."
        )
    if mask is not None and jnp.asarray(mask).shape != k.shape[:2]:
        raise ValueError(f"mask must be {k.shape[:2]}, not {jnp.asarray(mask).shape}.")
    # JAX clamps an index that is out of range, so a small table would give wrong output silently.
    if isinstance(bias, RelativeBias) and bias.table.shape != (q.shape[2], 2 * bias.reach + 1):
        raise ValueError(f"The bias must be [heads, 2 * reach + 1], not {bias.table.shape}.")
    if isinstance(bias, FactorisedBias) and (len(bias.u) < q.shape[1] or len(bias.v) < k.shape[1]):
        raise ValueError(f"The bias has {len(bias.v)} positions, too few for {k.shape[1]} tokens.")


@functools.partial(
    jax.jit,
    static_argnames=("pattern", "selector", "mixer", "causal", "cross", "remainder", "fused"),
)
def _attend(
    q_BxLxHxD: Array,
    k_BxLxHxD: Array,
    v_BxLxHxD: Array,
    mask_BxL: Array,
    bias: Bias,
    scale: float,
    key: Array,
    layer: Array,
    *,
    pattern: BlockPattern | None,
    selector: Selector | BayesSelector,
    mixer: Mixer,
    causal: bool,
    cross: bool,
    remainder: bool,
    fused: str | None,
) -> Attention:
    batch, length, num_heads, _ = q_BxLxHxD.shape
    dtype = jnp.promote_types(q_BxLxHxD.dtype, jnp.float32)
    keys_H = head_keys(key, layer, num_heads)

    def real(x_BxLxHxD: Array, is_query: bool = False) -> Array:
        # Zeroed, so that not even a NaN in the padding can reach a real token.
        keep = is_query and cross
        return x_BxLxHxD if keep else jnp.where(mask_BxL[:, :, None, None], x_BxLxHxD, 0)

    def one_head(number: Array, q: Array, k: Array, v: Array) -> tuple[Array, Array]:
        index, mask = number % num_heads, mask_BxL[number // num_heads]
        own_bias = bias.head(index)

        def dense() -> Array:
            return attend_dense(mixer, q, k, v, mask, own_bias, causal, fused)[:length]

        def sparse(pattern: BlockPattern, extent_L: Array) -> tuple[Array, Array]:
            head = Head.of(
                q,
                k,
                v,
                mask,
                extent_L,
                pattern=pattern,
                bias=own_bias,
                layer=layer,
                index=index,
                key=keys_H[index],
                mixer=mixer,
            )
            output, picks = attend_sparse(selector, head, remainder, fused)
            return output[:length], picks

        if pattern is None:
            return dense(), jnp.zeros((0, 0), jnp.int32)
        if (extent_L := published.extent(selector, mask_BxL)) is None:
            return sparse(pattern, mask)
        no_picks = jnp.full((-(-length // pattern.block_size), pattern.num_extra), -1, jnp.int32)
        return jax.lax.cond(
            extent_L.sum() <= published.longest_dense(pattern),
            lambda: (dense(), no_picks),
            lambda: sparse(pattern, extent_L),
        )

    inputs = (
        real(q_BxLxHxD, is_query=True).astype(dtype) * scale,
        real(k_BxLxHxD),
        real(v_BxLxHxD),
    )
    by_head = [jax.lax.collapse(x.astype(dtype).swapaxes(1, 2), 0, 2) for x in inputs]
    output, extra = (
        x.reshape(batch, num_heads, *x.shape[1:])
        for x in _map_heads(one_head, jnp.arange(batch * num_heads), *by_head)
    )
    return Attention(real(output.swapaxes(1, 2), is_query=True).astype(q_BxLxHxD.dtype), extra)


def _map_heads(function: Callable[..., Any], *arguments: Array) -> Any:
    """One head at a time on a CPU, whose cache holds one head's blocks; elsewhere all at once."""
    if jax.default_backend() != "cpu":
        return jax.vmap(jax.checkpoint(function, policy=KEEP_PICKS))(*arguments)
    function = jax.checkpoint(function, policy=KEEP_PICKS, prevent_cse=False)
    return jax.lax.map(lambda x: function(*x), arguments)
