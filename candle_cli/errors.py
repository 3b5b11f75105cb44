"""The exception that users see, and helpers for its messages."""

from collections.abc import Iterable

_NO_CUDNN_KERNEL = ("unable to find an engine", "Unable to find a valid cuDNN algorithm")
"""cuDNN has no room for the workspace of any kernel, or its libraries do not match."""


class CandleError(Exception):
    """A problem that the user can fix. The message names the cause and the remedy."""


def name_some(names: Iterable[object], limit: int = 5) -> str:
    """List the first few names, and count the rest: `a, b and 3 more`."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def counted(count: int, noun: str) -> str:
    """`1 image`, or `2 images`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def first_line(error: BaseException) -> str:
    """The start of another library's error message, short enough to quote in ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:160] if lines else type(error).__name__


def quote_memory_error(error: BaseException) -> str:
    """For when even the smallest attempt fails. Then the cause may not be memory at all."""
    quoted = f"The error was: {first_line(error)}"
    if any(phrase in str(error) for phrase in _NO_CUDNN_KERNEL):
        quoted += ". cuDNN also says this if LD_LIBRARY_PATH holds another cuDNN than torch's"
    return quoted


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the CPU or GPU ran out of memory, so that a smaller tile or batch could succeed."""
    # torch, cuBLAS, cuDNN and OpenCV mostly raise a general error, so the message has to tell.
    phrases = (
        "out of memory",
        "can't allocate memory",
        "_ALLOC_FAILED",
        "_ALLOCATION_FAILED",
        "Insufficient memory",
        "not enough memory",  # torch on Windows
        *_NO_CUDNN_KERNEL,
    )
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return not isinstance(error, CandleError) and any(phrase in str(error) for phrase in phrases)
