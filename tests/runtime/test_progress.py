from rich.cells import cell_len

from candle_cli.runtime.progress import format_table


def test_a_table_aligns_names_left_and_figures_right():
    assert format_table(("name", "PSNR"), [("a", "9.5"), ("longer", "21.25")]) == [
        "name     PSNR",
        "a         9.5",
        "longer  21.25",
    ]


def test_wide_characters_and_accents_keep_the_columns_aligned():
    lines = format_table(("name", "PSNR"), [("模型一", "1"), ("cafe\u0301", "2")])
    assert [cell_len(line) for line in lines] == [12, 12, 12]
