import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from candle_cli.data.dataset import find_data_set
from candle_cli.imaging.flips import D4
from candle_cli.imaging.reading import read_image
from candle_cli.imaging.tensors import CPU
from candle_cli.synthetic.shadows import jitter_pair
from candle_cli.training.augmentation import FLIP_SETS, Augmentation, AugmentPart
from candle_cli.training.batches import as_batch
from candle_cli.training.dataset import PairedDataset
from candle_cli.training.recipe_io import load_recipe
from candle_cli.training.samples import POOL, Crops, Request
from candle_cli.training.schedule import schedule_stages
from candle_cli.training.sources import PairSource, Sample
from candle_cli.training.tokens import TokenCache, priors_of
from tests.support import photo, write_pairs


@pytest.fixture
def pairs(tmp_path):
    write_pairs(tmp_path / "both", 2)
    write_pairs(tmp_path / "both", 2, size=(32, 48), first=2)
    return find_data_set(tmp_path / "both").splits["train"]


def stream(pairs, augment="d4", per_image=1, size=(48, 32), **options):
    source = PairSource(pairs, size, **{"with_context": True} | options)
    return Crops([source], (), 16, 0, Augmentation(AugmentPart(kind=augment)), per_image)


def batches_of(crops, step, micro_batch=4):
    request = Request(step, range(4 * step, 4 * step + 4), micro_batch)
    return [batch.to(CPU) for batch in crops.micro_batches(request)]


def pixels_as_tokens(images, grid):
    return [images]


