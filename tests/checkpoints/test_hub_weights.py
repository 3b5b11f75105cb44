"""Weights that are named hf://OWNER/REPO/FILE."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

import candle_cli
from tests.runs import last

ADDRESS = "hf://ada/lamps/v2/tiny.safetensors"
ORIGIN = f"{ADDRESS}, commit {'0' * 40}"


@pytest.fixture(autouse=True)
def _published(hub, weights, data):
    hub.files["ada/lamps", "v2/tiny.safetensors"] = weights.read_bytes()


def test_the_history_and_the_fact_sheet_name_the_address(candle):
    assert f"downloaded from {ORIGIN}" in candle(f"info {ADDRESS}").out
    candle(f"train data -o run --init {ADDRESS} --set stages.0.steps=1")
    assert last("run").training.started_from.downloaded_from == ORIGIN
    assert f"started from {ORIGIN}" in candle("info run/last.safetensors").out
    assert "downloaded" not in candle("info run/last.safetensors").out

    for name, weights in (("theirs", ADDRESS), ("ours", "run/last.safetensors")):
        candle(f"infer data/input/0_0.png -o {name} --weights {weights}")
    candle("ensemble theirs ours -o both")
    candle("release both -o release")
    sheet = Path("release/factsheet.md").read_text(encoding="utf-8")
    assert f"| Downloaded from | {ORIGIN}" in sheet
    assert f"| Started from | {ORIGIN}" in sheet


def test_every_command_that_takes_weights_takes_an_address(candle):
    line = f"evaluate theirs={ADDRESS} {ADDRESS} tiny.safetensors --data data --metrics psnr --json"
    assert len({row["mean"]["psnr"] for row in candle(line).json["rows"]}) == 1
    candle(f"ensemble {ADDRESS} tiny.safetensors --inputs data/input -o blend")
    candle(f"average {ADDRESS} tiny.safetensors -o mean.safetensors")
    assert ORIGIN in candle("info mean.safetensors --json").json["training"]["teachers"]


def test_a_downloaded_file_opens_offline_and_by_its_revision(hub, weights, monkeypatch):
    image = torch.rand(1, 3, 16, 16)
    expected = candle_cli.module(weights)(image)
    torch.testing.assert_close(candle_cli.module(Path(ADDRESS))(image), expected)
    candle_cli.module(ADDRESS.replace("lamps", "lamps@paper"))
    assert "/resolve/paper/" in hub.requests[-1]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.files.clear()
    torch.testing.assert_close(candle_cli.module(ADDRESS)(image), expected)


@pytest.mark.parametrize(
    ("address", "expected"),
    [("hf://ada/lamps", "hf://OWNER/REPO/FILE"), ("hf://ada/lamps/other.safetensors", "404")],
)
def test_a_wrong_address_is_named(candle, address, expected):
    error = candle(f"infer data/input -o out --weights {address}", code=1).err
    assert address in error
    assert expected in error


def test_a_plain_state_dict_on_the_hub_is_imported_with_its_address(candle, hub):
    Path("net.py").write_text("import torch\ndef net():\n    return torch.nn.Conv2d(3, 3, 1)\n")
    torch.save(torch.nn.Conv2d(3, 3, 1).state_dict(), "net.pth")
    hub.files["ada/lamps", "net.pth"] = Path("net.pth").read_bytes()
    candle("import hf://ada/lamps/net.pth -o net.safetensors --network net.py:net")
    assert "hf://ada/lamps/net.pth, commit" in candle("info net.safetensors --code net.py").out
