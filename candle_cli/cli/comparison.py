"""A comparison in the terminal, for `score` and `evaluate`."""

from typing import TYPE_CHECKING

from candle_cli.cli.console import print_table

if TYPE_CHECKING:
    from candle_cli.scoring.comparison import Comparison

_SHOWN_RECIPE_KEYS = 15


def print_comparison(comparison: "Comparison") -> None:
    from candle_cli.scoring import text

    print(text.heading(comparison))
    print_table(*text.means_table(comparison))
    for note in comparison.notes:
        print(note)
    header, keys = text.recipes_table(comparison)
    if keys:
        print()
        print_table(header, keys[:_SHOWN_RECIPE_KEYS])
        if keys[_SHOWN_RECIPE_KEYS:]:
            print(f"and {len(keys) - _SHOWN_RECIPE_KEYS} more, which --report and --json list")
    differences = [each for each in comparison.differences if each.gaps]
    for difference in differences:
        print(f"\n{difference.first.label} minus {difference.second.label}")
        print_table(*text.difference_table(comparison, difference))
    coverage = dict.fromkeys(text.coverage(comparison, each) for each in differences)
    command = ["To run the best checkpoint:", comparison.command] if comparison.command else []
    if lines := [*text.verdicts(comparison), *coverage, *command]:
        print("", *lines, sep="\n")
