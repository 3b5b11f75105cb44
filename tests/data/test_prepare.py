"""`candle prepare`, and what a prepared or synthetic set remembers."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest

from candle_cli.data import prepare as preparing
from candle_cli.data.dataset import find_data_set, is_synthetic
from candle_cli.data.pairs import native_pairs, origin_of, pairs_hash, without_held_out
from candle_cli.data.review import misalignment
from candle_cli.errors import CandleError
from candle_cli.imaging.reading import find_images, read_image
from candle_cli.imaging.writing import write_image
from candle_cli.runtime.progress import Progress
from candle_cli.training.recipe_io import load_recipe
from candle_cli.training.training_data import gather
from tests.profiles import DISPLAY_P3, in_display_p3
from tests.support import ROOT, photo, tinted, write_pairs, write_photos

PREPARE = "prepare data -o ready --size 24x16"


class Notes(Progress):
    text = ""

    def notice(self, message):
        self.text += message


def listed_files(folder="ready"):
    splits = find_data_set(Path(folder)).splits.values()
    return {path for pairs in splits for pair in pairs for path in (pair.input, pair.gt)}


def test_prepare_reports_orphans_and_broken_files_and_resumes(candle, data):
    write_image(data / "input/lonely.png", photo())
    whole = (data / "input/1_0.png").read_bytes()
    (data / "input/1_0.png").write_bytes(whole[:-300])
    first = candle("prepare data -o ready --size 24x16 --json", code=1).json
    assert first["orphans"] == [os.path.join("data", "input", "lonely.png")]
    assert "1_0.png" in first["broken"][0]
    assert sum(split["pairs"] for split in first["splits"].values()) == 7
    assert not list(Path("ready").rglob("1_0.*"))

    (data / "input/1_0.png").write_bytes(whole)
    second = candle("prepare data -o ready --size 24x16 --json").json
    assert (second["reused"], sum(s["pairs"] for s in second["splits"].values())) == (14, 8)


@pytest.mark.usefixtures("data")
def test_prepare_refuses_an_output_inside_its_input(candle):
    assert "lies in the input folder" in candle("prepare data -o data/ready", code=1).err


@pytest.mark.usefixtures("data")
def test_preparing_again_leaves_folders_that_agree_with_the_manifest(candle):
    candle(f"{PREPARE} --validation-share 0.5")
    Path("data/input/3_1.png").unlink()
    assert candle(f"{PREPARE} --json").json["splits"]["val"]["scenes"] == 1
    assert set(find_images(Path("ready"))) == listed_files()


def test_preparing_again_keeps_the_split_and_adds_to_it(candle):
    def sides(folder):
        splits = find_data_set(Path(folder)).splits
        return {pair.name: split for split, pairs in splits.items() for pair in pairs}

    write_pairs("data", 4, first=3)
    candle(PREPARE)
    before = sides("ready")
    write_pairs("data", 8, each=2)
    candle(PREPARE)
    candle("prepare data -o new --size 24x16")
    after = sides("ready")
    assert before.items() <= after.items()
    assert not before.items() <= sides("new").items()
    assert all(split == after[name.replace("_1.", "_0.")] for name, split in after.items())


def test_flipped_pairs_and_shifted_training_pairs_are_left_out(candle):
    for split, first in (("train", 0), ("val", 3)):
        write_pairs(f"data/{split}", 3, size=(96, 64), first=first)
        mirrored, shifted = (Path(f"data/{split}/input/{first + n}_0.png") for n in (0, 1))
        write_image(mirrored, read_image(mirrored)[:, ::-1].copy())
        write_image(shifted, np.roll(read_image(shifted), 8, 1))
    line = "prepare data -o ready --size 96x64"
    assert "left out 3 misaligned pairs" in candle(line).err
    assert set(find_images(Path("ready"))) == listed_files()
    assert {path.stem for path in listed_files()} == {"2_0", "4_0", "5_0"}
    candle(f"{line} --allow misaligned")
    assert len(listed_files()) == 12
    assert gather([Path("ready")], load_recipe("smoke")).provenance.allowed == ("misaligned",)


def test_a_pair_of_two_scenes_is_left_out_until_the_user_puts_it_back(candle):
    rng = np.random.default_rng(0)
    scenes = [
        rng.integers(30, 220, (9, 12, 3), np.uint8).repeat(10, 0).repeat(10, 1) for _ in range(6)
    ]
    noise = rng.normal(0, 1, (90, 120, 3))
    blank = np.full_like(scenes[0], 200)
    pairs = {
        "right": (tinted(scenes[0]), scenes[0]),
        "dark": (scenes[1] / 30 + 2 * noise, scenes[1]),
        "black": (3 + 2 * noise, scenes[2]),
        "shadows": (scenes[3], blank),
        "other": (np.roll(scenes[4], (5, 5), (0, 1)), scenes[5]),
    }
    for name, images in pairs.items():
        for role, image in zip(("input", "gt"), images, strict=True):
            write_image(Path("data", role, f"{name}.png"), image.clip(0, 255).astype(np.uint8))

    def prepared(flags=""):
        report = candle(f"prepare data -o ready --size 120x90 --json {flags}").json
        return sum(split["pairs"] for split in report["splits"].values()), " ".join(report["notes"])

    count, notes = prepared()
    assert count == 4
    assert "other.png (shows another scene)" in notes
    listed = Path("ready/pairs.csv")
    text = listed.read_text(encoding="utf-8-sig")
    assert re.search("input/other.png,gt/other.png,.*,shows another scene", text)
    assert prepared("--pairs ready/pairs.csv")[0] == 4
    listed.write_text(text.replace("shows another scene", ""))
    assert prepared("--pairs ready/pairs.csv")[0] == 5


def test_the_note_on_portraits_gives_their_own_size(candle):
    write_pairs("data", 2, size=(32, 48))
    assert "from 32×48 to 64×96" in candle("prepare data -o ready --size 96x64").err


@pytest.mark.usefixtures("data")
def test_a_source_of_the_same_name_size_and_time_is_copied_again(candle):
    for seed in (5, 6):
        write_image(source := Path("data/input/3_9.bmp"), photo(seed))
        write_image(Path("data/gt/3_9.bmp"), photo(3))
        os.utime(source, (1, 1))
        candle("prepare data -o ready --size 48x32 --allow misaligned")
        assert (read_image(next(Path("ready").glob("*/input/3_9.bmp"))) == photo(seed)).all()


@pytest.mark.usefixtures("data")
def test_a_half_prepared_set_is_refused_until_it_is_finished(candle, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(preparing, "review_pairs", interrupt)
        candle(PREPARE, code=130)
    for folder in ("ready", "ready/train"):
        with pytest.raises(CandleError, match="ready is unfinished"):
            find_data_set(Path(folder))
    assert "unfinished" in candle("score ready/val/input ready/val/gt", code=1).err
    assert candle(f"{PREPARE} --json").json["reused"] == 16


@pytest.mark.usefixtures("data")
def test_a_changed_copy_is_refused_and_a_strangers_file_is_never_replaced(candle):
    candle(PREPARE)
    write_image(changed := find_images(Path("ready/val/gt"))[0], photo(9, (24, 16)))
    assert str(changed) in candle("train ready -o run --recipe tiny.toml", code=1).err

    stranger = Path("other", *changed.parts[1:])
    write_image(stranger, photo(8))
    assert "candle did not write" in candle("prepare data -o other --size 24x16", code=1).err
    assert (read_image(stranger) == photo(8)).all()


@pytest.mark.usefixtures("data")
def test_a_folder_of_version_1_is_taken_over_with_its_leftovers(candle):
    shutil.copytree(ROOT / "tests/fixtures/v1/prepared", "ready")
    pairs = find_data_set(Path("ready")).splits["val"]
    assert native_pairs(pairs, notes := Notes()) == pairs
    assert "do not record their originals" in notes.text

    write_image(leftover := Path("ready/val/input/7.bmp"), photo())
    shutil.copystat("data/input/0_0.png", leftover)
    candle("prepare data -o ready --size 16x16")
    assert set(find_images(Path("ready"))) == listed_files()


def test_a_manifest_of_version_2_opens():
    folder = ROOT / "tests/fixtures/v2/prepared"
    (pair,) = find_data_set(folder).splits["val"]
    assert (pair.input, pair.is_copy) == (folder / "val/input/1_0.bmp", True)
    assert pair.native.gt == Path("/photos/data/gt/1_0.png")
    assert len(pair.origin) == 24


def test_the_native_files_are_found_after_a_move_and_refused_if_lost(candle):
    write_pairs("project/data", 4)
    candle("prepare project/data -o project/ready --size 24x16")
    Path("project").rename("moved")
    for folder, split in (("moved/ready", "val"), ("moved/ready/val", "train")):
        (native,) = native_pairs(copies := find_data_set(Path(folder)).splits[split])
        assert native.input == Path("moved/data", native.name).resolve()
        assert not native.is_copy
    for damage, words in ((Path.write_text, "has changed"), (lambda p, _: p.unlink(), "is gone")):
        damage(native.gt, "other")
        with pytest.raises(CandleError, match=words):
            native_pairs(copies)


def test_patterns_and_their_list_give_folders_that_score_can_pair(candle):
    write_photos("data", [f"p{n}_n.jpg" for n in range(4)])
    for shot in (1, 2):
        write_photos("data", [f"p{n}_{shot}.jpg" for n in range(4)], change=tinted)
    assert "p0_1.jpg" in candle(PREPARE, code=1).err
    candle(f"{PREPARE} --input-pattern p1", code=2)
    ran = candle(PREPARE + " --input-pattern p{scene}_*.jpg --truth-pattern p{scene}_n.jpg")
    assert "_n.jpg" in ran.out
    scores = candle("score ready/train/input ready/train/gt --metrics psnr --json").json
    assert (scores["count"], scores["scenes"]) == (6, 3)

    candle("prepare data -o again --size 24x16 --pairs ready/pairs.csv")
    assert Path("again/pairs.csv").read_text() == Path("ready/pairs.csv").read_text()


def test_misaligned_stretched_and_enlarged_pairs_are_named(candle):
    write_pairs("data", 4, size=(96, 64))
    assert candle("prepare data -o clean --size 48x32").err == ""
    write_image(Path("data/input/1_0.png"), np.roll(tinted(photo(1, (96, 64))), 8, 1))
    notes = candle("prepare data -o ready --size 128x96 --json").json["notes"]
    misaligned, stretched, enlarged = notes
    assert stretched.startswith("stretched 3 pairs from 96×64 to 128×96")
    assert enlarged.startswith("enlarged 3 pairs")
    assert misaligned.startswith("left out 1 misaligned pair")
    assert "1_0.png (shifted by about 8 px)" in misaligned


def test_copies_are_in_srgb(candle):
    write_pairs("data", 4)
    PIL.Image.fromarray(in_display_p3(photo(3))).save("data/gt/3_0.png", icc_profile=DISPLAY_P3)
    candle("prepare data -o ready --size 48x32")
    [copy] = Path("ready").glob("*/gt/3_0.bmp")
    np.testing.assert_allclose(np.array(PIL.Image.open(copy)), photo(3), atol=3)


def test_light_is_no_misalignment_but_a_flip_or_a_zoom_is():
    gt = photo(0, (200, 150))
    shadowed = tinted(gt)
    shadowed[40:, 70:] //= 4
    assert misalignment(shadowed, gt) is None
    assert misalignment(np.zeros_like(gt), gt) is None
    assert misalignment(shadowed[:, ::-1].copy(), gt) == "mirrored"
    patchy = cv2.resize(photo(0, (50, 38)), (200, 150))
    assert "shifted" in misalignment(cv2.resize(patchy[6:-6, 8:-8], (200, 150)), patchy)


def test_real_pairs_under_coloured_lamps_raise_no_alarm_until_they_are_shifted(reference):
    for pair in find_data_set(reference / "data/pairs").splits["train"]:
        image, gt = read_image(pair.input), read_image(pair.gt)
        assert misalignment(image, gt) is None
        assert misalignment(np.roll(image, round(image.shape[1] / 100), 1), gt)


def relight(source, folder="synthetic"):
    """What `candle synth` leaves: each ground truth under a new name, and where it came from."""
    origins = {}
    for number, pair in enumerate(find_data_set(Path(source)).splits["train"]):
        gt = 255 - read_image(pair.gt)
        write_image(Path(folder, f"gt/{number:04}_0.png"), gt)
        write_image(Path(folder, f"input/{number:04}_0.png"), tinted(gt))
        origins[f"{number:04}"] = {"scene": pair.scene, "truth": origin_of(pair)}
    Path(folder, "candle-synth.json").write_text(json.dumps({"origins": origins}))


@pytest.mark.usefixtures("data")
def test_every_part_of_a_synthetic_set_is_known_as_such(candle):
    relight("data")
    candle("prepare synthetic -o ready --size 24x16")
    shutil.copytree("ready/train", "copied")
    shutil.copytree("data", "synthetic/real")
    Path("linked").mkdir()
    for side in ("input", "gt"):
        Path("linked", side).symlink_to(Path("ready/train", side).resolve())
    for folder in ("ready", "ready/train", "copied", "linked"):
        assert find_data_set(Path(folder)).synthetic
    assert is_synthetic(Path("ready/val/gt"))
    assert is_synthetic(Path("synthetic/gt"))
    assert not find_data_set(Path("synthetic/real")).synthetic


@pytest.mark.usefixtures("data")
def test_a_held_out_scene_is_not_trained_on_through_a_prepared_relit_copy(candle):
    relight("data")
    candle(PREPARE)
    candle("prepare synthetic -o relit --size 24x16")
    training, validation = find_data_set(Path("ready")).for_training()
    relit = [pair for pairs in find_data_set(Path("relit")).splits.values() for pair in pairs]
    real, invented = without_held_out([(training, validation), (relit, [])], notes := Notes())
    assert real == training
    scene = int(validation[0].scene)
    assert {pair.input.stem for pair in set(relit) - set(invented)} == {
        f"{2 * scene + shot:04}_0" for shot in (0, 1)
    }
    assert "left out 2 training pairs" in notes.text


def test_what_synth_makes_of_a_held_out_scene_is_known(candle):
    write_pairs("data", 4, size=(96, 64))
    candle(PREPARE)
    candle("synth data -o relit --count 8")
    training, validation = find_data_set(Path("ready")).for_training()
    relit = find_data_set(Path("relit")).splits["train"]
    _, kept = without_held_out([(training, validation), (relit, [])])
    held_out = read_image(native_pairs(validation)[0].gt)
    assert 0 < len(kept) < len(relit)
    assert kept == [pair for pair in relit if not np.array_equal(read_image(pair.gt), held_out)]


def test_one_gt_in_train_and_in_val_takes_its_whole_scene_out(candle):
    write_pairs("data/train", 3)
    for side in ("input", "gt"):
        write_image(Path(f"data/train/{side}/0_1.png"), photo(7))
    write_pairs("data/val", 1)
    (kept,) = without_held_out([find_data_set(Path("data")).for_training()])
    assert [pair.input.stem for pair in kept] == ["1_0", "2_0"]
    assert "1 training pair in common" in candle(PREPARE).err


def test_a_fingerprint_follows_the_files_and_not_their_folder(data):
    def of(folder):
        return pairs_hash(find_data_set(Path(folder)).splits["train"])

    shutil.copytree(data, "copy", copy_function=shutil.copyfile)
    assert of("copy") == of(data)
    write_image(Path("copy/input/2_1.png"), photo(9))
    assert of("copy") != of(data)


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
def test_a_latin_1_name_is_prepared_and_a_link_to_itself_is_named(candle, data):
    name = os.fsdecode(b"caf\xe9_1.png")
    for side in ("input", "gt"):
        write_image(data / side / name, photo(9))
        (data / side / "loop.png").symlink_to("loop.png")
    ran = candle(f"{PREPARE} --json", code=1)
    assert all("loop.png" in problem for problem in ran.json["broken"])
    assert name[:-4] in {path.stem for path in listed_files() if path.is_file()}


@pytest.mark.parametrize("suffix", ["png", "tiff", "ppm"])
def test_16_bit_images_keep_their_depth(candle, suffix):
    for scene in range(2):
        dark = photo(scene).astype(np.uint16) * 5
        write_image(Path(f"data/gt/{scene}.png"), photo(scene))
        Path("data/input").mkdir(exist_ok=True)
        cv2.imwrite(f"data/input/{scene}.{suffix}", dark[..., ::-1])
    candle("prepare data -o ready --size 48x32")
    for pair in find_data_set(Path("ready")).splits["train"]:
        np.testing.assert_array_equal(read_image(pair.input), read_image(pair.native.input))
        assert pair.gt.suffix == ".bmp"


@pytest.mark.usefixtures("data")
def test_an_edited_list_of_pairs_is_refused_with_the_command_that_applies_it(candle):
    candle(PREPARE)
    path = Path("ready/pairs.csv")
    edited = "".join(line for line in path.read_text().splitlines(True) if "/0_" not in line)
    path.write_text(edited)
    with pytest.raises(CandleError, match=r"pairs\.csv was edited") as refusal:
        find_data_set(Path("ready"))
    assert "pairs.csv" in candle(PREPARE, code=1).err

    command = str(refusal.value).partition("candle prepare")[2].partition(". To go on")[0]
    candle("prepare", *shlex.split(command))
    found = find_data_set(Path("ready"), notes := Notes())
    assert (sum(map(len, found.splits.values())), notes.text) == (6, "")
    assert path.read_text() == edited


def test_a_failed_prepare_keeps_the_earlier_copy(candle, data):
    candle(PREPARE)
    before = {path: path.read_bytes() for path in listed_files()}
    for path in data.glob("input/*"):
        path.write_bytes(b"damaged")
    assert "no pair" in candle(PREPARE, code=1).err
    assert {path: path.read_bytes() for path in listed_files()} == before
