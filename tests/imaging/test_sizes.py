from pathlib import Path

import PIL.Image
import pytest

from candle_cli.errors import CandleError
from candle_cli.imaging.reading import read_size
from tests.support import photo


@pytest.mark.parametrize(
    ("name", "orientation", "size"),
    [
        ("a.png", 0, (48, 32)),
        ("a.png", 6, (32, 48)),
        ("a.bmp", 0, (48, 32)),
        ("a.jpg", 6, (32, 48)),
    ],
)
def test_the_size_is_the_upright_one_and_a_cut_off_header_is_refused(name, orientation, size):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    PIL.Image.fromarray(photo()).save(name, **({"exif": exif} if orientation else {}))
    path = Path(name)
    assert read_size(path) == size
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(CandleError, match=name):
        read_size(path)
