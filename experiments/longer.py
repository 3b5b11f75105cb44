"""Three experiments of several epochs, with three seeds. They use only what the manual shows.

    python experiments/longer.py DATA RUNS [crops] [guidance] [ensemble]

DATA is SRD, prepared at 112×84. Keep the machine idle for the first two minutes, in which the
script times the training. It can be started again, and then repeats nothing that is done.
"""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import candle_cli

RECIPE = Path(__file__).with_name("longer.toml")
PIXEL_MIX = Path(__file__).parents[1] / "examples/pixel_mix.py"
SEEDS = (1, 2, 3)
CROPS = (1, 3, 12)
STEPS = 432
"""With one crop from each image, this is 12 epochs."""
DENSESR = (
    "model.network={kind='densesr',width=8,blocks=1,window=4,drop_path=0.0,geometry='none'}",
    f"stages.0.steps={2 * STEPS}",
)
SCORING = ("--split", "test", "--metrics", "psnr,ssim,colour", "--overwrite")


def candle(*words):
    subprocess.run([sys.executable, "-m", "candle_cli", *map(str, words)], check=True)


def copy_pairs(split, folder, part=slice(None)):
    """Plain copies. Given prepared data, `evaluate` would score the original files."""
    for role in ("input", "gt"):
        (folder / role).mkdir(parents=True, exist_ok=True)
    for pair in candle_cli.PairedDataset(data, split).pairs[part]:
        shutil.copy(pair.input, folder / "input" / pair.input.name)
        shutil.copy(pair.gt, folder / "gt" / pair.input.name)


def train(name, pairs, *settings):
    """Train one run, unless it is done."""
    done = runs / f"{name}.json"
    if not done.exists():
        outcome = candle_cli.train(pairs, runs / name, RECIPE, overrides=settings, resume=True)
        if not outcome["finished"]:
            sys.exit(f"{name} was stopped")
        done.write_text(json.dumps(outcome))
        print(f"{name}: {outcome['steps']} steps, {outcome['last'].get('psnr')} dB", flush=True)


def trained(name, *settings):
    """The last weights of each seed."""
    for seed in SEEDS:
        train(f"{name}-{seed}", srd, f"seed={seed}", f"stages.0.steps={STEPS}", *settings)
    return [runs / f"{name}-{seed}/last.safetensors" for seed in SEEDS]


def samples_per_second(crops):
    """The speed without the token cache. In 48 steps, each of 96 images can give 12 crops."""
    copy_pairs("train", runs / "timed", slice(0, 96 * 26, 26))
    settings = ("stages.0.steps=48", "data.token_cache=0", "data.validation_share=0")
    train(f"speed-{crops}", runs / "timed", f"data.crops_per_image={crops}", *settings)
    with (runs / f"speed-{crops}/metrics.csv").open(encoding="utf-8-sig") as file:
        return float(list(csv.DictReader(file))[-1]["samples_per_second"])


def write_table(name, rows):
    labelled = [f"{title}={path}" for title, paths in rows.items() for path in paths]
    table = ("--table", runs / f"{name}.md", "--code", PIXEL_MIX)
    candle("evaluate", *labelled, "--data", srd, *SCORING, *table)


def steps_in_equal_time(crops):
    return round(STEPS * samples_per_second(crops) / samples_per_second(1))


def trained_with_crops(crops):
    settings = (f"data.crops_per_image={crops}", f"stages.0.steps={steps_in_equal_time(crops)}")
    return trained(f"crops{crops}", *settings)


def crops():
    """Each row gets the steps that fit into the time of the first."""
    titles = {count: f"{count} per image, {steps_in_equal_time(count)} steps" for count in CROPS}
    write_table("crops", {title: trained_with_crops(count) for count, title in titles.items()})


def guidance():
    mixed = trained("pixel-mix", f"model.network.guidance={PIXEL_MIX}:PixelMix")
    write_table("guidance", {"Aligned D.O.G.": trained("crops1"), "A mix for each pixel": mixed})


def ensemble():
    """Table 6 of the paper. The blend of each seed is fitted on the validation split.

    Of the runs of `crops`, those with three are the nearest to DenseSR in validation.
    """
    members = {"DenseSR": trained("densesr", *DENSESR), "CANDLE": trained_with_crops(3)}
    rows = {title: [] for title in (*members, "Equal blend", "Fitted blend")}
    for seed, *weights in zip(SEEDS, *members.values(), strict=True):
        folder = runs / f"ensemble-{seed}"
        val, test = ([folder / split / title for title in members] for split in ("val", "test"))
        for file, *outputs in zip(weights, val, test, strict=True):
            for output in outputs:
                candle("infer", srd / output.parent.name / "input", "-o", output, "--weights", file)
        candle("ensemble", *val, "--fit", srd / "val/gt", "-o", folder / "fit")
        candle("ensemble", *test, "-o", folder / "equal")
        candle("ensemble", *test, "--blend", folder / "fit/blend.json", "-o", folder / "fitted")
        for title, results in zip(rows, (*test, folder / "equal", folder / "fitted"), strict=True):
            rows[title].append(results)
    write_table("ensemble", rows)


if __name__ == "__main__":
    data, runs = map(Path, sys.argv[1:3])
    srd = runs / "srd"
    copy_pairs("train", srd / "train", slice(0, None, 3))
    copy_pairs("val", srd / "val")
    copy_pairs("test", srd / "test")
    for experiment in (crops, guidance, ensemble):
        if experiment.__name__ in (sys.argv[3:] or [experiment.__name__]):
            experiment()
