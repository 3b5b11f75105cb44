"""`data.augment`: a function that changes a training pair, and the flips that follow it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.random import Generator

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image, to_float
from candle_cli.imaging.flips import D4, FLIPS
from candle_cli.imaging.tensors import CPU
from candle_cli.runtime.parts import Part
from candle_cli.runtime.seeds import seeded
from candle_cli.runtime.user_code import user_code_errors

FLIP_SETS = {"d4": D4, "flips": FLIPS, "mirror": D4[:2], "none": D4[:1]}

Change = Callable[[Image, Image, Generator], tuple[Image, Image]]
"""From an input and its ground truth to the pair that is trained on."""


@dataclass(frozen=True)
class OnlyFlips:
    """A built-in augmentation. candle flips the crops itself, so that maps and tokens follow."""

    flips: str


class AugmentPart(Part):
    built_in: ClassVar = {name: OnlyFlips(name) for name in FLIP_SETS}


class Augmentation:
    """It is sent to the loader's processes as its `part`, and imported again there."""

    def __init__(self, part: AugmentPart, *, has_geometry: bool = False) -> None:
        if part.args and not part.is_own:
            raise CandleError(f"the augmentation {part.kind} takes no args")
        self.part, self._function = part, part.as_function()
        self.flips = getattr(self._function, "flips", "none")
        self.change: Change | None = self._change if callable(self._function) else None
        """None if the pair is only flipped."""
        if str(self.flips) not in FLIP_SETS:
            raise CandleError(f"the flips of {part.kind} must be one of {', '.join(FLIP_SETS)}")
        if part.is_own and not self.change:
            raise CandleError(f"the augmentation {part.kind} needs __call__(image, gt, rng)")
        if self.change and has_geometry and not getattr(self._function, "keeps_positions", False):
            raise CandleError(
                f"this network takes depth or normal maps, which {part.kind} cannot move. If it "
                "changes only colours, give it the attribute keeps_positions = True"
            )

    def __reduce__(self) -> Any:
        return Augmentation, (self.part,)

    def _change(self, image: Image, gt: Image, rng: Generator) -> tuple[Image, Image]:
        # The global generators are seeded too, so that a resumed run draws the same numbers.
        failure = f"the augmentation {self.part.kind} failed"
        with user_code_errors(failure), seeded(int(rng.integers(2**32)), CPU):
            pair = self._function(np.array(to_float(image)), np.array(to_float(gt)), rng)
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        if not (is_pair and all(_is_like(each, image) for each in pair)):
            raise CandleError(
                f"the augmentation {self.part.kind} must return the input and the ground truth, as "
                f"two arrays of finite floats from 0 to 1, with the shape {image.shape}"
            )
        changed, changed_gt = (np.clip(each, 0, 1).astype(np.float32) for each in pair)
        return changed, changed_gt


def _is_like(returned: Any, image: Image) -> bool:
    """Noise may overshoot a little. A mean above 2 shows the range from 0 to 255."""
    if not (isinstance(returned, np.ndarray) and returned.shape == image.shape):
        return False
    return returned.dtype.kind == "f" and bool(np.abs(returned).mean() < 2)
