"""The pages of `score`, `evaluate` and `infer`, and their viewer, in a real browser."""

import base64
import os
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.errors import CandleError
from candle_cli.imaging.reading import decode, read_image
from candle_cli.imaging.writing import write_image
from candle_cli.reports import viewer
from candle_cli.reports.gallery import BeforeAfter, write_gallery
from candle_cli.reports.pages import claim_page
from tests.reports.browser import open_browser
from tests.reports.figures import record_figures
from tests.support import photo, tinted, write_pairs, write_photos

MARKUP = "<!--<script><img src=x onerror=document.title='run'>&amp;#%41 é中?\".png"
RED, GREEN, BLUE = (40, 0, 0), (0, 50, 0), (0, 0, 60)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with open_browser(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture
def no_file_is_embedded(monkeypatch):
    """Small images are then treated as large ones are."""
    monkeypatch.setattr(viewer, "_EMBEDDED_BYTES", 0)
    monkeypatch.setattr(viewer, "_MAX_SIDE", 24)


def shown(browser):
    """The name of the viewer's image, and the labels of its left and right sides."""
    return browser.texts("#caption b, #labels b")


def wait_for_files(browser):
    """The pixel widths of the two sides, once neither is a preview."""
    browser.get("until(() => !one('#labels').textContent.includes('(preview)'))")
    browser.get("Promise.all(all('#pair img').map(image => image.decode()))")
    return browser.get("all('#pair img').map(image => image.naturalWidth)")


def wait_until_closed(browser):
    browser.get("until(() => !one('#viewer').open && !history.state).then(frame)")


def colours_at(browser, *fractions):
    """What the screen shows at these fractions of the visible image's width."""
    box, screen = browser.box("#stage"), browser.screenshot()
    row = screen[round(box["y"] + box["height"] / 4)]
    return [tuple(row[round(box["x"] + x * box["width"])].tolist()) for x in fractions]


def test_the_viewer_compares_any_two_versions_by_mouse_and_keyboard(candle, browser):
    for folder, colour in (("in", RED), ("out", GREEN), ("gt", BLUE)):
        for name in ("a.png", "b.png"):
            write_image(Path(folder, name), np.full((900, 1400, 3), colour, np.uint8))
    candle("score ours=out gt --inputs in --metrics psnr --report report.html")
    browser.open("report.html", 700, 600)
    browser.click("#images tbody tr:last-child td")
    assert shown(browser) == ["b.png", "Input", "ours"]
    assert browser.box("#viewer")["width"] == 700
    assert colours_at(browser, 0.4, 0.6) == [RED, GREEN]
    browser.click("#pair", drag=(0.3 * browser.box("#stage")["width"], 0))
    assert colours_at(browser, 0.75, 0.85) == [RED, GREEN]
    browser.press(*["ArrowLeft"] * 10, shift=True)
    browser.press("l", "r", "ArrowRight")
    assert shown(browser) == ["a.png", "ours", "Ground truth"]
    assert colours_at(browser, 0.25, 0.35) == [GREEN, BLUE]

    browser.press("z")
    assert browser.box("#pair")["width"] == 1400
    start = browser.box("#pair")
    browser.press("ArrowRight", "ArrowDown")
    browser.click("#stage", drag=(30, 20))
    moved = browser.box("#pair")
    assert (moved["x"] - start["x"], moved["y"] - start["y"]) == (30 - 100, 20 - 100)
    assert shown(browser)[0] == "a.png"
    assert colours_at(browser, 0.25, 0.35) == [GREEN, BLUE]  # The line has stayed in the window.
    browser.click("#line", drag=(200, 0))
    assert colours_at(browser, 0.55, 0.65) == [GREEN, BLUE]
    browser.click("#stage", count=2)
    assert browser.box("#pair")["width"] < 700

    browser.press("d")
    assert colours_at(browser, 0.9) == [(0, 4 * 50, 4 * 60)]
    browser.press("Escape")
    wait_until_closed(browser)
    browser.get("one('#images tbody button').focus()")
    browser.press("Enter")
    assert browser.get("one('#viewer').open")
    assert shown(browser) == ["a.png", "Input", "ours"]


@pytest.mark.usefixtures("offline")
def test_the_score_page_names_and_judges_each_run(candle, browser):
    names = ["1.png", "2.png", "3.png", "4.png", "5.png", MARKUP]
    write_photos("gt", names)
    for seed, (name, offset) in enumerate(zip(names, [3, 1, 9, 2, 5, 4], strict=True)):
        write_image(Path("pred", name), photo(seed) + np.uint8(offset))
    write_photos("poor", names, change=tinted)
    write_photos("in", names, change=lambda image: image + np.uint8(6))
    candle("score pred gt --inputs in --against <b>$x$=poor --against gt --report report.html")
    browser.open("report.html")
    assert browser.get("document.title") == "Scores of pred"
    assert browser.texts("#images .name") == names
    assert browser.texts("#featured h3") == ["Best 2.png", f"Median {MARKUP}", "Worst 3.png"]
    assert browser.box("#featured")["bottom"] < 800
    assert browser.get("all('#featured img, #histograms img').every(i => i.naturalWidth > 0)")
    assert browser.texts("#left option") == ["Input", "pred", "<b>$x$", "gt", "Ground truth"]
    cells = np.reshape(browser.texts("[id^=difference-] td"), (3, 2, 6))[:, 0, [0, 3, 4, 5]]
    assert cells[0].tolist() == ["PSNR", "better", "6", "0"]
    assert cells[1, 2:].tolist() == ["0", "6"]
    assert cells[2, 2:].tolist() == ["5", "1"]
    assert browser.texts(".warning a") == ["1 of the 6 images"]
    assert browser.texts("#images tr:has(.worse) .name") == ["3.png"]

    browser.click("#images tbody tr:last-child td:nth-child(3)")
    assert shown(browser) == [MARKUP, "Input", "<b>$x$"]
    assert browser.texts("#right-label small")[0].startswith(
        "PSNR " + browser.texts("#images tbody tr:last-child td:nth-child(3)")[0]
    )
    browser.click("#viewer form button")
    wait_until_closed(browser)
    assert "No LPIPS" not in browser.get("document.body.innerText")
    browser.click("#omitted summary")
    assert "No LPIPS" in browser.get("document.body.innerText")


@pytest.mark.usefixtures("offline")
def test_300_images_with_infinite_and_missing_scores_in_a_narrow_window(candle, browser):
    names = [f"{n}.png" for n in range(299)] + ["long" * 40 + ".png"]
    write_photos("gt", names, (12, 12))
    write_photos("pred", names, (12, 12), tinted)
    shutil.copy("gt/7.png", "pred/7.png")
    for folder, level in (("gt", 100), ("pred", 0)):  # This image is too small for SSIM.
        write_image(Path(folder, "0.png"), np.full((4, 4, 3), level, np.uint8))
    candle("score pred gt --report report.html")
    browser.open("report.html", 360, 640)
    assert browser.get("document.documentElement.scrollWidth") <= 360
    for column, top in ((2, "0.png"), (2, "7.png"), (3, None), (3, "7.png")):
        browser.click(f"#images th:nth-child({column})")
        cells = browser.texts(f"#images td:nth-child({column})")
        values = [float(cell) for cell in cells if cell != "-"]
        assert values in (sorted(values), sorted(values, reverse=True))
        assert (cells[-1] == "-") == (column == 3)
        assert top in (None, browser.texts("#images .name")[0])
    browser.click("#images tbody td")
    assert browser.texts("#right-label small") == ["PSNR inf · SSIM 1.0000"]
    browser.press("p")  # The last row comes before the first.
    assert browser.texts("#caption span") == ["4×4 · 300 of 300"]
    assert browser.get("one('#viewer').scrollWidth") <= 360
    assert browser.box("#stage")["width"] > 300


@pytest.mark.usefixtures("no_file_is_embedded")
def test_zips_and_tiffs_open_at_native_size_and_a_moved_page_shows_previews(candle, browser):
    write_photos("gt", ["a.tif", "b.tif"])
    write_photos("pred", ["a.png", "b.png"], change=tinted)
    shutil.make_archive("pred", "zip", "pred")
    ran = candle("score pred.zip gt --metrics psnr --report pred/report.html")
    assert "copied 4 images to pred/report.html_files" in ran.err
    browser.open("pred/report.html")
    browser.click("#images tbody td")
    assert wait_for_files(browser) == [48, 48]

    shutil.copy("pred/report.html", "moved.html")
    browser.open("moved.html")
    browser.click("#images tbody td")
    browser.get("until(() => one('#status').textContent.includes('cannot find'))")
    assert shown(browser) == ["a.png", "Ground truth (preview)", "pred.zip (preview)"]
    assert browser.get("all('#pair img').map(image => image.naturalWidth)") == [24, 24]

    # The copies are not taken for results, and a new page removes those that it does not need.
    Path("pred/report.html_files/notes.txt").write_text("mine")
    assert (
        candle("score pred pred --metrics psnr --report pred/report.html --json").json["count"] == 2
    )
    kept = {path.name for path in Path("pred/report.html_files").iterdir()}
    assert len(kept) == 3  # The two results.
    assert "notes.txt" in kept


@pytest.mark.usefixtures("no_file_is_embedded")
def test_the_gallery_of_750_finds_sorts_and_opens_the_files(browser):
    odd = os.fsdecode(b"caf\xe9.png") if sys.platform == "linux" else "a.png"
    write_photos("in", [odd, MARKUP], (600, 400))
    write_photos("out", [odd], (600, 400), tinted)
    write_image(Path("out", MARKUP), np.zeros((400, 600, 3), np.uint8))
    small = write_photos("small", ["a.png"]) / "a.png"
    items = [BeforeAfter(f"{n}.png", small, small) for n in range(747)]
    items += [BeforeAfter(n, Path("in", n), Path("out", n)) for n in (odd, MARKUP)]
    items += [BeforeAfter("lost.png", Path("gone.png"), small, ["<b>a note"])]
    write_gallery(claim_page(Path("pages/look.html")), items, "<i>out")
    browser.open("pages/look.html")
    listed = ".card:not([hidden]) b"
    assert (browser.get("document.title"), len(browser.texts(listed))) == ("<i>out", 750)
    assert browser.texts(".card .note") == ["<b>a note", "cannot read gone.png"]
    assert browser.texts("dt") == ["change", "cast", "clipped"]

    browser.get("one('#order').focus()")
    browser.press("m")  # Most changed.
    assert browser.texts(".card figcaption span")[0].endswith("cast 0% · clipped 100%")
    browser.click(".card button")
    assert (wait_for_files(browser), shown(browser)[0]) == ([600, 600], MARKUP)
    browser.press("n")
    assert wait_for_files(browser) == [600, 600]

    browser.open("small/a.png")
    browser.back()
    first = {"image 1": "0.png", "change -1": MARKUP}[browser.get("one('#order').value")]
    assert browser.texts(listed)[0] == first
    browser.click("#find")
    browser.press("4", "4", "4")
    assert browser.texts(listed) == ["444.png"]


def test_the_ranking_opens_checkpoints_and_folders_and_names_what_failed(candle, browser, weights):
    write_pairs("data/test", scenes=3, each=2)
    for scene, level in enumerate((2, 9, 4)):
        for light in range(2):
            write_image(Path(f"half/{scene}_{light}.png"), photo(scene) + np.uint8(level + light))
    shutil.make_archive("half", "zip", "half")
    broken = Checkpoint.read(weights)
    nans = {key: value * torch.nan for key, value in broken.weights.items()}
    replace(broken, weights=nans).write(Path("nan.safetensors"))
    rows = "Tiny=tiny.safetensors Half=half.zip Lost=nan.safetensors"
    candle(
        f"evaluate {rows} --against Tiny --data data/test --metrics psnr --report r.html", code=1
    )
    browser.open("r.html")
    assert any(text.startswith("Lost failed") for text in browser.texts(".warning"))
    assert browser.texts("#against td:first-child") == ["Half"]
    assert browser.texts("#left option") == ["Input", "Half", "Tiny", "Ground truth"]
    assert browser.texts("#scenes tbody button") == ["1", "2", "0"]
    browser.click("#scenes tbody td")
    assert shown(browser) == ["input/1_1.png", "Input", "Half"]

    browser.press("r")
    candle("infer data/test/input -o made --weights tiny.safetensors")
    data = base64.b64decode(browser.get("one('#right-image').src").partition(",")[2])
    assert np.array_equal(decode(data, "page"), read_image(Path("made/1_1.png")))


def test_a_24_mp_result_opens_at_native_size_as_it_was_scored(candle, browser, no_file_is_embedded):
    for folder, colour in (("out", GREEN), ("gt", BLUE)):
        write_image(Path(folder, "a.png"), np.full((4000, 6000, 3), colour, np.uint8))
    candle("score out gt --metrics psnr --report report.html")
    write_image(Path("out/a.png"), np.full((40, 60, 3), RED, np.uint8))
    browser.open("report.html")
    browser.click("#images tbody td")
    assert wait_for_files(browser) == [6000, 6000]
    browser.press("z")
    assert browser.box("#pair")["width"] == 6000
    assert colours_at(browser, 0.4, 0.6) == [BLUE, GREEN]


@pytest.fixture
def long_page(candle, browser):
    """58 images and a table that is wider than the window."""
    names = [f"a scene with a long name {n}.png" for n in range(58)]
    write_photos("gt", names)
    for folder, green in (("first method", 0.9), ("second method", 0.8), ("inputs", 0.5)):
        write_photos(folder, names, change=lambda image, g=green: tinted(image, (1, g, 1)))
    options = "--inputs inputs --metrics psnr,ssim,colour --report page.html --against"
    candle("score", "first method", "gt", *options.split(), "second method")
    browser.open("page.html", 800, 700)


@pytest.mark.usefixtures("long_page")
def test_the_viewer_opens_fresh_and_closes_on_the_image_last_seen(browser):
    browser.click("#images tbody td")
    browser.press(*["ArrowLeft"] * 10, shift=True)
    browser.press("z", "ArrowLeft")  # The image fits, so the key does not have to scroll.
    assert browser.texts("#caption span")[0].endswith("58 of 58")
    browser.get("history.back()")
    wait_until_closed(browser)
    last = browser.box("#images tbody tr:last-child")
    assert 0 < last["top"] < last["bottom"] <= 700

    browser.click("#featured [data-difference]")
    assert browser.get("[one('#split').value, one('#native').checked]") == ["50", False]
    thumbnail = browser.get("one('#featured [data-difference] img').src").partition(",")[2]
    expected = decode(base64.b64decode(thumbnail), "page").mean((0, 1))
    seen = colours_at(browser, *np.linspace(0.02, 0.98, 30))
    assert np.mean(seen, 0) == pytest.approx(expected, abs=15)


@pytest.mark.usefixtures("long_page")
def test_the_table_shows_whole_numbers_sorts_from_the_top_finds_and_prints(browser):
    frame = "one('#images').parentElement"
    for scrolled in (0, 130):
        browser.get(f"{frame}.scrollTo({scrolled}, 500); frame().then(frame)")
        assert browser.get(f"{frame}.scrollLeft") == scrolled
        right = browser.get(f"{frame}.getBoundingClientRect().right")
        name, *numbers = browser.get(
            "all('#images tbody tr:first-child td:not(.cut)').map(cell => "
            "cell.getBoundingClientRect().toJSON())"
        )
        assert name["left"] >= 0
        assert numbers
        assert all(name["right"] - 8 <= n["left"] and n["right"] <= right + 8 for n in numbers)
    browser.get("one('#images th:nth-child(2)').click()")
    assert browser.get(f"{frame}.scrollTop") == 0

    browser.click("#find")
    browser.press(*" name 57 ")
    assert browser.texts("#count") == ["Images: 1 of 58"]
    browser.press("x")
    assert browser.texts("#count") == ["No image has such a name."]

    browser.open("page.html", 800, 700)
    with browser.as_printed():
        assert browser.get(f"{frame}.scrollHeight - {frame}.clientHeight") == 0


@pytest.mark.parametrize("embedded_bytes", [0, 10**6])
def test_a_page_and_its_copies_hold_no_tags_of_the_photos(candle, monkeypatch, embedded_bytes):
    monkeypatch.setattr(viewer, "_EMBEDDED_BYTES", embedded_bytes)
    tags = PIL.Image.Exif()
    tags[PIL.ExifTags.Base.Artist] = "Kim Private"
    Path("gt").mkdir()
    PIL.Image.fromarray(photo()).save("gt/a.jpg", exif=tags)
    shutil.make_archive("pred", "zip", "gt")
    candle("score pred.zip gt --metrics psnr --report page.html")
    embedded = re.findall(r"base64,([\w+/=]+)", Path("page.html").read_text())
    files = [*map(base64.b64decode, embedded), *map(Path.read_bytes, Path().glob("*_files/*"))]
    assert len(files) >= 2
    assert not any(b"Kim Private" in data for data in files)


def test_a_page_stays_small_however_many_images_it_has(monkeypatch):
    monkeypatch.setattr(viewer, "_EMBEDDED_BYTES", 400_000)
    monkeypatch.setattr(viewer, "_PREVIEW_SCALE", 1200)
    sizes = []
    for count in (8, 64):
        folder = write_photos(str(count), [f"{n}.bmp" for n in range(count)], (400, 400))
        write_gallery(
            claim_page(Path("page.html")), [BeforeAfter("", p, p) for p in folder.iterdir()], ""
        )
        sizes.append(Path("page.html").stat().st_size)
    assert sizes[1] < 1.5 * sizes[0]


def test_results_that_are_worse_than_their_inputs_are_called_so(candle):
    names = ["1.png", "2.png", "3.png"]
    write_photos("gt", names)
    write_photos("poor", names, change=tinted)
    candle("score poor gt --metrics colour,psnr --inputs gt --report report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    assert "worse than the unchanged inputs in PSNR, Colour°." in page
    assert "3 of the 3 images" in page
    assert "Too few scenes (3 of the 6 needed)" in page
    assert re.search(r"Colour°</td>.*?unknown</td><td>0</td><td>3</td>", page, re.S)


def test_the_page_states_the_options_and_scores_the_regions(candle):
    write_photos("gt", ["1.png", "2.png"])
    write_photos("pred", ["1.png", "2.png"], change=tinted)
    write_photos(
        "masks", ["1.png"], change=lambda image: np.where(image[..., :1] > 99, 255, 0 * image)
    )
    write_photos("masks", ["2.png"], change=np.zeros_like)  # This image has no shadow.
    line = "score pred gt --metrics psnr --masks masks --gt-mean --report report.html --json"
    shadow = candle(line).json["mean"]["shadow/psnr"]
    page = Path("report.html").read_text(encoding="utf-8")
    assert re.search("GT-mean.*masks from masks", page)
    assert f"  shadow</td><td>{shadow:.3f}</td>" in page


def test_the_histogram_counts_every_image_of_every_run(candle, monkeypatch):
    figures = record_figures(monkeypatch)
    names = ["1.png", "2.png", "3.png"]
    write_photos("gt", names)
    write_photos("pred", names, change=tinted)
    write_photos("in", names, change=lambda image: image // 9)
    scores = candle("score pred gt --metrics psnr --inputs in --report report.html --json").json
    (axis,) = figures[0].axes
    assert axis.get_xlabel() == "PSNR"
    for bars, run in zip(axis.containers, (scores["inputs"], scores), strict=True):
        counts = [bar.get_height() for bar in bars]
        assert sum(counts) == 3
        mean = np.average([bar.get_center()[0] for bar in bars], weights=counts)
        assert mean == pytest.approx(run["mean"]["psnr"], abs=bars[0].get_width() / 2 + 1e-5)


def test_a_page_replaces_an_unedited_page_and_no_other_file():
    page = Path("page.html")
    write_gallery(claim_page(page), [], "first")
    write_gallery(claim_page(page), [], "second")
    page.write_text(page.read_text().replace("second", "mine"))
    with pytest.raises(CandleError, match="not an earlier output"):
        claim_page(page)
    with pytest.raises(CandleError, match=r"\.html"):
        claim_page(Path("a.png"))
