"""The one interface through which the grid meets every system, so that one timer serves all."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from bigbird_jax.config import RunConfig
from bigbird_jax.data.corpus import Corpus
from bigbird_jax.data.documents import Document
from bigbird_jax.runtime.hosts import ALONE, Hosts
from bigbird_jax.runtime.monitor import Monitor
from bigbird_jax.runtime.timing import Clock


@dataclasses.dataclass(frozen=True)
class RunContext:
    """What a run gives its system."""

    config: RunConfig
    seed: int
    folder: Path
    clock: Clock
    monitor: Monitor
    hosts: Hosts = ALONE
    """Every process fits, and each summarizes some papers. Only the leader touches `folder`."""


class Fitted(NamedTuple):
    """What was fitted. None where it does not apply."""

    steps: int | None = None
    parameters: int | None = None
    changed: bool = False
    """Whether it learned anything just now, which outdates any predictions in the folder."""
    attention_path: str | None = None
    """How the encoder's attention is computed here: "portable", or a fused kernel's name."""
    head_parameters: int | None = None
    """Those of BertSum's head alone."""


class Summary(NamedTuple):
    """A summary, with further fields for its line in predictions.jsonl."""

    text: str
    details: dict[str, Any]


class Loss(NamedTuple):
    """The cross-entropy of a reference summary."""

    nats: float
    tokens: int


class System(Protocol):
    """Built from a `RunContext`."""

    def fit(self, corpus: Corpus) -> Fitted:
        """Learns from the training split, going on from whatever the run's folder holds."""

    def summarize(self, article: str) -> Summary:
        """The call that is timed. It never sees the reference."""

    def loss(self, document: Document) -> Loss | None:
        """None for a system that gives no probabilities."""

    def time_at_lengths(self, article: str) -> list[dict[str, Any]]:
        """Timings of the article cut to several lengths, with the output's length fixed."""
