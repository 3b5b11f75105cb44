"""Ctrl-C and SIGTERM during training."""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_GRACE_SECONDS = 2


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """The first signal sets a flag, so that the step in hand is finished and saved.

    A second Ctrl-C raises KeyboardInterrupt. A second SIGTERM does not: wrappers often repeat it.
    """
    requested = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield requested
        return

    def on_signal(number: int, _: object) -> None:
        requested.set()
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    previous = {n: signal.signal(n, on_signal) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        with _exit_if_stuck():
            yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def _exit_if_stuck() -> Iterator[None]:
    """Python runs no handler during a long or hung call into torch, so a thread listens too."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    left = threading.Event()

    def listen() -> None:
        with reader:
            count = 0
            while count < 2 and (number := reader.recv(1)):
                count += number[0] == signal.SIGINT
            if not left.wait(_GRACE_SECONDS):
                os._exit(130)

    threading.Thread(target=listen, daemon=True).start()
    previous = signal.set_wakeup_fd(writer.fileno())
    try:
        yield
    finally:
        left.set()
        signal.set_wakeup_fd(previous)
        writer.close()
