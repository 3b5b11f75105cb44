import csv
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.torch import save_file

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.data.dataset import find_data_set
from candle_cli.encoders import pretrained
from candle_cli.imaging.reading import read_image
from candle_cli.retrieval import search
from candle_cli.retrieval.search import nearest
from tests.runs import stop_after

FINETUNE = "finetune data --targets targets -o run --weights tiny.safetensors --json"


@pytest.fixture(autouse=True)
def _targets(data, weights):
    shutil.copytree(data / "input", "targets")


def retrieved(candle, flags):
    return candle(f"{FINETUNE} {flags} --dry-run").json["neighbours"]


def neighbours():
    with open("run/neighbours.csv", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_ranking_takes_the_weighted_mean_with_a_cap_for_each_scene():
    target = [np.float32([[1]])] * 2
    pool = [np.float32([[0.9], [0.8], [0.7], [0.1]]), np.float32([[0.1], [0.8], [0.7], [0.5]])]
    (found,) = nearest(target, pool, [3, 1], ["a", "b", "b", "c"], top_k=3, per_scene=1)
    assert [near.pair for near in found] == [1, 0, 3]
    assert [near.similarity for near in found] == pytest.approx([0.8, 0.7, 0.2])


def test_retrieval_finds_each_image_itself_and_never_a_held_out_scene(candle, data, monkeypatch):
    sheet = Mock(wraps=search.contact_sheet)
    monkeypatch.setattr(search, "contact_sheet", sheet)
    planned = retrieved(candle, "--clip none --top-k 3")
    assert not Path("run").exists()
    candle(f"{FINETUNE} --clip none --steps 1 --top-k 3")
    training, held_out = (
        {pair.name for pair in side} for side in find_data_set(data).for_training()
    )
    rows = neighbours()
    assert list(rows[0]) == ["target", "rank", "pair", "similarity"]
    assert len(rows) == 8 * 3
    assert not {row["pair"] for row in rows} & held_out
    found = {
        row["pair"]
        for row in rows
        if row["pair"] == f"input/{row['target']}" and row["rank"] == "1"
    }
    assert found == training
    shown = sheet.call_args.args[0]
    assert [len(row) for row in shown] == [1 + 3] * 2 * 8
    assert (shown[0][0] == read_image(Path("targets", rows[0]["target"]))).all()
    assert (shown[0][1] == read_image(data / rows[0]["pair"])).all()
    assert (shown[1][1] == read_image(data / rows[0]["pair"].replace("input", "gt"))).all()
    assert Path("run/neighbours.png").is_file()
    assert [row["pair"] for row in planned] == [row["pair"] for row in rows]

    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    retrieved(candle, "--clip none --overwrite")
    assert {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()} == before


def test_a_resumed_run_keeps_the_pairs_that_it_retrieved(candle, monkeypatch):
    line = f"{FINETUNE} --clip none --steps 3 --top-k 1 --set stages.0.batch=2"
    for path in Path("targets").glob("[123]_*"):
        path.unlink()
    whole = candle(line).json
    Path("run").rename("whole")
    with monkeypatch.context() as patch:
        stop_after(patch, 1)
        candle(line, code=1)
    monkeypatch.delattr(search, "embed")
    assert "--top-k" in candle(f"{line} --resume --top-k 2", code=1).err
    assert candle(f"{line} --resume").json == whole | {"embedded": 0}
    assert len(neighbours()) == 2


def test_embeddings_are_cached_by_content(candle, monkeypatch):
    first = [row["similarity"] for row in retrieved(candle, "--clip none")]
    Path("targets/0_0.png").rename("targets/0_0 copy.png")
    again = candle(f"{FINETUNE} --clip none --dry-run").json
    assert (again["embedded"], [row["similarity"] for row in again["neighbours"]]) == (0, first)


def test_finetuning_is_scored_and_declared(candle):
    result = candle(f"{FINETUNE} --clip none --steps 12 --set stages.0.rate=3e-3").json
    assert result["after"]["psnr"] > result["before"]["psnr"]
    assert Checkpoint.read(Path("run/last.safetensors")).training.used_test_inputs
    candle("infer targets -o out --weights run/last.safetensors")
    candle("ensemble out out -o blend")
    readme = candle("package-submission blend --description Ours. --json").json["readme"]
    assert readme["description"].startswith("Ours.")
    assert "test inputs" in readme["description"]


@pytest.mark.usefixtures("offline")
def test_a_missing_clip_stops_and_names_the_choices(candle):
    error = candle(FINETUNE, code=1).err
    assert "--clip FILE" in error
    assert "--clip none" in error


def test_clip_loads_from_a_local_file_and_changes_the_similarities(candle):
    for path in (*Path("targets").glob("[123]_*"), *Path("data").glob("*/*_1.png")):
        path.unlink()
    alone = retrieved(candle, "--clip none")
    network = pretrained.build_untrained(pretrained.CLIP)
    assert network.num_classes == 512
    save_file(network.half().state_dict(), "clip.safetensors")
    both = retrieved(candle, "--clip clip.safetensors")
    assert len(both) == len(alone)
    assert both != alone
    Path("clip.safetensors").unlink()


def test_finetuning_inherits_the_models_settings_and_plans_its_own_memory(candle):
    settings = ["ema=0.5", "precision=bf16", "data.extra=true", "data.validation_share=0.5"]
    settings += ["data.context=whole", "stages.second.loss={mse=1}", "stages.*.accumulate=2"]
    candle("train data -o base --recipe tiny.toml", *(f"--set={each}" for each in settings))
    command = "finetune data --targets targets -o run --weights base/last.safetensors --clip none"
    (stage,) = candle(f"{command} --dry-run --memory 16 --json").json["stages"]
    assert (stage["steps"], stage["batch"], stage["micro_batch"]) == (200, 2, 2)
    assert candle(f"{command} --steps 1 --json").json["after"]["count"] == 4
    recipe = Checkpoint.read(Path("run/last.safetensors")).training.recipe
    assert (recipe["ema"], recipe["precision"], recipe["loss"]["mse"]) == (0.5, "auto", 1)
    assert (recipe["data"]["extra"], recipe["data"]["context"]) == (True, "whole")
