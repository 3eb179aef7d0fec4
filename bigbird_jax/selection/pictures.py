"""One head's search, and its attention token by token, as files and in TensorBoard."""

import contextlib
import itertools
import re
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from bigbird_jax.attention.reference import block_graph
from bigbird_jax.attention.selectors.bayes import share_out
from bigbird_jax.config import AttentionConfig
from bigbird_jax.data.batches import Batch
from bigbird_jax.runtime.monitor import Monitor
from bigbird_jax.selection.measure import Measurer
from bigbird_jax.selection.probe import Probe
from bigbird_jax.selection.truth import Truth, token_weights

MOST_PIXELS = 1024


def draw(
    probe: Probe,
    measurer: Measurer,
    selectors: Mapping[str, AttentionConfig],
    batch: Batch,
    where: tuple[int, int],
    folder: Path,
) -> None:
    """Writes search.png, and a map for full attention and each selector, of one (layer, head)."""
    layer, index = where
    inputs = next(itertools.islice(probe.read(batch)[1], layer, None))
    length, size = int(inputs.mask_L.sum()), measurer.pattern.block_size
    known, real = jax.device_get(measurer.truth(inputs, index)), -(-length // size)
    title = f"layer {layer}, head {index}"
    counts = share_out(measurer.pattern.num_extra, measurer.bayes.rounds)
    figures = {"search": _search(known, real, counts, title)}

    weights = jax.jit(lambda x, sees: token_weights(probe.head(measurer.pattern, x, index), sees))
    graphs = {"full": np.ones_like(known.open_NxN)}
    for name, attention in selectors.items():
        if not attention.remainder:
            picks_NxM = np.asarray(probe.attend(attention, inputs)[index])
            graphs[name] = block_graph(measurer.pattern, real, picks_NxM)
    for name, sees_NxN in graphs.items():
        shown_LxL = np.asarray(weights(inputs, sees_NxN)[:length, :length])
        figures["attention_" + re.sub(r"\W", "_", name)] = _token_map(shown_LxL, f"{name}: {title}")

    with contextlib.closing(Monitor("selectors", folder / "tensorboard")) as monitor:
        for name, figure in figures.items():
            figure.savefig(folder / f"{name}.png")
            canvas = FigureCanvasAgg(figure)
            canvas.draw()
            monitor.image(0, name, np.asarray(canvas.buffer_rgba())[:, :, :3])


def _search(known: Truth, real: int, counts: list[int], title: str) -> Figure:
    figure = Figure((3.3 * (len(counts) + 1), 6), layout="constrained")
    figure.suptitle(f"The Bayesian search in {title}. Rows are query blocks, columns key blocks.")
    axes, open_NxN = figure.subplots(2, len(counts) + 1), known.open_NxN[:real, :real]

    def panel(ax: Axes, x_NxN: np.ndarray, name: str, like: np.ndarray, colours: str) -> None:
        values = like[..., :real, :real][..., open_NxN]
        low, high = np.percentile(values, [2, 99.8]) if values.size else (0, 1)
        cells = np.where(open_NxN, x_NxN[:real, :real], np.nan)
        figure.colorbar(ax.imshow(cells, colours, vmin=low, vmax=high), shrink=0.8)
        ax.set_title(name, fontsize=10)

    def mark(ax: Axes, picks_NxM: np.ndarray) -> None:
        row, slot = np.nonzero(picks_NxM >= 0)
        ax.scatter(picks_NxM[row, slot], row, s=min(30, 500 / real), c="red", linewidths=0)

    f_NxN, mass_NxN = np.asarray(known.f_NxN), np.log10(np.maximum(known.mass_NxN, 1e-13))
    panel(axes[0, 0], f_NxN, "true objective f", f_NxN, "viridis")
    panel(axes[1, 0], mass_NxN, "true mass, log10; all picks", mass_NxN, "viridis")
    mark(axes[1, 0], np.asarray(known.picks_NxM))
    means, deviations = np.asarray(known.mean_RxNxN), np.asarray(known.deviation_RxNxN)
    for turn, picks_NxM in enumerate(np.split(known.picks_NxM, np.cumsum(counts)[:-1], axis=1)):
        top, bottom = axes[:, turn + 1]
        panel(top, means[turn], f"round {turn + 1}: posterior mean; picks", f_NxN, "viridis")
        mark(top, picks_NxM)
        panel(bottom, deviations[turn], "posterior deviation", deviations, "cividis")
    return figure


def _token_map(weight_LxL: np.ndarray, title: str) -> Figure:
    length = len(weight_LxL)
    step = -(-length // MOST_PIXELS)
    # The largest of each square, so that a lone strong key survives.
    for axis in (0, 1):
        weight_LxL = np.maximum.reduceat(weight_LxL, np.arange(0, length, step), axis)
    figure = Figure((7.5, 6.5), dpi=160, layout="constrained")
    ax = figure.subplots()
    log_LxL = np.log10(np.where(weight_LxL > 0, weight_LxL, np.nan))
    image = ax.imshow(log_LxL, vmin=-6, vmax=0, extent=(0, length, length, 0))
    figure.colorbar(image, label="log10 of the weight; white is not attended")
    ax.set(title=title, xlabel="key token", ylabel="query token")
    return figure
