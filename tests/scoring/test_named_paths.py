from pathlib import Path

import pytest

from candle_cli.errors import CandleError
from candle_cli.scoring.named_paths import parse_named_path


@pytest.mark.parametrize(
    ("argument", "name", "location"),
    [
        ("out", "out", "out"),
        ("Ours (large)=out", "Ours (large)", "out"),
        ("a=out", "a=out", "a=out"),
        ("b=a=out", "b", "a=out"),
        ("lr=0.1=out", "lr=0.1", "out"),
        ("small=candle-small", "small", "candle-small"),
        (Path("b=out"), "b=out", "b=out"),
    ],
)
def test_a_path_that_exists_is_never_split(argument, name, location):
    for folder in ("out", "a=out"):
        Path(folder).mkdir()
    parsed = parse_named_path(argument)
    assert (parsed.name, parsed.location) == (name, location)


@pytest.mark.parametrize("argument", ["ours=absent", "ours="])
def test_a_label_without_a_path_is_named(argument):
    with pytest.raises(CandleError, match=f"{argument} does not exist"):
        parse_named_path(argument)
