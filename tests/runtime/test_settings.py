import pytest
from pydantic import Field

from candle_cli.errors import CandleError
from candle_cli.runtime.settings import Settings, differences


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ({"a": {"b": 1}}, {"a": {"b": 1}}, {}),
        ({"a": {"b": 1, "c": 2}}, {"a": {"b": 3, "c": 2}}, {"a.b": (1, 3)}),
        ({"a": 1}, {"b": 2}, {"a": (1, None), "b": (None, 2)}),
        ({"a": [{"b": 1}, {"b": 2}]}, {"a": [{"b": 1}, {"b": 3}]}, {"a.1.b": (2, 3)}),
        ({"a": [{"b": 1}]}, {"a": []}, {"a": ([{"b": 1}], [])}),
        ({"size": [4, 3]}, {"size": [4, 4]}, {"size": ([4, 3], [4, 4])}),
    ],
)
def test_differences_name_each_key_with_both_values(old, new, expected):
    found = differences({"old": old, "new": new})
    assert {key: (values["old"], values["new"]) for key, values in found.items()} == expected


def test_a_list_with_a_wrong_item_is_not_also_called_too_short():
    class Stages(Settings):
        crops: tuple[int, ...] = Field(min_length=1)

    with pytest.raises(CandleError, match=r"^recipe: crops\.0: [^:]*$"):
        Stages.parse({"crops": ["large"]}, "recipe")
    with pytest.raises(CandleError, match="at least 1"):
        Stages.parse({"crops": []}, "recipe")
