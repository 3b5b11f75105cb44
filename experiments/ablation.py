"""Tables 3 and 4 and Figure 5 of the paper, with a small network under synthetic light.

python experiments/ablation.py PHOTOS REAL_PAIRS RUNS
"""

import sys
from pathlib import Path

import numpy as np
from scoring import SMALL_RECIPE, print_table, read_pairs, scores, spread

import candle_cli
from candle_cli.reports.plots import as_png, new_figure
from candle_cli.runtime.files import write_bytes
from candle_cli.training.history import validated
from candle_cli.training.state import RunState

SEEDS = (1, 2)
# The guidance, whether BFACG and SFFB are on, and the paper's PSNR on CL3AN.
ROWS = {
    "no guidance": ("none", False, 17.449),
    "query fusion": ("query", True, 20.403),
    "value fusion": ("value", True, 20.475),
    "input concatenation": ("concat", True, 20.682),
    "D.O.G.": ("dog", False, 20.840),
    "D.O.G., BFACG and SFFB": ("dog", True, 21.066),
}


def run_seed(photos, real, runs, seed):
    """For each row: its validations, and its scores on the real pairs."""
    results = {}
    for name, (guidance, refined, _) in ROWS.items():
        folder = runs / f"{guidance}-{refined}-{seed}".lower()
        network = {"guidance": guidance, "bfacg": refined, "sffb": refined}
        settings = [f"model.network.{key}={value}".lower() for key, value in network.items()]
        overrides = [f"seed={seed}", *settings]
        candle_cli.train(photos, folder, SMALL_RECIPE, overrides=overrides, resume=True)
        history = validated(RunState.read(folder)[0].history)
        results[name] = history, scores(candle_cli.load(folder / "last.safetensors"), real)
    return results


def draw_curves(by_seed, path):
    figure, axes = new_figure(2, 3.6)
    for axis, key, title in zip(
        axes, ("psnr", "colour"), ("PSNR (dB)", "colour error (°)"), strict=True
    ):
        for name in ROWS:
            histories = [results[name][0] for results in by_seed]
            means = np.mean([[row[key] for row in history] for history in histories], 0)
            axis.plot([row["samples"] for row in histories[0]], means, ".-", label=name)
        axis.set(title=f"Validation {title}", xlabel="samples")
    axes[0].legend(frameon=False, fontsize=8)
    write_bytes(path, as_png(figure))


def main(photos, real_pairs, runs):
    real = read_pairs(real_pairs)
    by_seed = [run_seed(photos, real, runs, seed) for seed in SEEDS]
    draw_curves(by_seed, runs / "ablation.png")
    rows = []
    for name, (*_, published) in ROWS.items():
        histories, on_real = zip(*(results[name] for results in by_seed), strict=True)
        synthetic = [spread([run[-1][key] for run in histories]) for key in ("psnr", "colour")]
        psnrs, _, colours = np.transpose(on_real)
        rows.append([name, *synthetic, spread(psnrs), spread(colours), published])
    header = ["Synthetic PSNR", "Synthetic colour°", "Real PSNR", "Real colour°", "Paper's PSNR"]
    print_table(["Row", *header], rows)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
