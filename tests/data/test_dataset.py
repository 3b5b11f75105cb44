from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from candle_cli.data.dataset import find_data_set
from candle_cli.data.pairs import Pair, merge_scenes, split_by_scene
from candle_cli.imaging.reading import read_image
from candle_cli.imaging.writing import write_image
from tests.support import photo, write_pairs

# Inputs, the ground truth, and files that are neither. {} is the scene.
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


def test_copies_of_one_gt_are_one_scene():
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


@given(st.lists(st.tuples(st.sampled_from("abcdef"), st.sampled_from("abcde"))))
def test_scenes_that_share_a_file_take_the_name_of_the_first(pairs):
    def reached(scene):
        found = {scene}
        for _ in pairs:
            files = {file for name, file in pairs if name in found}
            found = {name for name, file in pairs if file in files}
        return found

    scenes, files = [name for name, _ in pairs], [file for _, file in pairs]
    assert merge_scenes(scenes, files) == [min(reached(s), key=scenes.index) for s in scenes]


@pytest.mark.parametrize("folder", ["ready", "ready/train"])
def test_an_edited_copy_is_refused_in_every_part_of_a_prepared_folder(candle, folder):
    write_pairs("set", 4)
    candle("prepare set -o ready --size 24x16")
    write_image(next(Path("ready/train/gt").iterdir()), photo(9, (24, 16)))
    again = f"prepare {folder} -o smaller --size 12x10"
    assert "--allow changed-files" in candle(again, code=1).err
    candle(f"{again} --allow changed-files")
