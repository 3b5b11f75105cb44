"""Writing HTML pages from the templates in this folder. Each page embeds its images."""

import base64
from pathlib import Path
from typing import Any

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image, to_float
from candle_cli.imaging.reading import IMAGE_SUFFIXES
from candle_cli.imaging.writing import encode
from candle_cli.storage.output_file import OutputFile


def claim_page(path: Path, *, overwrite: bool = False) -> OutputFile:
    """Call this before any long work. The page of any command replaces that of another."""
    if path.suffix.lower() in {".zip", *IMAGE_SUFFIXES}:
        raise CandleError(f"cannot write the report to {path}; name a .html file")
    return OutputFile.claim(path, "--report", overwrite=overwrite)


def write_page(page: OutputFile, template: str, **values: Any) -> None:
    import jinja2  # Slow to import.

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("candle_cli.reports", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page.write(pages.get_template(template).render(**values))


def data_url(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def jpeg_url(image: Image, quality: int = 85) -> str:
    return data_url("jpeg", encode(to_float(image), ".jpg", quality=quality))
