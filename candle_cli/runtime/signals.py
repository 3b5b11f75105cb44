"""The signals that ask a command to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

SCHEDULER_SIGNALS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGUSR1")]
"""SIGUSR1 is the usual warning that a job's time is nearly up. Windows does not have it."""
STOP_SIGNALS = [signal.SIGINT, *SCHEDULER_SIGNALS]


@contextmanager
def starting_helpers() -> Iterator[None]:
    """Block the scheduler's signals for a moment, so that processes started now never get them.

    multiprocessing's resource tracker and fork server must outlive the run that is saving.
    """
    if not hasattr(signal, "pthread_sigmask"):  # Windows
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SCHEDULER_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def stop_on_signal() -> Iterator[threading.Event]:
    """Make the stop signals set the event, so that a loop can finish its step and save.

    A second Ctrl-C raises KeyboardInterrupt. A second SIGTERM does not: schedulers often repeat it.
    """
    stop = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield stop  # Only the main thread may set signal handlers.
        return

    def on_signal(number: int, _: object) -> None:
        stop.set()
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    previous = {number: signal.signal(number, on_signal) for number in STOP_SIGNALS}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
