"""Writing HTML pages from the templates in this folder. Each page embeds its images."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image, to_float
from candle_cli.imaging.io import encode
from candle_cli.storage.files import make_output_folder, write_text


def check_page_path(path: Path) -> None:
    """Check the path before any long work, so that a page never replaces another kind of file."""
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm"):
        raise CandleError(f"cannot write the report to {path}; name a .html file")
    make_output_folder(path.parent)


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
