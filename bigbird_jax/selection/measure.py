"""Each selector's mass, time and divergence, document by document."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats
from jax import Array

from bigbird_jax.attention.api import find_selector
from bigbird_jax.attention.graph import listed
from bigbird_jax.attention.selectors.bayes import share_out
from bigbird_jax.config import AttentionConfig, RunConfig, plugins
from bigbird_jax.config.arms import parse_arm, with_changes
from bigbird_jax.data.batches import Batch
from bigbird_jax.models.layers import block_pattern
from bigbird_jax.selection.probe import LayerInputs, Probe
from bigbird_jax.selection.truth import Truth, truth

LEVEL = 0.9
OWN = "own"


class Measured(NamedTuple):
    """One document. Masses are summed over heads and ordinary rows; S counts selectors."""

    rows: int
    """How many (head, row) pairs each layer's sum has."""
    best_mass_Y: np.ndarray
    mass_SxY: np.ndarray
    seconds_S: np.ndarray
    divergence_S: np.ndarray
    intervals_3x2: np.ndarray
    """Of the last round's unseen cells, shortlisted ones and picks: (in the interval, all)."""


def parse_selectors(names: Sequence[str], base: AttentionConfig) -> dict[str, AttentionConfig]:
    """The attention for each name, such as "pooled" or "bayes@rounds=1@remainder=true".

    After an @ comes one of the selector's options, or `remainder`. The budget and the mixer are
    the same for all. The name "own" stands for `base`'s selector.
    """
    found = {}
    for name in names:
        graph, points = parse_arm(name)
        graph = base.graph if graph == OWN else graph
        find_selector(graph)
        options = base.graph_options if graph == base.graph else {}
        attention = dataclasses.replace(base, graph=graph, graph_options=options)
        changes = {_path(setting.removeprefix("attention.")): x for setting, x in points.items()}
        found[name] = with_changes(RunConfig(attention=attention), changes).attention
        plugins.configured(found[name], "graph")
    return found


def _path(setting: str) -> str:
    is_field = setting == "remainder" or setting.startswith("graph_options.")
    return f"attention.{setting}" if is_field else f"attention.graph_options.{setting}"


class Measurer:
    """Measures selectors that share a pattern. The intervals are those of `base`'s GP."""

    def __init__(
        self,
        probe: Probe,
        base: AttentionConfig,
        selectors: Mapping[str, AttentionConfig],
        divergence: bool,
    ) -> None:
        self._probe, self._selectors, self._divergence = probe, selectors, divergence
        pattern = block_pattern(base)
        options = base.graph_options if base.graph == "bayes" else {}
        with_gp = dataclasses.replace(base, graph="bayes", graph_options=options)
        self.pattern, self.bayes = pattern, plugins.configured(with_gp, "graph")
        self.truth = jax.jit(lambda *where: truth(self.bayes, probe.head(pattern, *where)))
        self._sums = jax.jit(self._layer_sums)
        self._is_warm = False

    def measure(self, batch: Batch) -> Measured:
        """A batch of one document."""
        probe, attentions = self._probe, self._selectors.values()
        log_p_TxV, layers = probe.read(batch)
        seconds_S, sums = np.zeros(len(attentions)), []
        for inputs in layers:
            picks = []
            for number, attention in enumerate(attentions):
                if not self._is_warm:
                    probe.attend(attention, inputs)
                jax.block_until_ready(inputs)
                start = time.perf_counter()
                picks.append(probe.attend(attention, inputs))
                seconds_S[number] += time.perf_counter() - start
            self._is_warm = True
            sums.append(jax.device_get(self._sums(inputs, jnp.stack(picks, axis=1))))
        rows_Y, best_Y, mass_YxS, intervals = map(np.array, zip(*sums, strict=True))
        divergence_S = [
            probe.divergence(attention, batch, log_p_TxV) if self._divergence else np.nan
            for attention in attentions
        ]
        return Measured(
            int(rows_Y[0]), best_Y, mass_YxS.T, seconds_S, np.array(divergence_S), intervals.sum(0)
        )

    def _layer_sums(self, inputs: LayerInputs, picks_HxSxNxM: Array) -> tuple[Array, ...]:
        def of_head(index: Array, picks_SxNxM: Array) -> tuple[Array, ...]:
            known = self.truth(inputs, index)
            mass_NxN = jnp.where(known.open_NxN, known.mass_NxN, 0)
            best_NxM, _ = jax.lax.top_k(mass_NxN, min(self.pattern.num_extra, len(mass_NxN)))
            held_S = jax.vmap(lambda picks: (mass_NxN * listed(picks, len(picks))).sum())(
                picks_SxNxM
            )
            return known.ordinary_N.sum(), best_NxM.sum(), held_S, self._intervals(known)

        each = jax.lax.map(lambda x: of_head(*x), (jnp.arange(len(picks_HxSxNxM)), picks_HxSxNxM))
        return tuple(x.sum(0) for x in each)

    def _intervals(self, known: Truth) -> Array:
        count, last = len(known.f_NxN), share_out(self.pattern.num_extra, self.bayes.rounds)[-1]
        reach_NxN = scipy.stats.norm.ppf(0.5 + LEVEL / 2) * known.deviation_RxNxN[-1]
        inside_NxN = abs(known.f_NxN - known.mean_RxNxN[-1]) <= reach_NxN
        unseen_NxN = known.open_NxN & ~listed(known.picks_NxM[:, :-last], count)
        shortlisted_NxN = unseen_NxN & listed(known.shortlist_NxC, count)
        kinds = unseen_NxN, shortlisted_NxN, listed(known.picks_NxM[:, -last:], count)
        return jnp.array([[(inside_NxN & cells).sum(), cells.sum()] for cells in kinds])
