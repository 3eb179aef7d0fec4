"""What a user watches during a run: progress bars, and TensorBoard."""

import html
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX import FileWriter, summary
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tqdm import tqdm


class Monitor:
    """One run's bars, on standard error, and its TensorBoard folder."""

    def __init__(self, label: str, folder: Path) -> None:
        self._label = label
        self._writer = FileWriter(str(folder), flush_secs=5)

    def bar(self, task: str, unit: str, total: int, done: int = 0) -> "tqdm[Any]":
        """A bar with the time remaining. In a log file it is redrawn less often."""
        return tqdm(
            desc=f"{self._label} {task}",
            unit=unit,
            total=total,
            initial=done,
            mininterval=0.1 if sys.stderr.isatty() else 20,
            dynamic_ncols=True,
        )

    def rewind(self, step: int) -> None:
        """Makes TensorBoard forget what an interrupted attempt logged after this step."""
        self._writer.add_event(Event(session_log=SessionLog(status=SessionLog.START)), step + 1)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        """A point on each named curve."""
        for name, value in values.items():
            self._writer.add_summary(summary.scalar(name, value), step)

    def texts(self, step: int, name: str, texts: Mapping[str, str]) -> None:
        """Titled paragraphs. TensorBoard reads Markdown, so the texts go in as escaped HTML."""
        parts = (f"<h4>{html.escape(k)}</h4><p>{html.escape(v)}</p>" for k, v in texts.items())
        self._writer.add_summary(summary.text(name, f"<div>{''.join(parts)}</div>"), step)

    def image(self, step: int, name: str, pixels_HxWx3: np.ndarray) -> None:
        """An RGB image of bytes."""
        self._writer.add_summary(summary.image(name, pixels_HxWx3, dataformats="HWC"), step)

    def hparams(self, settings: Mapping[str, Any]) -> None:
        """The run's one row in the HParams table. Its columns are the last of each scalar."""
        # The first of the three, a list of columns, is left out: it would hide other runs' columns.
        _, start, end = summary.hparams(dict(settings), {})
        self._writer.add_summary(start)
        self._writer.add_summary(end)

    def close(self) -> None:
        """Writes all that is pending."""
        self._writer.close()
