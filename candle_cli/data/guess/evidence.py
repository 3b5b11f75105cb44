"""Looking at the images, in the few cases where their names leave a doubt."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

from candle_cli.data.edges import correlation, edges_of
from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import resize
from candle_cli.imaging.reading import read_image
from candle_cli.runtime.parallel import map_ahead

SAMPLES = 5
_THUMBNAIL = (64, 48)
_SAME_VIEW = 0.25
"""The edges of unrelated photos correlate at about 0, and those of one view at 0.5 or more."""


def show_different_views(files: Sequence[Path]) -> bool:
    """Whether most of a sample of the images are unrelated. False if one cannot be read."""
    sample = files[:: max(1, len(files) // SAMPLES)][:SAMPLES]
    try:
        edges = list(map_ahead(lambda file: edges_of(resize(read_image(file), _THUMBNAIL)), sample))
    except CandleError:
        return False
    unrelated = [correlation(a, b) < _SAME_VIEW for a, b in combinations(edges, 2)]
    return 2 * sum(unrelated) > len(unrelated)
