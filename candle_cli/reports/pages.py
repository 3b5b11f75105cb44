"""Writing HTML pages from the templates in this folder. Each page embeds its images."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image, to_float
from candle_cli.imaging.io import IMAGE_SUFFIXES, encode
from candle_cli.storage.files import write_text
from candle_cli.storage.output_file import check_output_file, starts_with

# The pages of earlier releases have no generator tag, so their first style identifies them.
_is_own_page = starts_with(
    rb'(?s)<!doctype html>.*?</title>\n(<meta name="generator" content="candle">'
    rb'|<link rel="icon" href="data:,">\n<style>\n  body { font: 15px/1.5 system-ui)'
)


def check_page_path(path: Path) -> None:
    """Check the path before any long work. A page replaces only an earlier page."""
    if path.suffix.lower() in {".zip", *IMAGE_SUFFIXES}:
        raise CandleError(f"cannot write the report to {path}; name a .html file")
    check_output_file(path, "--report", _is_own_page)


def write_page(path: Path, template: str, **values: Any) -> None:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("candle_cli.reports", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    write_text(path, pages.get_template(template).render(**values))


def data_url(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def jpeg_url(image: Image, quality: int = 85) -> str:
    return data_url("jpeg", encode(to_float(image), ".jpg", quality=quality))
