import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from candle_cli.data.dataset import find_data_set
from candle_cli.imaging.tensors import CPU
from candle_cli.training.batches import priors_of
from candle_cli.training.dataset import PairedDataset
from candle_cli.training.samples import Crops, Request
from candle_cli.training.sources import PairSource
from tests.support import photo, write_pairs


@pytest.fixture
def pairs(tmp_path):
    write_pairs(tmp_path / "both", 2)
    write_pairs(tmp_path / "both", 2, size=(32, 48), first=2)
    return find_data_set(tmp_path / "both").splits["train"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 1000), st.sampled_from(["d4", "flips", "none"]), st.integers(1, 4))
def test_the_whole_images_tokens_line_up_with_each_crop(pairs, step, augment, micro_batch):
    crops = Crops([PairSource(pairs, (48, 32), with_context=True)], (), 16, 0, augment)
    hosted = crops.micro_batches(Request(step, range(4 * step, 4 * step + 4), micro_batch))
    batches = [batch.to(CPU) for batch in hosted]
    assert sum(len(batch["input"]) for batch in batches) == 4
    if augment == "d4":
        assert len(batches) == -(-4 // micro_batch)
    for batch in batches:
        priors = priors_of(batch, lambda image, _: [image])  # Its tokens are the pixels.
        assert sorted(priors.semantic[0].shape[2:]) == [32, 48]
        seen = priors.aligned(priors.semantic[0], (16, 16))
        torch.testing.assert_close(seen, batch["input"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("with_context", [False, True])
@pytest.mark.parametrize(("augment", "count"), [("none", 1), ("flips", 4), ("d4", 8)])
def test_augmentation_draws_each_of_its_symmetries(pairs, augment, count, with_context):
    crops = Crops([PairSource(pairs[:1], (48, 32), with_context=with_context)], (), 16, 0, augment)
    assert len({crops.sample(number, number)[1] for number in range(60)}) == count


def test_the_paired_data_set_gives_the_split_that_training_uses(data):
    training, validation = PairedDataset(data, crop=16, augment="d4"), PairedDataset(data, "val")
    assert (training.pairs, validation.pairs) == find_data_set(data).for_training()
    image, gt = next(iter(torch.utils.data.DataLoader(training, batch_size=3)))
    assert image.shape == gt.shape == (3, 3, 16, 16)
    torch.testing.assert_close(image[:, 0], gt[:, 0])  # The tint leaves red alone.
    scene = int(validation.pairs[0].input.name[0])
    np.testing.assert_allclose(validation[0][1].permute(1, 2, 0) * 255, photo(scene), atol=1e-4)
