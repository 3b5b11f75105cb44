"""Table 6 of the paper: CANDLE and DenseSR, trained alike, and their blends.

Each seed's blend is fitted on the validation split.
"""

from collections import defaultdict

from runs import SEEDS, arguments, candle, scored_pairs, trained, write_table

DENSESR = "model.network={kind='densesr',width=8,blocks=1,window=4,drop_path=0.0,geometry='none'}"


def main(given):
    rows = defaultdict(list)
    for seed in SEEDS:
        members = [trained(given, "densesr", seed, DENSESR), trained(given, "aligned", seed)]
        val, scored = ([run / split for run in members] for split in ("val", given.split))
        fit, equal, fitted = (given.runs / f"{name}-{seed}" for name in ("fit", "equal", "fitted"))
        candle("ensemble", *val, "--fit", given.data / "val/gt", "-o", fit)
        candle("ensemble", *scored, "-o", equal)
        candle("ensemble", *scored, "--blend", fit / "blend.json", "-o", fitted)
        titles = ("DenseSR", "CANDLE", "Equal blend", "Fitted blend")
        for title, folder in zip(titles, [*scored, equal, fitted], strict=True):
            rows[title].append(folder)
    write_table(given.runs / "ensemble.md", rows, scored_pairs(given))


if __name__ == "__main__":
    main(arguments(__doc__))
