"""Scenes and splits where names alone would mislead."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from candle_cli.data.dataset import find_data_set
from candle_cli.data.earlier_rules import earlier_rules
from candle_cli.data.matching import match_ground_truth
from candle_cli.data.pairs import Pair, split_by_scene
from candle_cli.errors import CandleError
from candle_cli.imaging.files import list_images
from candle_cli.imaging.writing import write_image
from tests.data.test_pairing import pairs_of, touch
from tests.data.test_prepare import Notes
from tests.support import photo, tinted


def write_named(views, root="data"):
    """Write a pair for each name. Names with one view get it with different noise."""
    for number, (name, view) in enumerate(views.items()):
        noise = np.random.default_rng(number).integers(0, 6, (32, 48, 3), np.uint8)
        gt = cv2.add(photo(view), noise)
        write_image(Path(root, "gt", f"{name}.png"), gt)
        write_image(Path(root, "input", f"{name}.png"), tinted(gt))
    return Path(root)


def write_categories(form="{}_{:04}", words=("indoor", "outdoor"), counts=(25, 5)):
    names = [
        form.format(w, n) for w, count in zip(words, counts, strict=True) for n in range(count)
    ]
    return write_named({name: view for view, name in enumerate(names)})


def scene_count(root):
    return len({pair.scene for pair in find_data_set(root).splits["train"]})


@pytest.mark.parametrize(
    ("form", "words"),
    [("{}_{:04}", ("indoor", "outdoor")), ("{}-{}", "12"), ("{}_cam_{}_a", ("2023", "2024"))],
)
def test_a_prefix_with_unrelated_ground_truths_is_not_a_scene(form, words):
    training, validation = find_data_set(write_categories(form, words)).for_training(
        0.1, notes := Notes()
    )
    assert (len(training), len(validation), notes.text) == (27, 3, "")


@pytest.mark.parametrize("form", ["{scene}-{shot}", "{scene}_{shot}", "{kind}_{scene}_{shot}"])
def test_a_prefix_whose_ground_truths_show_one_view_is_a_scene(form):
    views = {
        form.format(kind="ab"[scene == 5], scene=scene, shot=shot): scene
        for scene in range(6)
        for shot in range(5)
    }
    assert scene_count(write_named(views)) == 6


def test_synthetic_pairs_keep_their_prefix():
    root = write_categories()
    (root / "candle-synth.json").write_text("{}")
    assert scene_count(root) == 2


def test_each_ground_truth_of_a_folder_of_shots_is_a_scene():
    root = touch(
        "input/{}/1.png", "input/{}/2.png", "gt/{}.png", numbers=("hall", "desk", "a_1", "a_2")
    )
    assert scene_count(root) == 4


@pytest.mark.parametrize(
    ("sizes", "is_far"), [((90, 10), True), ((10,) * 10, False), ((2,) * 4, False)]
)
def test_a_split_that_is_far_from_the_share_is_reported(sizes, is_far):
    scenes = [
        name
        for name, size in zip(("indoor", "outdoor", *"abcdefgh"), sizes, strict=False)
        for _ in range(size)
    ]
    split_by_scene([Pair("", scene, Path(), Path()) for scene in scenes], 0.1, notes := Notes())
    assert bool(notes.text) == is_far
    assert not is_far or "90 of 100 pairs" in notes.text


def numbered(folders, shots, gts):
    touch(*(f"{folder}/{{}}.png" for folder in folders), root="input", numbers=shots)
    images = list_images(Path("input"))
    found = match_ground_truth(images, touch("{}.png", root="gt", numbers=gts), partial=True)
    return [(image.name, gt.name.stem) for image, gt in zip(images, found, strict=True)]


def test_numbered_scene_folders_pair_by_folder_when_a_scene_is_missing():
    assert all(name.parent.name == gt for name, gt in numbered((1, 2, 3), (1, 2), (1, 2, 3, 4)))


@pytest.mark.parametrize(("folders", "gts"), [((1, 2, 3), (1, 2, 3, 4)), ((1, 2, 3, 4), (1, 2, 3))])
def test_numbered_folders_that_can_be_read_both_ways_are_refused(folders, gts):
    with pytest.raises(CandleError, match="by its name or by its folder's"):
        numbered(folders, (1, 2, 3, 4), gts)


def test_a_few_numbered_folders_of_many_scenes_are_kinds_of_light():
    assert all(name.stem == gt for name, gt in numbered((1, 2), range(9), range(9)))


@pytest.mark.parametrize("view", [2, 9])
def test_a_longer_name_takes_a_ground_truth_only_if_it_shows_that_view(view):
    root = write_named({"hall_1": 1, "hall_2": 2, "hall_2_10": view})
    (root / "gt/hall_2_10.png").unlink()
    found = find_data_set(root)
    assert pairs_of(found).get("input/hall_2_10.png") == ("gt/hall_2.png" if view == 2 else None)
    assert len(found.orphans) == (view != 2)


def test_one_ground_truth_folder_may_be_linked_into_two_splits():
    touch("{}.png", root="truths", numbers=range(10))
    for split, numbers in (("train", range(7)), ("val", range(7, 10))):
        touch("input/{}.png", root=f"data/{split}", numbers=numbers)
        Path(f"data/{split}/gt").symlink_to("../../truths")
    Path("data/train/loop").symlink_to("..")
    found = find_data_set(Path("data"))
    assert {split: len(pairs) for split, pairs in found.splits.items()} == {"train": 7, "val": 3}
    assert found.notes == []
    with earlier_rules():
        assert list(find_data_set(Path("data")).splits) == ["train"]
