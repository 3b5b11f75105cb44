import pytest

from candle_cli.doubts import allowing, overridden, refuse
from candle_cli.errors import CandleError


def test_a_doubt_stops_the_command_and_names_its_flag():
    with pytest.raises(CandleError, match=r"run it again\. To go on regardless, add --allow unfin"):
        refuse("unfinished", "run it again")


def test_allowing_one_check_overrides_only_that_one_and_only_for_one_command():
    with allowing(["unfinished", "trained-on"]):
        refuse("unfinished", "run it again")
        with pytest.raises(CandleError, match="--allow edited-code"):
            refuse("edited-code", "restore the file")
        assert overridden() == ("unfinished",)
    assert overridden() == ()
    with pytest.raises(CandleError):
        refuse("unfinished", "run it again")


def test_a_misspelt_check_is_an_error():
    with pytest.raises(CandleError, match="choose from unfinished"), allowing("unfinishd"):
        pass
