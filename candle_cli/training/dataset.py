"""A paired data set for a training loop of your own."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from candle_cli.data.dataset import VALIDATION_SHARE, find_data_set
from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import size_of, to_working_size
from candle_cli.imaging.reading import read_image
from candle_cli.imaging.sizes import Size
from candle_cli.imaging.tensors import CPU
from candle_cli.training.augmentation import FLIP_SETS
from candle_cli.training.batches import as_batch
from candle_cli.training.sources import Sample, random_square
from candle_cli.training.splits import split_data_sets


class PairedDataset(Dataset[tuple[Tensor, Tensor]]):
    """The pairs of any folder that `candle train` reads, with the same split.

    An item is an input and its ground truth, as 3×H×W float32 tensors from 0 to 1. `split` is
    train, val or test. `size` (width, height) resizes as training does. `crop` cuts a random
    square, and `augment` is none, mirror, flips or d4. Both draw from torch's generator.
    `pairs` lists the files.
    """

    def __init__(
        self,
        root: str | Path,
        split: str = "train",
        *,
        size: Size | None = None,
        crop: int | None = None,
        augment: str = "none",
        validation_share: float = VALIDATION_SHARE,
    ) -> None:
        if augment not in FLIP_SETS:
            raise CandleError(f"augment must be one of {', '.join(FLIP_SETS)}")
        if split in ("train", "val"):
            (found,) = split_data_sets([Path(root)], validation_share)
            self.pairs = list(found.validation if split == "val" else found.training)
        else:
            self.pairs = find_data_set(Path(root)).splits.get(split, [])
        if not self.pairs:
            raise CandleError(f"{root} has no {split} split")
        self.size, self.crop, self.flips = size, crop, FLIP_SETS[augment]

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        pair = self.pairs[index]
        image, gt = read_image(pair.input), read_image(pair.gt)
        if image.shape != gt.shape:
            raise CandleError(f"{pair.input} and {pair.gt} differ in size")
        if self.size:
            image, gt = to_working_size(image, self.size), to_working_size(gt, self.size)
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        if self.crop:
            if self.crop > min(size_of(image)):
                raise CandleError(f"{pair.input} is smaller than the crop of {self.crop} px")
            square = random_square(size_of(image), self.crop, rng)
            image, gt = image[square], gt[square]
        flip = self.flips[rng.integers(len(self.flips))]
        batch = as_batch(Sample(image, gt), CPU, flip)
        return batch.input[0], batch.gt[0]
