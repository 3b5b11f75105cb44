"""Table 6 of the paper: CANDLE and DenseSR, trained alike, and their blends.

The blend is fitted on the validation split. DenseSR is slow on a CPU, so there is only one seed.
"""

from runs import SEEDS, arguments, candle, scored_pairs, trained, write_table

DENSESR = "model.network={kind='densesr',width=8,blocks=1,window=4,drop_path=0.0,geometry='none'}"


def main(given):
    members = [trained(given, "densesr", SEEDS[0], DENSESR), trained(given, "aligned", SEEDS[0])]
    val, scored = ([run / split for run in members] for split in ("val", given.split))
    fit, equal, fitted = (given.runs / name for name in ("fit", "equal", "fitted"))
    candle("ensemble", *val, "--fit", given.data / "val/gt", "-o", fit)
    candle("ensemble", *scored, "-o", equal)
    candle("ensemble", *scored, "--blend", fit / "blend.json", "-o", fitted)
    rows = {"DenseSR": scored[:1], "CANDLE": scored[1:], "Equal blend": [equal]}
    write_table(given.runs / "ensemble.md", rows | {"Fitted blend": [fitted]}, scored_pairs(given))


if __name__ == "__main__":
    main(arguments(__doc__))
