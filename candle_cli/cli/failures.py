"""Turning an exception into a short message. An exception that gets no message is a bug."""

import re

from candle_cli.errors import CandleError, is_out_of_memory, quote_memory_error

_DISK_FULL = re.compile("no space left on device|disk quota exceeded|disk is full", re.IGNORECASE)


def explain(error: Exception) -> str | None:
    """The cause of an error and its remedy, or None if the traceback should be shown."""
    from candle_cli.runtime.user_code import describe_error, find_user_line

    hint = "\nSet CANDLE_DEBUG=1 to see the whole traceback."
    if isinstance(error, CandleError):
        return str(error) + (hint if error.__cause__ and find_user_line(error.__cause__) else "")
    if is_out_of_memory(error):
        if re.search("CUDA|CUBLAS|CUDNN|cuDNN|an engine|HIP|MPS", str(error)):
            return (
                "the GPU is out of memory; use smaller tiles, crops or batches, or choose another "
                f"GPU with --device. {quote_memory_error(error)}"
            )
        return "out of memory; close other programs, or use smaller images, crops or batches"
    if _DISK_FULL.search(str(error)):
        return "the disk is full; free some space, and run the command again"
    if find_user_line(error):
        return describe_error(error) + hint
    if isinstance(error, UnicodeEncodeError):
        name = error.object[max(0, error.start - 60) : error.end + 20]
        return f"a name is not valid {error.encoding.upper()}; rename it: {name!a}"
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else str(error)
    return None
