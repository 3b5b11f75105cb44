"""How long `candle infer` takes for one small photo, beside the imports that it cannot avoid."""

from statistics import median

from harness import parser, report, run_candle, run_python, scratch
from PIL import Image
from skimage.data import coffee

ROUNDS = 5
# As in the `candle` command, so that neither side pays for garbage collection.
QUIET = "import gc; gc.set_threshold(10_000, 100); import {}; gc.freeze()"


def measure():
    Image.fromarray(coffee()).save("photo.jpg")
    commands = {
        "import torch": lambda: run_python("-c", "import torch"),
        "import timm": lambda: run_python("-c", "import timm"),
        "import timm, with little garbage collection": lambda: run_python(
            "-c", QUIET.format("timm")
        ),
        "candle infer": lambda: run_candle("infer photo.jpg -o fixed.jpg --overwrite"),
    }
    # The commands take turns, so a slow minute affects them all.
    rounds = [{name: run().seconds for name, run in commands.items()} for _ in range(ROUNDS)]
    seconds = {name: median(each[name] for each in rounds) for name in commands}
    return {
        name: {"seconds": value, "times torch": value / seconds["import torch"]}
        for name, value in seconds.items()
    }


if __name__ == "__main__":
    given = parser(__doc__).parse_args()
    with scratch():
        report(measure(), given.json)
