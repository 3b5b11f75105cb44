"""`candle figure`."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from matplotlib.figure import Figure
from skimage.metrics import peak_signal_noise_ratio

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.imaging.reading import read_image
from candle_cli.imaging.writing import write_image
from candle_cli.reports.figure_grid import Box, FigureGrid
from candle_cli.storage.records import TrainingRecord
from tests.reports.figures import record_figures
from tests.support import photo, tinted, write_photos

NAMES = [f"{letter}.png" for letter in "abcde"]
SIZE = (120, 80)
FIGURE = "figure Old=old Ours=ours --inputs in"


@pytest.fixture(autouse=True)
def _folders():
    write_photos("gt", NAMES, SIZE)
    write_photos("in", NAMES, SIZE, lambda image: image // 2)
    write_photos("old", [name.replace(".", "_out.") for name in NAMES], SIZE, tinted)
    for seed, (name, offset) in enumerate(zip(NAMES, [3, 0, 9, 2, 5], strict=True)):
        write_image(Path("ours", name), photo(seed, SIZE) + np.uint8(offset))


def test_a_run_folder_is_shown_as_its_results_would_be(candle, weights):
    for seed, psnr in enumerate((30, 10, 20)):
        Path(f"run{seed}").mkdir()
        record = TrainingRecord(validation={"psnr": psnr})
        replace(Checkpoint.read(weights), training=record).write(
            Path(f"run{seed}/best.safetensors")
        )
    shutil.copytree("in", "data/test/input")
    shutil.copytree("gt", "data/test/gt")
    candle("infer in -o made --weights run0")
    ran = candle("figure Old=old Ours=run* --data data --split test -o a.png --json")
    folders = candle("figure Old=old Ours=made --inputs in --gt gt -o b.png --json")
    assert "Ours shows run2" in ran.err
    assert [row["psnr"] for row in ran.json["images"]] == [
        row["psnr"] for row in folders.json["images"]
    ]
    assert np.array_equal(read_image(Path("a.png")), read_image(Path("b.png")))


def test_seeds_without_a_validation_score_have_no_median(candle, weights):
    shutil.copy(weights, "other.safetensors")
    ran = candle("figure Ours=*.safetensors --inputs in -o a.png", code=1)
    assert "name the one run to show" in ran.err


def test_the_figure_shows_each_image_its_box_its_crop_and_its_psnr(candle, monkeypatch):
    figures = record_figures(monkeypatch)
    ran = candle(f"{FIGURE} --gt gt --image c --zoom 60,20,30,10 -o figure.png --json")
    files = [read_image(Path(f)) for f in ("in/c.png", "old/c_out.png", "ours/c.png", "gt/c.png")]
    scores = [peak_signal_noise_ratio(files[-1], image) for image in files[:-1]]
    (row,) = ran.json["images"]
    assert [row["input_psnr"], *row["psnr"].values()] == pytest.approx(scores)
    (page,) = figures[0].axes
    assert [text.get_text() for text in page.texts] == [
        *("Input", "Old", "Ours", "Ground truth"),
        *(f"{score:.2f} dB" for score in scores),
    ]
    columns = zip(files, page.images[::2], page.images[1::2], page.patches[::2], strict=True)
    for image, whole, crop, box in columns:
        assert np.array_equal(whole.get_array(), image)
        assert np.array_equal(crop.get_array(), image[20:30, 60:90])
        left, right, _, top = whole.get_extent()
        marked = [box.get_x() - left, box.get_y() - top, box.get_width(), box.get_height()]
        assert np.multiply(marked, SIZE[0] / (right - left)) == pytest.approx([60, 20, 30, 10])
    with PIL.Image.open("figure.png") as opened:
        assert opened.width / opened.info["dpi"][0] == pytest.approx(6.875, abs=0.01)


def test_the_psnr_is_that_of_score_under_the_same_protocol(candle):
    flags = "--protocol shadow --luma --crop-border 4 --gt-mean --json"
    (row,) = candle(f"{FIGURE} --gt gt --image a -o figure.pdf {flags}").json["images"]
    scored = candle(f"score old gt --metrics psnr {flags}").json["images"][0]
    assert row["psnr"]["Old"] == scored["psnr"]


def test_without_names_it_takes_the_best_median_and_worst_and_says_so(candle):
    out = candle(f"{FIGURE} --gt gt -o figure.pdf").out
    assert "by the PSNR of Ours" in out
    assert re.findall(r"\w.png \(.*\)", out) == ["b.png (best)", "a.png (median)", "c.png (worst)"]
    pdf = Path("figure.pdf").read_bytes()
    assert pdf.startswith(b"%PDF")
    assert b"/Type3" not in pdf


def test_without_ground_truth_it_ranks_by_change_and_shows_no_psnr(candle, monkeypatch):
    figures = record_figures(monkeypatch)
    rows = candle("figure ours --inputs gt -o figure.pdf --json").json["images"]
    assert [(row["name"], row["chosen_as"], row["psnr"]) for row in rows] == [
        ("b.png", "least changed", None),
        ("a.png", "median", None),
        ("c.png", "most changed", None),
    ]
    assert [text.get_text() for text in figures[0].axes[0].texts] == ["Input", "ours"]


@pytest.mark.parametrize(("x", "y"), [(1400, 300), (0, 0), (2080, 580)])
def test_auto_zooms_where_the_methods_differ_even_in_fine_detail(candle, x, y):
    flat = np.full((600, 2100, 3), 100, np.uint8)
    flat[:, 500:700] = 250  # Both methods change the input here, in the same way.
    noisy = flat.copy()
    noisy[y : y + 20, x : x + 20] = np.indices((20, 20, 3))[:2].sum(0) % 2 * 40 + 80
    for folder, image in (("x", np.full_like(flat, 100)), ("flat", flat), ("noisy", noisy)):
        write_image(Path(folder, "0.png"), image)
    (row,) = candle("figure flat noisy --inputs x -o figure.pdf --json").json["images"]
    box = Box(*row["zoom"])
    assert (box.crop(noisy) != box.crop(flat)).all(2).sum() == 400


def test_auto_does_not_favour_the_edges(candle):
    flat = np.full((200, 300, 3), 100, np.uint8)
    spotted = flat.copy()
    spotted[:10, :10], spotted[100:110, 150:160] = 150, 160
    write_image(Path("flat/0.png"), flat)
    write_image(Path("spotted/0.png"), spotted)
    (row,) = candle("figure flat spotted --inputs flat -o figure.pdf --json").json["images"]
    assert Box(*row["zoom"]).crop(spotted).max() == 160


def test_results_of_other_inputs_with_the_same_names_are_refused(candle, weights):
    candle(f"infer in/a.png -o out --weights {weights}")
    candle("figure out --inputs in --image a -o figure.pdf")
    assert "other files" in candle("figure out --inputs gt --image a -o figure.pdf", code=1).err


def test_names_stay_text_and_inside_their_columns(candle, monkeypatch):
    figures = record_figures(monkeypatch)
    names = [
        r"$\frac_$",
        "_a&b%_WWWWWWWWWWWWWWWWW",
        "A name that is much longer than its column",
        "Ωé",
    ]
    candle("figure --inputs in --image a -o figure.png", *(f"{name}=ours" for name in names))
    page = figures[0].axes[0]
    assert {names[0], names[1], names[3]} < {text.get_text() for text in page.texts}
    assert not any(text.get_parse_math() for text in page.texts)
    column = page.images[0].get_window_extent().width
    assert all(text.get_window_extent().width < column for text in page.texts)


def test_a_method_needs_only_the_named_images_and_each_may_have_its_own_box(candle):
    Path("ours/a.png").unlink()
    shutil.make_archive("ours", "zip", "ours")
    line = "figure ours.zip --inputs in --image e.png --image b --zoom 0,0,120,80 --zoom auto"
    rows = candle(f"{line} -o figure.pdf --json").json["images"]
    assert [(row["name"], row["zoom"][2:]) for row in rows] == [
        ("e.png", [120, 80]),
        ("b.png", [30, 20]),
    ]


@pytest.mark.parametrize("name", ["figure.pdf", "figure.png"])
def test_a_figure_replaces_an_earlier_figure_and_no_other_file(candle, name):
    candle(f"{FIGURE} --image a -o {name}")
    first = Path(name).read_bytes()
    candle(f"{FIGURE} --image b -o {name}")
    assert Path(name).read_bytes() != first
    Figure((1, 1)).savefig(name)
    assert "not an earlier output" in candle(f"{FIGURE} -o {name}", code=1).err


def test_a_wide_strip_is_drawn_and_a_tall_one_is_refused(candle):
    write_image(Path("wide/a.png"), np.zeros((2, 60000, 3), np.uint8))
    write_image(Path("tall/a.png"), np.zeros((60000, 2, 3), np.uint8))
    candle("figure wide --inputs wide -o figure.png")
    assert "too tall" in candle("figure tall --inputs tall -o figure.png", code=1).err


def test_a_pdf_of_noise_stays_under_10_mb():
    rng, box = np.random.default_rng(0), Box(0, 0, 600, 400)
    grid = FigureGrid(list("12345678"), [((600, 400), box)] * 5)
    panel = grid.panel(rng.integers(0, 256, (400, 600, 3), np.uint8), box)
    assert 5e6 < len(grid.draw([[panel] * 8] * 5, [[]] * 5, "pdf")) < 10e6


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        *((f"--zoom {box}", 2, "is not a box") for box in ("1,2,3", "0,0,0,5", "0.1,0,5,5", "x")),
        ("--zoom=-1,0,5,5", 2, "is not a box"),
        ("--zoom auto --zoom auto", 2, "once for each --image"),
        ("--zoom 100,0,21,10", 1, "outside b.png, which is 120×80"),
        ("--zoom 0,0,1,80", 1, "taller than wide"),
        ("--image f", 1, "--image f is not in in, which has a.png, b.png"),
        ("Few=few", 1, "few has no result for 4 inputs: b.png"),
        ("Few=few --image b", 1, "few has no result for 1 input: b.png"),
        ("Small=small", 1, "small/a.png is 48×32"),
        ("Gone=gone", 1, "gone does not exist"),
        ("中文=old", 1, "font has no 中"),
        ("Ours=old", 1, "two methods are called Ours"),
        ("--image a " * 13, 1, "at most 16 methods and 12 images"),
        ("-o figure.svg", 1, "name a .pdf or .png file"),
        ("-o few/a.png", 1, "is not an earlier output of candle figure"),
        ("-o ours/figure.png", 1, "choose a folder outside it"),
    ],
)
def test_a_bad_request_gets_a_clear_error_and_changes_no_file(candle, arguments, code, message):
    write_photos("few", NAMES[:1], SIZE)
    write_photos("small", NAMES)
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert message in candle(f"{FIGURE} --gt gt -o figure.pdf {arguments}", code=code).err
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before
