"""The entry point for whole sequences: `attend`."""

import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from bigbird_jax.attention import backends, plugin, sparse
from bigbird_jax.attention.backends.portable import PORTABLE, Call, Portable
from bigbird_jax.attention.bias import Bias, FactorisedBias, NoBias, RelativeBias
from bigbird_jax.attention.graph import BlockPattern
from bigbird_jax.attention.masks import Masks, read_mask, warn_if_triangular
from bigbird_jax.attention.mixers import MIXERS, Mixer, block_mixer
from bigbird_jax.attention.plugin import WithParams
from bigbird_jax.attention.problem import Problem
from bigbird_jax.attention.selectors import POSITIONAL, SELECTORS, Selector, published
from bigbird_jax.attention.sparse import Picking, attend_pattern, head_keys

__all__ = [
    "SELECTORS",
    "Attention",
    "attend",
    "attention_path",
    "find_mixer",
    "find_selector",
    "head_keys",
    "over_heads",
    "query_scale",
]

# A back end may cut dense attention into blocks of this many tokens.
DENSE_BLOCK = 64


class Attention(NamedTuple):
    """What `attend` returns."""

    output: Array
    """The shape of q. In self-attention it is 0 at padding."""
    extra: Array
    """The picks: int32 [batch, heads, blocks, num_extra], -1 in an empty slot. Empty if dense.

    Blocks are counted from a document's first real token. Under left padding, each has the number
    of the place where it begins, divided by the block size.
    """


def attend(
    q: Array,
    k: Array,
    v: Array,
    *,
    pattern: BlockPattern | None = None,
    selector: str | Selector | WithParams = "random",
    mixer: str | Mixer | WithParams = "softmax",
    mask: ArrayLike | None = None,
    bias: Bias | None = None,
    causal: bool = False,
    cross: bool = False,
    scale: float | None = None,
    key: Array | None = None,
    layer: ArrayLike = 0,
    remainder: bool = False,
    fused: bool = True,
    prefill: bool = False,
) -> Attention:
    """Attention of any mixer over any graph. Sums and softmax are in float32 or wider.

    Args:
        q: [batch, length, heads, head_dim].
        k: The shape of q, except that it may have fewer heads, each of which then serves a group
            of consecutive query heads. In cross-attention it has a length of its own.
        v: The shape of k.
        pattern: The block graph. None connects everything.
        selector: Picks the pattern's extra blocks: "random", "bayes", another name in
            `SELECTORS`, or a function, a `BlockSelector` or the import path of either.
            One that has parameters comes as `WithParams(selector, params)`.
        mixer: "softmax", "aft", or a function, a `BlockMixer` or the import path of either.
            It too may come as `WithParams`.
        mask: [batch, length of k], True on real tokens, wherever they lie. Or, as in Flax, four
            axes that broadcast to [batch, heads, queries, keys], True where a query may see a key.
        bias: A `RelativeBias` or a `FactorisedBias`.
        causal: No output depends on a later token, through the attention or through the picks.
        cross: The queries come from another sequence, so the mask does not describe them.
            Implied when the lengths differ. Only without a pattern, and not with AFT.
        scale: Multiplies q; head_dim ** -0.5 by default. AFT's q is a gate and is never scaled.
        key: Seeds the selector; `jax.random.key(0)` by default.
        layer: Folded into the key, so that each layer has random blocks of its own.
        remainder: Lets each block that a row leaves out stand in as one key.
        fused: Takes the fastest back end that supports the call. False takes the portable one.
        prefill: With `causal`, lets the picks and the remainder read later tokens. That is
            harmless in a prompt, and far quicker for a selector that reads q or k.
    """
    (mixer, mixer_params), (selector, selector_params) = map(WithParams.of, (mixer, selector))
    mixer, selector = find_mixer(mixer), find_selector(selector)
    bias = NoBias() if bias is None else bias
    _check_types(q, pattern, bias)
    _check_shapes(q, k, v, bias)
    (batch, length, num_heads, head_dim), num_keys = q.shape, k.shape[1]
    cross = cross or length != num_keys
    masks = read_mask(mask, (batch, num_heads, length, num_keys), cross)
    call = _describe(q.dtype, head_dim, pattern, selector, mixer, remainder, type(bias), causal)
    call = call._replace(has_pairs=masks.pairs is not None)
    _check_call(call, cross, prefill)
    reads_ahead = pattern is not None and not causal and selector not in POSITIONAL
    if reads_ahead and masks.pairs is not None and not prefill:
        warn_if_triangular(masks.pairs)
    factor: Any = query_scale(mixer, scale, head_dim)
    return _attend(
        (q, k, v, bias),
        masks,
        (selector_params, mixer_params),
        # A plain number is a constant that kernels apply as they read q. An array has a gradient.
        None if isinstance(factor, numbers.Real) else factor,
        jax.random.key(0) if key is None else key,
        jnp.asarray(layer, jnp.int32),
        scale=float(factor) if isinstance(factor, numbers.Real) else 1.0,
        call=call,
        backend=backends.choose(call) if fused else PORTABLE,
        selector=selector,
        prefill=bool(prefill),
        masked=mask is not None,
    )


