"""The score report and the before-and-after page, in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from candle_cli.errors import CandleError
from candle_cli.imaging.io import write_image
from candle_cli.reports.gallery import BeforeAfter, write_gallery
from candle_cli.reports.pages import check_page_path
from tests.reports.figures import record_figures
from tests.support import photo, tinted, write_photos

MARKUP = "<img src=x onerror=document.title='run'>&amp;#%41.png"
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --user-data-dir=profile --window-size=1280,800 "
    "--virtual-time-budget=20000 --dump-dom"
)
PROBE = """<script>addEventListener("load", async () => {
  const all = selector => [...document.querySelectorAll(selector)];
  const one = selector => all(selector)[0];
  const texts = selector => all(selector).map(element => element.textContent);
  const set = (selector, value, event) => {
    one(selector).value = value; one(selector).dispatchEvent(new Event(event));
  };
  const found = {};
  %s
  found.title = document.title;
  document.body.textContent = JSON.stringify(found);
});</script>"""


def in_browser(name, script):
    """What `script` puts into `found`."""
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs chromium on PATH")
    page = Path(name).resolve()
    page.write_bytes(page.read_bytes() + (PROBE % script).encode())
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    command = [browser, *FLAGS.split(), *(["--no-sandbox"] if is_root else []), page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.S)[1]))


@pytest.mark.usefixtures("offline")
def test_the_report_opens_with_images_and_judges_each_other_run(candle):
    names = ["1.png", "2.png", "3.png", "4.png", MARKUP]
    write_photos("gt", names)
    for seed, (name, offset) in enumerate(zip(names, [3, 1, 9, 2, 5], strict=True)):
        write_image(Path("pred", name), photo(seed) + np.uint8(offset))
    write_photos("poor", names, change=tinted)
    write_photos("in", names, change=lambda image: image // 3)
    candle("score pred gt --inputs in --against poor --against gt --report report.html")
    found = in_browser(
        "report.html",
        """
        const column = n => texts(`#images tbody td:nth-child(${n})`);
        found.names = column(1);
        all("#images th")[1].click(); found.rising = column(2);
        all("#images th")[1].click(); found.falling = column(2);
        set(".compare input", 20, "input");
        found.clip = getComputedStyle(one(".before")).clipPath;
        found.images = all("img").map(i => i.src.startsWith("data:") && i.naturalWidth > 0);
        found.featured = texts("#featured h3");
        found.seen = one("#featured").getBoundingClientRect().bottom < innerHeight;
        found.sides = texts("#featured .case:first-child figcaption");
        found.verdicts = all(".differences tr:has(td)").map(
          row => [0, 1, 4, 5].map(n => row.cells[n].textContent));
        found.shown = document.body.innerText;
        one("#summary a").click(); found.asked = document.body.innerText;
        """,
    )
    assert found["title"] == "Scores of pred"
    assert found["names"] == names
    assert found["rising"] == sorted(found["falling"], key=float) == found["falling"][::-1]
    assert "80%" in found["clip"]
    assert len(found["images"]) > 20
    assert all(found["images"])
    assert found["featured"] == ["Best: 2.png", "Typical: 1.png", "Worst: 3.png"]
    assert found["seen"]
    assert found["sides"] == ["Result", "Other run 1", "Other run 2", "Ground truth", "Error"]
    assert found["verdicts"][0] == ["PSNR", "better", "5", "0"]
    assert found["verdicts"][-1] == ["SSIM", "worse", "0", "5"]
    assert "No LPIPS" not in found["shown"]
    assert "No LPIPS" in found["asked"]


def test_a_lower_error_is_called_better(candle):
    names = ["1.png", "2.png", "3.png"]
    write_photos("gt", names)
    write_photos("poor", names, change=tinted)
    candle("score gt gt --metrics colour --against poor --report report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    assert re.search(r'class="better">better</td>.*?<td>3</td><td>0</td>', page, re.S)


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


def test_the_gallery_of_750_finds_sorts_and_opens_the_files():
    write_photos("in", ["a.png", MARKUP], (600, 400))
    write_photos("out", ["a.png"], (600, 400), tinted)
    write_image(Path("out", MARKUP), np.zeros((400, 600, 3), np.uint8))
    small = write_photos("small", ["a.png"]) / "a.png"
    items = [BeforeAfter(f"{n}.png", small, small) for n in range(747)]
    items += [BeforeAfter(n, Path("in", n), Path("out", n)) for n in ("a.png", MARKUP)]
    items += [BeforeAfter("lost.png", Path("gone.png"), small, ["<b>a note"])]
    write_gallery(Path("pages/look.html"), items, "<i>out")
    Path("out/a.png").unlink()
    found = in_browser(
        "pages/look.html",
        """
        const listed = () => texts(".card:not([hidden]) b");
        const look = async () => {
          while (one("#source").textContent.startsWith("Loading")) await new Promise(
            done => setTimeout(done, 10));
          const sources = all("#stage img").map(i => i.src.slice(0, 4));
          return [one("#caption b").textContent, one("#source").textContent, ...sources];
        };
        found.count = listed().length;
        set("#find", "74", "input"); found.searched = listed();
        set("#find", "", "input");
        set("#order", "change -1", "change"); found.changed = listed().slice(0, 2);
        one(".card button").click(); found.first = await look();
        one("#native").click(); found.width = one("#stage img").width;
        one("dialog").dispatchEvent(new KeyboardEvent("keydown", {key: "ArrowRight"}));
        found.second = await look();
        found.notes = texts(".card .note");
        """,
    )
    assert (found["title"], found["count"]) == ("<i>out", 750)
    assert found["searched"][:3] == ["74.png", "174.png", "274.png"]
    assert found["changed"] == [MARKUP, "a.png"]
    assert (found["first"], found["width"]) == ([MARKUP, "600×400", "file", "file"], 600)
    assert found["second"][0] == "a.png"
    assert found["second"][1].startswith("Thumbnails")
    assert found["second"][2:] == ["data", "data"]
    assert found["notes"][0] == "<b>a note"
    assert "gone.png" in found["notes"][1]


def test_a_page_never_replaces_an_image():
    with pytest.raises(CandleError, match=r"\.html"):
        check_page_path(Path("a.png"))
