"""Tables 3 and 4 of the paper: does DINO's guidance help, and in which form?"""

from runs import SEEDS, arguments, scored_pairs, trained, write_table

# For each row: its folder's name, and its settings of model.network.
ROWS = {
    "No guidance": ("none", "guidance=none", "aligned=false"),
    "Query fusion": ("query", "guidance=query", "aligned=false"),
    "Value fusion": ("value", "guidance=value", "aligned=false"),
    "Input concatenation": ("concat", "guidance=concat", "aligned=false"),
    "D.O.G. by Eq. 3": ("dog", "aligned=false"),
    "Aligned D.O.G.": ("aligned",),
    "Aligned, without BFACG and SFFB": ("plain", "bfacg=false", "sffb=false"),
}


def main(given):
    rows = {}
    for title, (name, *network) in ROWS.items():
        settings = [f"model.network.{setting}" for setting in network]
        rows[title] = [trained(given, name, seed, *settings) / given.split for seed in SEEDS]
    write_table(given.runs / "guidance.md", rows, scored_pairs(given))


if __name__ == "__main__":
    main(arguments(__doc__))
