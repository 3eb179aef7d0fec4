"""What selectors and mixers may have besides their one function: parameters and losses."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bigbird_jax.runtime import plugins
from bigbird_jax.runtime.errors import UserError

if TYPE_CHECKING:
    from bigbird_jax.attention.head import Head


class Sizes(NamedTuple):
    """The sizes of the attention layer that parameters are made for."""

    num_heads: int
    head_dim: int
    block_size: int
    max_length: int


class PlugIn:
    """The base of a selector or mixer that is a class.

    Make the subclass a frozen dataclass, and its fields are its options.
    """

    params: Mapping[str, Array]
    """While it runs: the arrays from `init`, as trained, of the layer and head in hand."""

    def init(self, key: Array, sizes: Sizes) -> dict[str, Array]:
        """The starting parameters of one head, by name. Each layer and head gets its own key."""
        return {}

    def losses(self, head: "Head") -> dict[str, Array]:
        """Scalars by name, whose means over layers and heads are added to the training loss.

        Their gradients also reach the model, through any of `head`'s arrays that are not stopped.
        """
        return {}


class WithParams(NamedTuple):
    """A plug-in and one layer's parameters, each with a first axis of heads. `attend` takes it."""

    plug_in: Any
    params: Mapping[str, Array]

    @classmethod
    def of(cls, plug_in: Any) -> "WithParams":
        """The argument itself, or a plug-in that has no parameters."""
        return plug_in if isinstance(plug_in, cls) else cls(plug_in, {})


def for_head(plug_in: Any, params: Mapping[str, Array] | None, index: Array) -> Any:
    """The plug-in with its `params` set to those of one head."""
    if not params:
        return plug_in
    own = copy.copy(plug_in)
    # A frozen dataclass refuses plain assignment.
    object.__setattr__(own, "params", {name: x[index] for name, x in params.items()})
    return own


def find(kind: str, name: Any, built_in: Mapping[str, Any]) -> Any:
    """The selector or mixer with this name. A class stands for its instance with no options."""
    found = plugins.find(kind, name, built_in) if isinstance(name, str) else name
    found = found() if isinstance(found, type) else found
    try:
        hash(found)
    except TypeError as error:
        raise UserError(
            f"The {kind} {plugins.name_of(found)} must be hashable. Make it a "
            "@dataclass(frozen=True), with tuples in place of lists."
        ) from error
    return found


def init_params(plug_in: Any, key: Array, sizes: Sizes) -> dict[str, Array]:
    """One layer's starting parameters, each with a first axis of heads."""

    def of_head(key: Array) -> dict[str, Array]:
        return _named_floats(plug_in, "init", plug_in.init(key, sizes), scalars=False)

    if not isinstance(plug_in, PlugIn):
        return {}
    return jax.vmap(of_head)(jax.random.split(key, sizes.num_heads))


def has_losses(plug_in: Any) -> bool:
    """Whether the plug-in adds to the training loss."""
    return isinstance(plug_in, PlugIn) and type(plug_in).losses is not PlugIn.losses


def losses_of(plug_in: Any, head: "Head") -> dict[str, Array]:
    """The plug-in's losses for one head, checked."""
    if not has_losses(plug_in):
        return {}
    return _named_floats(plug_in, "losses", plug_in.losses(head), scalars=True)


def describe(value: Any) -> str:
    """What a plug-in returned, for a message."""
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{name!r}: {describe(x)}' for name, x in value.items())}}}"
    if hasattr(value, "shape"):
        return f"{value.dtype} of shape {value.shape}"
    return "None" if value is None else f"a {type(value).__name__}"


def _named_floats(plug_in: Any, method: str, returned: Any, scalars: bool) -> dict[str, Array]:
    def fits(name: Any, x: Any) -> bool:
        is_float = isinstance(x, float) or jnp.issubdtype(getattr(x, "dtype", int), jnp.floating)
        return is_float and str(name).isidentifier() and not (scalars and jnp.ndim(x))

    if not isinstance(returned, Mapping) or not all(map(fits, returned, returned.values())):
        raise UserError(
            f"{plugins.name_of(plug_in)}.{method} must return a dictionary of float "
            f"{'scalars' if scalars else 'arrays'} under plain names, not {describe(returned)}."
        )
    return {name: jnp.asarray(x, jnp.float32) for name, x in returned.items()}
