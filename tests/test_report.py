"""The score report, in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import tinted, write_photos

HOSTILE = "<img src=x onerror=document.title='run'>&amp;.png"
PROBE = """<script>addEventListener("load", () => {
  const column = n => [...document.querySelectorAll("#images tbody tr")].map(
    row => row.cells[n].textContent);
  const found = {title: document.title, names: column(0)};
  const heading = document.querySelectorAll("#images th")[1];
  heading.click(); found.rising = column(1);
  heading.click(); found.falling = column(1);
  const slider = document.querySelector(".compare input");
  slider.value = 20; slider.dispatchEvent(new Event("input"));
  found.clip = getComputedStyle(document.querySelector(".before")).clipPath;
  found.pictures = [...document.images].map(i => i.src.startsWith("data:") && i.naturalWidth > 0);
  found.sides = [...document.querySelector(".side-by-side").children].map(f => f.textContent);
  document.body.textContent = JSON.stringify(found);
});</script>"""
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --user-data-dir=profile --dump-dom"
)


def test_the_page_sorts_slides_and_keeps_names_as_text(candle):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs chromium on PATH")
    names = ["1.png", "2.png", "3.png", HOSTILE]
    write_photos("gt", names)
    write_photos("pred", names, change=tinted)
    write_photos("in", names, change=lambda image: image // 3)
    candle("score pred gt --metrics psnr,ssim --inputs in --against gt --report report.html")
    page = Path("report.html").resolve()
    page.write_bytes(page.read_bytes() + PROBE.encode())

    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    command = [browser, *FLAGS.split(), *(["--no-sandbox"] if is_root else []), page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.S)[1]))
    assert found["title"] == "Scores of pred"
    assert found["names"] == names
    assert found["rising"] == sorted(found["falling"], key=float) == found["falling"][::-1]
    assert "80%" in found["clip"]
    assert len(found["pictures"]) > 20
    assert all(found["pictures"])
    assert found["sides"] == ["Input", "Result", "Other run", "Truth"]
