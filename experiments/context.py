"""Should the encoder see the whole image in training, or only a crop of a quarter of its width?"""

from runs import SEEDS, arguments, scored_pairs, trained, write_table


def main(given):
    rows = {}
    for context in ("crop", "whole"):
        settings = ("stages.0.crop=24", f"data.context={context}")
        rows[context] = [trained(given, context, seed, *settings) / given.split for seed in SEEDS]
    write_table(given.runs / "context.md", rows, scored_pairs(given))


if __name__ == "__main__":
    main(arguments(__doc__))
