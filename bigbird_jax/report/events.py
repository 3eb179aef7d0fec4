"""A run's learning curves and block graph, read back from its TensorBoard folder."""

import dataclasses
import struct
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

CURVES = ("train/loss", "validation/loss")
# A record is its length, a checksum, its contents and another checksum.
HEADER, FOOTER = struct.Struct("<QI"), struct.Struct("<I")


@dataclasses.dataclass(frozen=True)
class Log:
    """What TensorBoard would show of a run."""

    curves: dict[str, dict[int, float]]
    """For each name in `CURVES`, the value at each step."""
    block_graph: bytes | None
    """A PNG file."""


def read_log(folder: Path) -> Log:
    """The run's log, less what was logged by attempts whose work was lost."""
    curves: dict[str, dict[int, float]] = {name: {} for name in CURVES}
    graphs: dict[int, bytes] = {}
    for path in sorted(folder.glob("events.out.tfevents.*")):
        try:
            contents = path.read_bytes()
        except FileNotFoundError:
            # Another task of a job array has just cleared the log of a failed start.
            continue
        for event in _events(contents):
            if event.session_log.status == SessionLog.START:
                curves = {
                    name: {step: x for step, x in curve.items() if step < event.step}
                    for name, curve in curves.items()
                }
                graphs = {step: png for step, png in graphs.items() if step < event.step}
            for value in event.summary.value:
                if value.tag in curves:
                    curves[value.tag][event.step] = value.simple_value
                elif value.tag == "block_graph":
                    graphs[event.step] = value.image.encoded_image_string
    return Log(curves, graphs[max(graphs)] if graphs else None)


def _events(contents: bytes) -> Iterator[Event]:
    """Up to a record that is cut short. TensorBoard's reader loads TensorFlow if it is there."""
    start = HEADER.size
    while start <= len(contents):
        end = start + HEADER.unpack_from(contents, start - HEADER.size)[0]
        if end + FOOTER.size > len(contents):
            return
        try:
            yield Event.FromString(contents[start:end])
        except DecodeError:
            return
        start = end + FOOTER.size + HEADER.size
