"""The model card's scores: the general models and their equal blend, on each set of pairs.

python experiments/bundled.py OUTPUT PAIRS...

Each of PAIRS has the folders input/ and gt/.
"""

import sys
from pathlib import Path

from runs import candle, write_table

MODELS = ("densesr-small", "candle-small")


def main(output, *sets):
    for pairs in sets:
        results = {name: output / pairs.name / name for name in MODELS}
        for name, folder in results.items():
            candle("infer", pairs / "input", "-o", folder, "--weights", name)
        blend = output / pairs.name / "blend"
        candle("ensemble", *results.values(), "-o", blend)
        rows = {name: [folder] for name, folder in (results | {"Equal blend": blend}).items()}
        write_table(output / f"{pairs.name}.md", rows, pairs)
        # A well-lit photo should keep its colours, so run the default model on the ground truth.
        clean = output / pairs.name / "clean"
        candle("infer", pairs / "gt", "-o", clean)
        candle("score", clean, pairs / "gt", "--metrics", "colour")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
