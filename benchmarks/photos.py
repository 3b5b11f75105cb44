"""What a further photo costs in `candle infer`, with each choice, and in another tree of candle."""

import os
from pathlib import Path
from unittest import mock

from harness import parser, repeat_file, report, run_candle, scratch

from candle_cli.imaging.profiles import adobe_rgb
from candle_cli.imaging.reading import read_photo
from candle_cli.imaging.writing import write_image

COUNT, SKIPPED = 14, 2
CHOICES = "--strength 0.7 --keep shadows --keep white-balance"


def cost(photo, flags=""):
    """The time comes from when each result was written, so the start-up is no part of it."""
    with scratch():
        run = run_candle(f"infer {repeat_file(photo, 'in', COUNT)} -o out {flags}")
        times = sorted(path.stat().st_mtime for path in Path("out").glob("0*"))[SKIPPED - 1 :]
    return {"seconds": (times[-1] - times[0]) / (COUNT - SKIPPED), "gigabytes": run.gigabytes}


if __name__ == "__main__":
    arguments = parser(__doc__, "photo")
    arguments.add_argument("--against", metavar="TREE", help="a checkout of an earlier release")
    chosen = arguments.parse_args()
    figures = {"default": cost(chosen.photo), CHOICES: cost(chosen.photo, CHOICES)}
    figures["--format jpg"] = cost(chosen.photo, "--format jpg")
    if chosen.against:
        with mock.patch.dict(os.environ, PYTHONPATH=os.path.abspath(chosen.against)):
            figures["earlier"] = cost(chosen.photo)
            figures["earlier, --format jpg"] = cost(chosen.photo, "--format jpg")
    with scratch():
        write_image(
            wide := Path("wide.jpg").absolute(), read_photo(chosen.photo).in_profile(adobe_rgb())
        )
        figures["in Adobe RGB"] = cost(wide)
    report(figures, chosen.json)
