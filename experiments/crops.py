"""Does it cost quality to take several crops from each encoded image?"""

from runs import SEEDS, arguments, scored_pairs, trained, write_table

ROWS = {"Four crops": ("aligned",), "One crop": ("one-crop", "data.crops_per_image=1")}


def main(given):
    rows = {
        title: [trained(given, name, seed, *settings) / given.split for seed in SEEDS]
        for title, (name, *settings) in ROWS.items()
    }
    write_table(given.runs / "crops.md", rows, scored_pairs(given))


if __name__ == "__main__":
    main(arguments(__doc__))
