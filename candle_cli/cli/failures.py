"""One line for each failure that is no bug: bad input, or a machine that lacks something.

Libraries report most of these as a plain RuntimeError, so their messages are what tells them apart.
"""

import errno
import re

from candle_cli.errors import CandleError, first_line

_OUT_OF_MEMORY = "out of memory; close other programs, or use smaller images, crops or batches"
_KNOWN = {
    r"no space left on device|disk quota exceeded|database or disk is full": (
        "the disk is full; free some space, and run the command again"
    ),
    r"PytorchStreamWriter failed|unexpected pos \d+ vs": (
        "a file could not be written, as on a full disk; free some space, and run the command again"
    ),
    r"DataLoader worker .* (killed|exited)|file </torch_|allocate shared memory": (
        "a data loader died, which usually means too little memory or shared memory (/dev/shm); "
        "lower --workers"
    ),
    r"(CUDA|HIP|MPS backend)( error:)? out of memory|CU(BLAS|DNN)_STATUS_ALLOC_FAILED": (
        "the GPU is out of memory; free it, choose another with --device, or use smaller tiles, "
        "crops or batches"
    ),
    r"(CUDA|CUDA unknown|cuDNN|cuFFT|NCCL) error|CU(BLAS|DNN)_STATUS|(CUDA|NVIDIA) driver": (
        "the GPU failed: {detail}. Check that torch suits the card and its driver, or use "
        "--device cpu"
    ),
    r"(can't|cannot|could not|failed to|unable to) allocate|insufficient memory|bad_alloc|"
    r"can't start new thread|failed to map segment|unable to mmap": _OUT_OF_MEMORY,
    r"InvalidCxxCompiler|No working C\+\+ compiler|Failed to find C compiler|working triton": (
        "--compile needs a C++ compiler, and Triton on a GPU; install them, or leave the flag out"
    ),
    r"^Symlink loop": "{detail}: the link leads back to itself",
}


def explain(error: Exception) -> str | None:
    """The cause and the remedy, or None for an error that we do not know."""
    if isinstance(error, CandleError):
        return str(error)
    if isinstance(error, MemoryError):
        return _OUT_OF_MEMORY
    if isinstance(error, UnicodeEncodeError):
        name = error.object[max(0, error.start - 60) : error.end + 20]
        return f"a name is not valid {error.encoding.upper()}; rename it: {name!a}"
    if isinstance(error, OSError) and error.filename and error.errno != errno.ENOMEM:
        return f"{error.filename}: {error.strerror}"
    for pattern, message in _KNOWN.items():
        if re.search(pattern, str(error), re.IGNORECASE):
            return message.format(detail=first_line(error))
    return str(error) if isinstance(error, OSError) else None