def over_heads(
    function: Callable[..., Any],
    q: Array,
    k: Array,
    v: Array,
    *more_BxHx_: Array,
    pattern: BlockPattern,
    selector: WithParams,
    mixer: WithParams,
    mask: Array,
    bias: Bias | None,
    causal: bool,
    scale: float,
    key: Array,
    layer: Array,
) -> Any:
    """[B, H, ...]: function(selector, head, its part of each of `more`) for each head of a call.

    The keywords are those of `attend`, for self-attention with any padding on the right.
    """
    problem = Problem(
        q.astype(jnp.float32),
        k.astype(jnp.float32),
        v.astype(jnp.float32),
        bias=NoBias() if bias is None else bias,
        query_mask_BxT=jnp.asarray(mask),
        key_mask_BxS=jnp.asarray(mask),
        pairs=None,
        start_B=None,
        mixer=mixer.plug_in,
        scale=query_scale(mixer.plug_in, scale, q.shape[3]),
        block_size=pattern.block_size,
        causal=causal,
        precision="float32",
        mixer_params=mixer.params,
    )
    picking = Picking(pattern, selector.plug_in, selector.params, key, layer, prefill=False)
    return sparse.over_heads(function, problem, picking, *more_BxHx_)


def attention_path(
    dtype: DTypeLike,
    head_dim: int,
    pattern: BlockPattern | None = None,
    selector: str | Selector = "random",
    mixer: str | Mixer = "softmax",
    remainder: bool = False,
    fused: bool = True,
    *,
    bias: type = NoBias,
    causal: bool = False,
) -> str:
    """The name of the back end that takes such a call on the default device, such as "native".

    `bias` is the class of the call's bias.
    """
    call = _describe(dtype, head_dim, pattern, selector, mixer, remainder, bias, causal)
    return (backends.choose(call) if fused else PORTABLE).name


def _describe(
    dtype: DTypeLike,
    head_dim: int,
    pattern: BlockPattern | None,
    selector: str | Selector,
    mixer: str | Mixer,
    remainder: bool,
    bias: type,
    causal: bool,
) -> Call:
    """A call as the back ends see it, with a mask that is the same for every query."""
    return Call(
        precision=jax.dtypes.canonicalize_dtype(dtype).name,
        head_dim=head_dim,
        mixer=find_mixer(mixer),
        pattern=pattern,
        bias=bias,
        causal=bool(causal),
        remainder=bool(remainder) and pattern is not None,
        has_pairs=False,
        repeats_blocks=pattern is not None and published.breaks_rules(find_selector(selector)),
    )


def find_mixer(mixer: str | Mixer) -> Mixer:
    """The mixer with this name or import path."""
    return plugin.find("mixer", mixer, MIXERS)


def find_selector(selector: str | Selector) -> Selector:
    """The selector with this name or import path."""
    return plugin.find("selector", selector, SELECTORS)


def query_scale(mixer: Mixer, scale: float | None, head_dim: int) -> float:
    """What q is multiplied by."""
    if not block_mixer(mixer).matches_queries_to_keys:
        return 1.0
    return head_dim**-0.5 if scale is None else scale


