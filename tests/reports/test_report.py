"""The pages of `score`, `evaluate` and `infer`, and their viewer, in a real browser."""

import base64
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from candle_cli.errors import CandleError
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
    assert not browser.get("one('#viewer').open")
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
    assert os.listdir("pred/report.html_files") == ["notes.txt"]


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


def test_the_ranking_opens_the_results_of_folders(candle, browser, weights):
    write_pairs("data/test", scenes=2)
    write_photos("half", ["0_0.png", "1_0.png"], change=lambda image: image // 2)
    shutil.make_archive("half", "zip", "half")
    candle(
        "evaluate tiny.safetensors Half=half.zip --data data/test --metrics psnr --report r.html"
    )
    browser.open("r.html")
    browser.click("#images tbody tr:last-child td")
    assert shown(browser)[1:] == ["Input", "Half"]
    assert browser.texts("#left option") == ["Input", "Half", "Ground truth"]
    assert wait_for_files(browser) == [48, 48]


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
