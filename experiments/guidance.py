"""Tables 3 and 4 and Figure 5 of the paper, with a small network on the colour miniature.

python experiments/ablation.py MINIATURE RUNS
"""

import sys
from pathlib import Path

import numpy as np
from scoring import print_table, spread
from training_runs import RECIPE, SEEDS, trained

from candle_cli.reports.plots import as_png, new_figure
from candle_cli.storage.files import write_bytes

SHIPPED = "aligned D.O.G. (shipped)"
FOR_EACH_PIXEL = "aligned, layers chosen for each pixel"
# The guidance, whether it is aligned, whether BFACG and SFFB are on, and the paper's PSNR on CL3AN.
ROWS = {
    "no guidance": ("none", False, True, "17.449"),
    SHIPPED: ("dog", True, True, ""),
    "query fusion": ("query", False, True, "20.403"),
    "value fusion": ("value", False, True, "20.475"),
    "input concatenation": ("concat", False, True, "20.682"),
    "D.O.G. by Eq. 3": ("dog", False, True, "21.066"),
    "aligned, without BFACG and SFFB": ("dog", True, False, ""),
    FOR_EACH_PIXEL: ("dog", True, True, ""),
}


def row_folder(runs, name, seed):
    return runs / f"row{list(ROWS).index(name)}-{seed}"


def run_row(data, runs, name, seed):
    guidance, aligned, refined, _ = ROWS[name]
    network = {"guidance": guidance, "aligned": aligned, "bfacg": refined, "sffb": refined}
    settings = [f"model.network.{key}={value}".lower() for key, value in network.items()]
    recipe = RECIPE
    if name == FOR_EACH_PIXEL:
        recipe, settings = RECIPE.with_name("pixel_choice.toml"), []
    history = trained(data, row_folder(runs, name, seed), seed, *settings, recipe=recipe)
    print(f"{name}, seed {seed}: {history[-1]['psnr']:.2f} dB", file=sys.stderr, flush=True)
    return history


def draw_curves(histories, path):
    figure, axes = new_figure(2, 3.6)
    titles = {"psnr": "PSNR (dB)", "colour": "colour error (°)"}
    for axis, (key, title) in zip(axes, titles.items(), strict=True):
        for name, runs in histories.items():
            means = np.mean([[row[key] for row in history] for history in runs], 0)
            axis.plot([row["samples"] for row in runs[0]], means, ".-", label=name)
        axis.set(title=f"Validation {title}", xlabel="samples")
    axes[1].legend(frameon=False, fontsize=7)
    write_bytes(path, as_png(figure))


def main(miniature, runs):
    histories = {name: [] for name in ROWS}
    for seed in SEEDS:
        for name, found in histories.items():
            found.append(run_row(miniature / "color", runs, name, seed))
    draw_curves(histories, runs / "ablation.png")
    digits, rows = {"psnr": 2, "ssim": 3, "colour": 2}, []
    for name, found in histories.items():
        cells = (spread([run[-1][key] for run in found], n) for key, n in digits.items())
        rows.append([name, *cells, ROWS[name][-1]])
    unchanged = (f"{found[0][-1][f'input_{key}']:.{n}f}" for key, n in digits.items())
    header = ["Row", "PSNR", "SSIM", "Colour°", "The paper's PSNR, on CL3AN"]
    print_table(header, [["unchanged inputs", *unchanged, ""], *rows])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