def _check_types(q: Any, pattern: Any, bias: Any) -> None:
    if not hasattr(q, "dtype") or not jnp.issubdtype(q.dtype, jnp.floating):
        raise TypeError(f"q must be an array of floats, not {getattr(q, 'dtype', type(q))}.")
    if not isinstance(pattern, BlockPattern | None):
        raise TypeError(f"pattern must be a BlockPattern(...) or None, not {pattern!r}.")
    if not hasattr(bias, "tiles"):
        raise TypeError("bias must be a RelativeBias or a FactorisedBias, and not a bare array.")


def _check_shapes(q: Array, k: Array, v: Array, bias: Bias) -> None:
    alike = q.ndim == k.ndim == 4 and q.shape[::3] == k.shape[::3] and k.shape == v.shape
    if not alike or 0 in q.shape + k.shape:
        raise ValueError(
            "q, k and v must be [batch, length, heads, head_dim], alike and not empty, "
            f"not {q.shape}, {k.shape} and {v.shape}."
        )
    if q.shape[2] % k.shape[2]:
        raise ValueError(
            f"The {q.shape[2]} heads of q must be a multiple of the {k.shape[2]} heads of k and v."
        )
    # JAX clamps an index that is out of range, so a small table would give wrong output silently.
    if isinstance(bias, RelativeBias) and bias.table.shape != (q.shape[2], 2 * bias.reach + 1):
        raise ValueError(f"The bias must be [heads, 2 * reach + 1], not {bias.table.shape}.")
    if isinstance(bias, FactorisedBias) and (len(bias.u) < q.shape[1] or len(bias.v) < k.shape[1]):
        raise ValueError(f"The bias has {len(bias.v)} positions, too few for {k.shape[1]} tokens.")


def _check_call(call: Call, cross: bool, prefill: bool) -> None:
    if cross and call.pattern is not None:
        raise ValueError("A block pattern applies only to self-attention.")
    if cross and (call.causal or not block_mixer(call.mixer).matches_queries_to_keys):
        raise ValueError("Causal attention and AFT need q and k from the same sequence.")
    if call.causal and call.repeats_blocks:
        raise ValueError("Hugging Face's graphs are bidirectional. Choose another selector.")
    if call.causal and call.remainder and not prefill:
        raise ValueError(
            "The remainder reads the whole document, so with causal=True it needs prefill=True."
        )
    if call.has_pairs and call.remainder:
        raise ValueError(
            "The remainder stands in for whole blocks, so its mask cannot differ from query to "
            "query. Pass [batch, length], or to a Flax module [batch, 1, 1, length]."
        )


@functools.partial(
    jax.jit, static_argnames=("scale", "call", "backend", "selector", "prefill", "masked")
)
def _attend(
    inputs: tuple[Array, Array, Array, Bias],
    masks: Masks,
    params: tuple[Mapping[str, Array], Mapping[str, Array]],
    learned_scale: Array | None,
    key: Array,
    layer: Array,
    *,
    scale: float,
    call: Call,
    backend: Portable,
    selector: Selector,
    prefill: bool,
    masked: bool,
) -> Attention:
    q, k, v = (x.astype(jnp.promote_types(call.precision, jnp.float32)) for x in inputs[:3])
    if learned_scale is not None:
        q = (jnp.where(masks.queries_BxT[:, :, None, None], q, 0) * learned_scale).astype(q.dtype)
    problem = Problem(
        *(q, k, v),
        bias=inputs[3],
        query_mask_BxT=masks.queries_BxT,
        key_mask_BxS=masks.keys_BxS,
        pairs=masks.pairs,
        start_B=None,
        mixer=call.mixer,
        scale=scale,
        block_size=min(DENSE_BLOCK, max(q.shape[1], k.shape[1])),
        causal=call.causal,
        precision=call.precision,
        mixer_params=params[1],
    )
    if call.pattern is None:
        output = backend.output(problem, None, None)
        picks = jnp.zeros((len(q), q.shape[2], 0, 0), jnp.int32)
    else:
        picking = Picking(call.pattern, selector, params[0], key, layer, prefill)
        output, picks = attend_pattern(backend, problem, picking, call.remainder, masked)
    return Attention(output.astype(call.precision), picks)
