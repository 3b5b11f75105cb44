import io
import os
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL.PngImagePlugin import PngInfo

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.imaging.arrays import convert
from candle_cli.imaging.writing import encode, write_image
from candle_cli.storage.records import TrainingRecord
from candle_cli.submission import rules
from candle_cli.submission.rules import Readme, readme_problems
from tests.support import photo, write_photos

NAMES = ["0000.png", "0001.png"]
PACKAGE = "package-submission pred -o a.zip --runtime 0.43 --gpu --no-extra-data"
README = (
    "runtime per image [s] : 0.43\nCPU[1] / GPU[0] : 0\n"
    "Extra Data [1] / No Extra Data [0] : 0\nOther description : two lines: é\n"
)
GOOD = {"0000.png": encode(photo(), ".png"), "0001.png": encode(photo(1), ".png")}


@pytest.fixture(autouse=True)
def _folders(_isolated):
    write_photos("in", NAMES)
    write_photos("pred", NAMES)


def zipped(entries):
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name, data in entries.items():
            if data is not None:
                archive.writestr(name, data)


def test_the_zip_is_flat_with_the_four_line_readme(candle):
    Path("pred/deep").mkdir()
    Path("pred/0001.png").rename("pred/deep/0001.png")
    candle(f"{PACKAGE} --inputs in --description", "two\r\nlines: é")
    with zipfile.ZipFile("a.zip") as archive:
        assert archive.namelist() == [*NAMES, "readme.txt"]
        assert archive.read("readme.txt").decode() == README
    assert candle("check-submission a.zip --inputs in --json").json["ok"]


def test_the_same_images_give_the_same_bytes(candle):
    candle(PACKAGE)
    first = Path("a.zip").read_bytes()
    os.utime("pred/0000.png", (10**9, 10**9))
    candle(PACKAGE)
    assert Path("a.zip").read_bytes() == first


@given(st.text(st.characters(codec="utf-8")), st.floats(1e-9, 1e6))
def test_any_description_and_runtime_stay_readable_by_position(description, runtime):
    text = Readme(runtime, True, False, description).text()
    assert len(text.splitlines()) == 4
    assert float(text.splitlines()[0].split(":")[1]) == pytest.approx(runtime, rel=1e-3)
    assert readme_problems(text.encode()) == []


def test_the_runtime_is_measured_or_stated_and_never_invented(candle, weights):
    error = candle("package-submission pred", code=1).err
    assert all(flag in error for flag in ("--runtime", "--gpu", "--extra-data"))
    seconds = candle("infer in -o out --device cpu --json --weights", weights).json[
        "seconds_per_image"
    ]
    packed = candle("package-submission out --json").json
    assert Path(packed["zip"]) == Path("submissions/out.zip")
    readme = packed["readme"]
    assert readme["runtime"] == pytest.approx(seconds)
    assert (readme["on_cpu"], readme["extra_data"]) == (True, False)
    write_photos("out", ["0002.png"])
    assert "0002.png" in candle("package-submission out", code=1).err


def test_what_can_be_converted_is_converted_and_said(candle):
    shutil.rmtree("pred")
    write_image(Path("pred/deep.png"), convert(photo(), np.uint16))
    picture = PIL.Image.fromarray(photo())
    picture.convert("RGBA").save("pred/alpha.png")
    picture.convert("L").save("pred/grey.png")
    picture.save("pred/lossy.jpg")
    notes = candle(PACKAGE).err
    assert all(word in notes for word in ("16-bit", "alpha", "grey", "JPEG"))
    with zipfile.ZipFile("a.zip") as archive:
        opened = {n: PIL.Image.open(io.BytesIO(archive.read(n))) for n in archive.namelist()[:-1]}
    assert {(image.format, image.mode) for image in opened.values()} == {("PNG", "RGB")}
    np.testing.assert_array_equal(opened["deep.png"], photo())
    np.testing.assert_array_equal(opened["alpha.png"], photo())


