"""Ctrl-C and SIGTERM, put off until the work in hand is saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(KeyboardInterrupt):
    """Raised for either signal. `args[0]` is its number."""


@contextlib.contextmanager
def deferred(react: Callable[[], None] = lambda: None) -> Iterator[list[int]]:
    """The signals received so far. If there is one, the block ends by raising `Interrupted`.

    A repeat changes nothing, since schedulers and `timeout` signal a process more than once.
    """
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:
            react()

    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in SIGNALS if in_main_thread}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        raise Interrupted(received[0])
