from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from candle_cli.data.layouts import find_data_set
from candle_cli.data.pairs import Pair, split_by_scene
from candle_cli.imaging.images import read_image, write_image
from candle_cli.imaging.symmetry import D4
from candle_cli.imaging.tensors import CPU, to_image, to_tensor
from candle_cli.training.batches import HostBatch
from candle_cli.training.samples import Crops
from candle_cli.training.sources import PairSource
from tests.support import photo, write_pairs

# Inputs, the truth, and files that are neither. {} is the scene.
LAYOUTS = {
    "CL3AN": (
        ["Train/IN_CR/{0}/{0}_1_IN.png", "Train/IN_SH/{0}/{0}_1_IN.png"],
        "Train/GT/{0}_GT.png",
        [],
    ),
    "CL3AN, SH": (["Train/IN_SH/{0}/{0}_1_SH_IN.png"], "Train/GT/{0}_GT.png", []),
    "entrants, by shot": (["train/input/{0}_14_IN.png"], "train/gt/{0}_14_GT.png", []),
    "entrants, by scene": (["train/input/{0}_14_IN.png"], "train/gt/{0}.png", []),
    "Ambient6K, flat": (["Train/{0}_in.png"], "Train/{0}_gt.png", []),
    "Ambient6K, in": (["in/{0}_in.png"], "gt/{0}_gt.png", []),
    "Ambient6K, target": (["input/{0}_input.png"], "target/{0}_gt.png", []),
    "WSRD": (["origin/{0}.png"], "shadow_free/{0}.png", []),
    "ISTD": (["train/train_A/{0}-1.png"], "train/train_C/{0}-1.png", ["train/train_B/{0}-1.png"]),
    "plain": (["input/{0}.jpg"], "gt/{0}.tif", []),
}
SCENES = (1, 10, 11)


def lay_out(layout, root="set"):
    inputs, gt, others = LAYOUTS[layout]
    for scene in SCENES:
        for name in (*inputs, gt, *others):
            write_image(Path(root, name.format(scene)), photo(scene))
    return {(name.format(scene), gt.format(scene)) for scene in SCENES for name in inputs}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_recognised_and_prepared(candle, layout):
    expected = lay_out(layout)
    found = find_data_set(Path("set"))
    pairs = found.splits["train"]
    assert {(p.name, p.gt.relative_to("set").as_posix()) for p in pairs} == expected
    assert len({pair.scene for pair in pairs}) == 3
    assert found.orphans == []

    candle("prepare set -o ready --size 24x16")
    training, validation = find_data_set(Path("ready")).for_training()
    assert len({pair.input for pair in training + validation}) == len(expected)
    assert not {pair.scene for pair in training} & {pair.scene for pair in validation}
    assert read_image(validation[0].input).shape == (16, 24, 3)


def test_a_test_split_is_never_validated_on():
    for split in ("Train", "Testing"):
        write_pairs(f"set/{split}", 3)
    training, validation = find_data_set(Path("set")).for_training()
    assert {pair.input.parts[1] for pair in training + validation} == {"Train"}
    write_pairs("set/Validation", 2)
    training, validation = find_data_set(Path("set")).for_training()
    assert (len(training), {pair.input.parts[1] for pair in validation}) == (3, {"Validation"})


def test_copies_of_one_truth_are_one_scene():
    for number in range(6):
        for side in ("input", "gt"):
            write_image(Path(f"set/{side}/{number}.png"), photo(number // 3))
    assert len({pair.scene for pair in find_data_set(Path("set")).splits["train"]}) == 2


@given(st.lists(st.integers(0, 12), min_size=1), st.floats(0.01, 0.9))
def test_a_split_keeps_scenes_whole_whatever_the_order(scenes, share):
    pairs = [Pair(str(n), str(scene), Path(), Path()) for n, scene in enumerate(scenes)]
    training, validation = split_by_scene(pairs, share)
    assert training
    assert bool(validation) == (len(set(scenes)) > 1)
    assert len(training) + len(validation) == len(pairs)
    assert not {pair.scene for pair in training} & {pair.scene for pair in validation}
    assert set(split_by_scene(pairs[::-1], share)[1]) == set(validation)


@pytest.mark.parametrize("size", [(48, 20), (20, 48)])
def test_crops_lie_inside_and_stay_aligned_with_their_guidance(size):
    """The image is a bowl, and its normal map points up its slope. Both must turn together."""
    y, x = np.mgrid[: size[1], : size[0]].astype(np.float32)
    height = 0.1 + x / 100 + y / 200
    write_image(Path("a.png"), (height[..., None].repeat(3, 2) * 65535).astype(np.uint16))
    np.save("a.npy", np.dstack([np.full_like(x, 2 / 3), np.full_like(x, 1 / 3), -x * 0 - 2 / 3]))
    pair = Pair("a", "a", Path("a.png"), Path("a.png"), normal=Path("a.npy"))
    crops, seen = Crops([PairSource([pair], (48, 20), "normals")], (), 16, 0), set()
    for number in range(60):
        batch = HostBatch.of([crops.sample(number, 0)]).to(CPU)
        sample = {key: value[0] for key, value in batch.items()}
        assert sample["input"].shape == (3, 16, 16)
        assert sample["input"].min() > 0.09
        assert torch.equal(sample["input"], sample["gt"])
        down, across = (float(slope.mean()) for slope in torch.gradient(sample["input"][0]))
        normal = sample["geometry"][:2, 8, 8].tolist()
        assert normal == pytest.approx([across * 200 / 3, down * 200 / 3], abs=0.01)
        seen.add(tuple(np.round(normal, 1)))
    assert len(seen) == len(D4)


def test_each_pair_comes_once_in_an_epoch_unless_sets_are_weighted(data):
    pairs = find_data_set(data).splits["train"]
    sources = [PairSource(pairs[:2], (48, 32)), PairSource(pairs[2:], (48, 32))]
    rng = np.random.default_rng(0)
    picks = [Crops(sources, (), 16, 0)._pick(number, rng) for number in range(8)]
    assert {source.pairs[index] for source, index in picks} == set(pairs)
    picks = [Crops(sources, (9, 1), 16, 0)._pick(number, rng) for number in range(400)]
    assert np.mean([source is sources[0] for source, _ in picks]) == pytest.approx(0.9, abs=0.05)


def test_arrays_and_tensors_round_trip():
    np.testing.assert_allclose(to_image(to_tensor(photo())), photo() / 255, atol=1e-6)