def test_every_problem_is_listed_and_nothing_is_written(candle):
    candle(PACKAGE)
    earlier = Path("a.zip").read_bytes()
    write_photos("in", ["0002.png"])
    write_photos("pred", ["0000.png"], (40, 40))
    PIL.Image.new("RGBA", (48, 32)).save("pred/0001.png")
    Path("pred/odd.png").write_text("not a picture")
    error = candle(f"{PACKAGE} --inputs in", code=1).err
    assert all(part in error for part in ("missing: 0002.png", "40×40", "transparent", "odd.png"))
    assert Path("a.zip").read_bytes() == earlier
    assert sorted(os.listdir()) == [".candle-files", "a.zip", "in", "pred"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"0001.png": None, "pred/0001.png": GOOD["0001.png"]}, "no folder"),
        ({"0001.png": None, "1.png": GOOD["0001.png"]}, "pair wrongly"),
        ({"0001.png": None, "0001.PNG": GOOD["0001.png"]}, "end in .png"),
        ({"._0001.png": b"x"}, "hidden"),
        ({"0001.png": encode(photo(), ".jpg")}, "JPEG"),
        ({"0001.png": encode(convert(photo(), np.uint16), ".png")}, "16-bit"),
        ({"0001.png": encode(photo(size=(32, 48)), ".png")}, "32×48"),
        ({"0001.png": GOOD["0001.png"][:-200]}, "cut off"),
        ({"readme.txt": None}, "no readme.txt"),
        ({"readme.txt": "Team: us\n" + README}, "5 lines"),
        ({"readme.txt": README.replace("0.43", "0.43 s")}, "0.43 s"),
        ({"readme.txt": README.replace("0.43", "0,43")}, "0,43"),
        ({"readme.txt": README.replace(": 0\n", ": no\n")}, "not 0 or 1"),
        ({"readme.txt": README.encode("utf-16")}, "UTF-8"),
    ],
)
def test_the_checker_names_what_the_leaderboard_would_reject(candle, change, message):
    zipped(GOOD | {"readme.txt": README} | change)
    assert message in candle("check-submission a.zip --inputs in", code=1).out


def test_a_readme_from_notepad_is_fine(candle):
    zipped(GOOD | {"readme.txt": README.replace("\n", "\r\n").encode("utf-8-sig")})
    assert "is fine" in candle("check-submission a.zip").out


@pytest.mark.parametrize("limit", ["MAX_ZIP_ENTRIES", "MAX_ZIP_BYTES", "MAX_ENTRY_BYTES"])
def test_a_zip_past_a_limit_is_refused_unread(candle, monkeypatch, limit):
    zipped(GOOD)
    monkeypatch.setattr(f"candle_cli.imaging.files.{limit}", 1)
    monkeypatch.delattr(zipfile.ZipFile, "open")
    assert "over the limit" in candle("check-submission a.zip", code=1).err


def test_a_large_zip_gets_a_warning_with_the_known_limits(candle, monkeypatch):
    assert all(
        part in rules.size_warnings(1_200_000_000)[0] for part in ("1200 MB", "300 MB", "1 GB")
    )
    monkeypatch.setattr(rules, "CODALAB_BYTES", 1)
    assert "warning: the zip is" in candle(PACKAGE).err


def test_results_are_picked_and_named_by_the_pairing_rule(candle):
    shutil.rmtree("pred")
    for role in ("in", "gt"):
        write_photos("pred", [f"0000_{role}.png", f"0001_{role}.png"], change=np.zeros_like)
    write_photos("pred", ["0000_out.png", "0001_out.png"])
    assert "0000_out.png as 0000.png" in candle(f"{PACKAGE} --inputs in").err
    with zipfile.ZipFile("a.zip") as archive:
        assert {name: archive.read(name) for name in archive.namelist()[:-1]} == GOOD


def test_a_zip_lacks_no_result_and_holds_one_runs(candle, weights):
    candle("infer in -o both/a --weights", weights)
    candle("infer in/0001.png -o both/b --weights", weights)
    Path("both/a/0001.png").unlink()
    assert "0001.png" in candle("package-submission both/a", code=1).err
    assert "2 runs" in candle("package-submission both --inputs in", code=1).err


def test_a_zip_holds_no_metadata_of_its_images(candle):
    exif, text = PIL.Image.Exif(), PngInfo()
    exif[0x013B] = "Ann Example"
    text.add_text("Author", "Ann Example")
    PIL.Image.fromarray(photo()).save("pred/0000.png", exif=exif, pnginfo=text)
    with Path("pred/0000.png").open("ab") as file:
        file.write(b"Ann Example")
    candle(PACKAGE)
    assert b"Ann Example" not in Path("a.zip").read_bytes()
    with zipfile.ZipFile("a.zip") as archive:
        np.testing.assert_array_equal(PIL.Image.open(archive.open("0000.png")), photo())


def test_extra_data_cannot_be_denied_by_accident(candle, weights):
    replace(Checkpoint.read(weights), training=TrainingRecord(extra_data=True)).write(weights)
    candle("infer in -o pred --overwrite --weights", weights)
    assert "--allow extra-data" in candle(PACKAGE, code=1).err


def test_the_zip_replaces_an_earlier_submission_and_no_other_file(candle):
    write_photos("images", ["a.png"])
    line = "package-submission images --runtime 1 --cpu --no-extra-data -o"
    before = Path(shutil.make_archive("test", "zip", "images")).read_bytes()
    assert "not an earlier output" in candle(f"{line} test.zip", code=1).err
    assert Path("test.zip").read_bytes() == before
    candle(f"{line} mine.zip")
    write_photos("images", ["b.png"])
    assert candle(f"{line} mine.zip --json").json["count"] == 2
