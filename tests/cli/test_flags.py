"""A setting is declared once. Its flag, and its spelling in a script, follow from that."""

from pathlib import Path
from typing import Literal

import pytest
import typer
from typer.testing import CliRunner

from candle_cli.cli.flags import with_flags
from candle_cli.inference.settings import InferenceSettings, as_flags
from candle_cli.runtime.settings import Settings, flag


class Sharpening(InferenceSettings):
    clamp: bool = flag(True, "Clamp the result.")
    dither: bool = flag(False, "Add noise before rounding.")
    amount: float = flag(1.0, "How much.", gt=0)


def parsed(kind, words):
    app, found = typer.Typer(), []

    @app.command()
    @with_flags
    def command(settings: kind):
        found.append(settings)

    ran = CliRunner().invoke(app, words)
    return found[0] if found else ran


@pytest.mark.parametrize(
    "values",
    [{}, {"clamp": False, "dither": True}, {"amount": 0.5, "working_size": (64, 48), "overlap": 0}],
)
def test_settings_survive_being_spelled_as_flags(values):
    settings = Sharpening(**values)
    assert parsed(Sharpening, as_flags(settings.model_dump(exclude_defaults=True))) == settings


def test_repeated_flags_give_each_combination_once():
    words = "--tta none --tta d4 --tta d4 --amount 1 --amount 2 --no-clamp"
    found = [(each.tta, each.amount, each.clamp) for each in parsed(list[Sharpening], words)]
    assert found == [("none", 1, False), ("none", 2, False), ("d4", 1, False), ("d4", 2, False)]


def test_a_value_out_of_range_is_a_usage_error():
    ran = parsed(Sharpening, "--amount 0")
    assert (ran.exit_code, "--amount" in ran.output) == (2, True)


def test_a_flag_may_have_another_name_and_an_environment_variable(monkeypatch):
    class Options(Settings):
        compiled: bool = flag(False, "Compile.", name="--compile")
        folder: Path | None = flag(None, "Where.", envvar="FOLDER")
        bits: Literal[8, 16] = flag(8, "Depth.")

    monkeypatch.setenv("FOLDER", "here")
    assert parsed(Options, "--compile --bits 16") == Options(compiled=True, folder="here", bits=16)


@pytest.mark.parametrize("command", ["infer", "evaluate", "ensemble"])
def test_each_command_that_runs_a_model_has_every_setting(candle, command):
    shown = candle(f"{command} --help").out
    assert all(f"--{key.replace('_', '-')} " in shown for key in InferenceSettings.model_fields)
