from candle_cli.imaging.arrays import (
    Image,  # noqa: F401  FORWARD
    convert,  # noqa: F401  FORWARD
    full_scale,  # noqa: F401  FORWARD
    resize,  # noqa: F401  FORWARD
    shrink,  # noqa: F401  FORWARD
    size_of,  # noqa: F401  FORWARD
    to_float,  # noqa: F401  FORWARD
)
from candle_cli.imaging.headers import (
    MAX_PIXELS,  # noqa: F401  FORWARD
    Header,  # noqa: F401  FORWARD
)
from candle_cli.imaging.io import (
    IMAGE_SUFFIXES,  # noqa: F401  FORWARD
    decode,  # noqa: F401  FORWARD
    encode,  # noqa: F401  FORWARD
    find_images,  # noqa: F401  FORWARD
    is_opaque,  # noqa: F401  FORWARD
    read_header,  # noqa: F401  FORWARD
    read_image,  # noqa: F401  FORWARD
    write_image,  # noqa: F401  FORWARD
)
from candle_cli.imaging.sizes import (
    Size,  # noqa: F401  FORWARD
    scaled_size,  # noqa: F401  FORWARD
)