AUGMENTS = st.sampled_from(list(FLIP_SETS))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 1000), AUGMENTS, st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_the_whole_images_tokens_line_up_with_each_crop(
    pairs, step, augment, micro_batch, per_image, jitter
):
    crops, cache = stream(pairs, augment, per_image, jitter=jitter / 2), TokenCache(10**6)
    for number in (step, step + 6):  # The second step takes other crops of the same images.
        batches = batches_of(crops, number, micro_batch)
        assert sum(len(batch.input) for batch in batches) == 4
        if augment == "d4":
            assert len(batches) == -(-4 // micro_batch)
        for batch in batches:
            priors = priors_of(batch, pixels_as_tokens, cache=cache)
            assert sorted(priors.semantic[0].shape[2:]) == [32, 48]
            seen = priors.aligned(priors.semantic[0], (16, 16))
            torch.testing.assert_close(seen, batch.input, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("augment", "count"), [("none", 1), ("mirror", 2), ("flips", 4), ("d4", 8)]
)
def test_augmentation_draws_each_of_its_flips(pairs, augment, count):
    crops = stream(pairs[:1], augment)
    assert len({crops.sample(number, number)[1].flip for number in range(60)}) == count


@pytest.mark.parametrize("flip", D4)
def test_input_ground_truth_and_normals_are_flipped_together(flip):
    image = photo(0)[:16, :20]
    normals = np.random.default_rng(0).normal(size=image.shape).astype(np.float32)
    batch = as_batch(Sample(image, 255 - image, normals), CPU, flip)
    expected = flip.apply(torch.from_numpy(image).permute(2, 0, 1) / 255)
    torch.testing.assert_close(batch.input[0], expected)
    torch.testing.assert_close(batch.gt[0], 1 - expected)
    vectors = flip.apply_to_vectors(torch.from_numpy(normals).permute(2, 0, 1))
    torch.testing.assert_close(batch.geometry[0], vectors)


def test_each_pair_comes_once_in_an_epoch_unless_the_sets_have_weights(pairs):
    sources = [PairSource(part, (48, 32), with_context=True) for part in (pairs[:1], pairs[1:])]

    def files(weights, count):
        crops = Crops(sources, weights, 16, 0, Augmentation(AugmentPart(kind="d4")))
        return [crops.sample(number, 0)[1].origin for number in range(count)]

    assert sorted(files((), len(pairs))) == sorted(pair.input for pair in pairs)
    assert files((9, 1), 200).count(pairs[0].input) == pytest.approx(180, abs=15)


@pytest.mark.parametrize(("budget", "encoded"), [(0, 2 * POOL), (10**9, 4)])
def test_an_image_is_encoded_once_for_all_its_crops_and_once_in_all_with_a_cache(
    tmp_path, budget, encoded
):
    write_pairs(tmp_path / "set", 4 if budget else 3 * POOL)
    crops = stream(find_data_set(tmp_path / "set").splits["train"], "none", per_image=3)
    cache, calls = TokenCache(budget), []

    def encode(images, grid):
        calls.append(len(images))
        return [images]

    for step in range(2 * POOL * 3 // 4):
        for batch in batches_of(crops, step):
            priors_of(batch, encode, cache=cache)
    assert sum(calls) == encoded


def test_jitter_leaves_evenly_lit_pixels_equal_and_changes_the_shadow():
    gt = photo(0) // 2 + 60
    image = np.concatenate([gt[:16], gt[16:] // 2])
    depths = []
    for seed in range(10):
        new_image, new_gt = jitter_pair(image, gt, np.random.default_rng(seed))
        np.testing.assert_allclose(new_image[:16], new_gt[:16].astype(int), atol=1)
        depths.append(new_image[16:].mean() / new_gt[16:].mean())
    assert max(depths) < 0.9
    assert max(depths) - min(depths) > 0.15


def test_native_size_crops_images_of_any_size_without_resizing_them(tmp_path):
    write_pairs(tmp_path / "set", 1, size=(70, 40))
    write_pairs(tmp_path / "set", 1, size=(12, 20), first=1)
    pairs = find_data_set(tmp_path / "set").splits["train"]
    source = PairSource(pairs, None)
    for index, pair in enumerate(pairs):
        gt, (crop,) = read_image(pair.gt), source.crops(index, 16, 1, np.random.default_rng(0))
        assert crop.gt.shape == (16, 16, 3)
        np.testing.assert_array_equal(source.whole(index).gt, gt)
        places = np.lib.stride_tricks.sliding_window_view(gt, (16, 12, 3))
        assert (places == crop.gt[:, :12]).all((-3, -2, -1)).any()


def test_the_paired_data_set_gives_the_split_that_training_uses(data):
    training, validation = PairedDataset(data, crop=16, augment="d4"), PairedDataset(data, "val")
    assert (training.pairs, validation.pairs) == find_data_set(data).for_training()
    image, gt = next(iter(torch.utils.data.DataLoader(training, batch_size=3)))
    assert image.shape == gt.shape == (3, 3, 16, 16)
    torch.testing.assert_close(image[:, 0], gt[:, 0])  # The tint leaves red alone.
    scene = int(validation.pairs[0].input.name[0])
    np.testing.assert_allclose(validation[0][1].permute(1, 2, 0) * 255, photo(scene), atol=1e-4)


@given(st.integers(1, 200), st.integers(1, 12), st.integers(1, 7), st.integers(1, 30))
def test_a_stage_of_an_epoch_or_more_draws_every_pair(count, per_image, batch, epochs):
    class Numbered:
        def __init__(self):
            self.drawn = set()

        def __len__(self):
            return count

        def crops(self, index, side, number, rng, change):
            self.drawn.add(index)
            return [Sample(*np.zeros((2, 1, 1, 3), np.uint8))] * number

    stage = {"crop": 16, "batch": batch, "lr": 1e-3}
    stages = [
        stage | {"name": "before", "steps": 5},
        stage | {"name": "own", "epochs": epochs / 2 + 0.5},
    ]
    recipe = load_recipe({"stages": stages, "data": {"crops_per_image": per_image}})
    scheduled, source = schedule_stages(recipe, count)[1], Numbered()
    flips = Augmentation(AugmentPart(kind="none"))
    crops = Crops([source], (), 16, 0, flips, scheduled.crops_per_image, scheduled.first_sample)
    for step in scheduled.steps:
        for number in scheduled.samples(step):
            crops.sample(number, step)
    assert source.drawn == set(range(count))
    assert scheduled.crops_per_image >= min(per_image, int(epochs / 2 + 0.5))
