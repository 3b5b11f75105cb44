"""The lock that keeps two commands from writing to one folder."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from candle_cli.errors import CandleError
from candle_cli.runtime.progress import Progress

LOCK_FILE = ".candle-lock"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
"""The errors of Lustre without `flock`, and of NFS without its lock service."""


@contextmanager
def locked(folder: Path, progress: Progress) -> Iterator[None]:
    """Hold the folder's lock. The operating system releases it if the process is killed."""
    from filelock import FileLock, Timeout  # It is slow to import.

    path = folder / LOCK_FILE
    # A soft lock would outlive a killed job, and refuse it for ever on another node.
    lock = FileLock(path, timeout=0, fallback_to_soft=False)
    try:
        lock.acquire()
    except Timeout:
        raise CandleError(
            f"{folder} is in use by another candle command, which holds {path}; wait for it, or "
            "choose another folder"
        ) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        progress.notice(
            f"this file system cannot lock {path}, so make sure that no other command writes to "
            f"{folder} at the same time"
        )
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        lock.release()
