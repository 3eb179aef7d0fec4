"""What a user watches during a run: progress bars, and TensorBoard."""

import contextlib
import html
import io
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import PIL.Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm


class Monitor:
    """One run's bars, on standard error, and its TensorBoard folder.

    It writes TensorBoard's records itself, since the ready-made writers load TensorFlow or
    PyTorch wherever they are installed, which would count in the run's memory. With no
    folder it shows and writes nothing, as in all but one of a run's processes.
    """

    def __init__(self, label: str, folder: Path | None) -> None:
        self._label, self._folder, self._writer = label, folder, None
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            path = folder / f"events.out.tfevents.{time.time_ns()}"
            self._writer = RecordWriter(path.open("wb"))
        self._write(0, file_version="brain.Event:2")

    def bar(self, task: str, unit: str, total: int, done: int = 0) -> "tqdm[Any]":
        """A bar with the time remaining. In a log file it is redrawn less often."""
        return tqdm(
            desc=f"{self._label} {task}",
            unit=unit,
            total=total,
            initial=done,
            mininterval=0.1 if sys.stderr.isatty() else 20,
            dynamic_ncols=True,
            disable=self._folder is None or total == 0,
        )

    def trace(self) -> contextlib.AbstractContextManager[Any]:
        """Profiles a block, for TensorBoard's profiler and for Perfetto."""
        if self._folder is None:
            return contextlib.nullcontext()
        return jax.profiler.trace(self._folder)

    def rewind(self, step: int) -> None:
        """Makes TensorBoard forget what an interrupted attempt logged after this step."""
        self._write(step + 1, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        """A point on each named curve."""
        points = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        self._write(step, summary=Summary(value=points))

    def texts(self, step: int, name: str, texts: Mapping[str, str]) -> None:
        """Titled paragraphs. TensorBoard reads Markdown, so the texts go in as escaped HTML."""
        parts = (f"<h4>{html.escape(k)}</h4><p>{html.escape(v)}</p>" for k, v in texts.items())
        self._write(step, summary=text_pb(name, "\n".join(parts)))

    def image(self, step: int, name: str, pixels_HxWx3: np.ndarray) -> None:
        """An RGB image of bytes."""
        png, (height, width, _) = io.BytesIO(), pixels_HxWx3.shape
        PIL.Image.fromarray(pixels_HxWx3).save(png, "PNG")
        image = Summary.Image(height=height, width=width, encoded_image_string=png.getvalue())
        self._write(step, summary=Summary(value=[Summary.Value(tag=name, image=image)]))

    def hparams(self, settings: Mapping[str, Any]) -> None:
        """The run's one row in the HParams table, which also shows the last of each scalar."""
        plain = {k: x if isinstance(x, int | float) else str(x) for k, x in settings.items()}
        self._write(0, summary=hparams_pb(plain, trial_id=self._label))

    def close(self) -> None:
        """Closes the file."""
        if self._writer is not None:
            self._writer.close()

    def _write(self, step: int, **contents: Any) -> None:
        if self._writer is not None:
            event = Event(wall_time=time.time(), step=step, **contents)
            self._writer.write(event.SerializeToString())
            self._writer.flush()


SILENT = Monitor("", None)
