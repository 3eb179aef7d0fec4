"""What a selector is."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from bigbird_jax.attention.head import Head
from bigbird_jax.attention.partial import Partial
from bigbird_jax.attention.plugin import PlugIn

# Returns integer picks of shape [N, num_extra]. Picks that break the graph's rules are ignored.
Selector = Callable[[Head], Array]


class BlockSelector(PlugIn, abc.ABC):
    """A selector with options, parameters or losses. One with none can be a plain function."""

    @abc.abstractmethod
    def __call__(self, head: Head) -> Array:
        """Integer picks of shape [blocks, num_extra], as from `head.best(scores)`."""

    def first_state(self, head: Head) -> Any:
        """In cross-attention: the arrays that a beam carries from token to token. `q` is 0."""
        return None

    def step(self, head: Head, state: Any) -> tuple[Array, Any]:
        """In cross-attention: one token's picks, and the state."""
        return self(head), state

    def observe(self, state: Any, blocks_M: Array, log_weight_M: Array) -> Any:
        """The state, given the log-sum-exp of each block that the token read. -1 is no block."""
        return state


class Selection(NamedTuple):
    """A head's picks, and what was computed on the way to them."""

    picks_NxM: Array
    attended: Partial | None
    """Each row's attention over all that it reads, which then need not be computed again."""


class AttendingSelector(BlockSelector):
    """A selector that attends to blocks as it picks them, through `head.backend.observe`."""

    @abc.abstractmethod
    def attend_and_pick(self, head: Head) -> Selection:
        """The picks are not checked, and must keep the graph's rules."""

    def __call__(self, head: Head) -> Array:
        return self.attend_and_pick(head).picks_NxM
