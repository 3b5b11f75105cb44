import csv
import shlex
import shutil
import statistics
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.imaging.io import write_image
from candle_cli.inference.pipeline import Pipeline
from candle_cli.models.config import ModelConfig
from candle_cli.scoring.recipe_differences import recipe_differences
from candle_cli.storage.hashing import sampled_hash
from candle_cli.storage.records import TrainingRecord
from tests.support import photo, tinted, write_photos

GAIN = """\
import torch
from gain_parts import apply

class Gain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(3, 1, 1))

    def forward(self, image):
        return apply(image, self.gain)
"""
QUICK = "--metrics psnr,ssim --code gain.py --json"


def write_gain(name, gain, **training):
    """A network whose scores are known beforehand: (1, 1.43, 2.22) undoes the test's tint."""
    config = ModelConfig.parse(
        {"network": {"kind": "gain.py:Gain"}, "working_size": [48, 32]}, name
    )
    key = next(iter(config.with_code(["gain.py"]).build(None).state_dict()))
    Checkpoint(config, {key: torch.tensor(gain).view(3, 1, 1)}, TrainingRecord(**training)).write(
        Path(name)
    )


@pytest.fixture(autouse=True)
def _gains(monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "gain_parts", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    Path("gain.py").write_text(GAIN)
    Path("gain_parts.py").write_text(f"# {tmp_path}\ndef apply(image, gain): return image * gain")
    write_gain("good", (1.0, 1.4, 2.2), recipe={"ema": 0.9, "seed": 1})
    write_gain("fair", (1.0, 1.2, 1.6), recipe={"ema": 0.0, "seed": 1})


@pytest.fixture
def raw():
    """Six validation scenes, at twice the working size."""
    for scene in range(9):
        split, gt = "val" if scene < 6 else "train", photo(scene, (96, 64))
        write_image(Path(f"raw/{split}/gt/{scene}.png"), gt)
        write_image(Path(f"raw/{split}/input/{scene}.png"), tinted(gt))


@pytest.fixture
def runs(monkeypatch):
    """One entry for each image that a model restores."""
    calls, run = [], Pipeline.run
    monkeypatch.setattr(Pipeline, "run", lambda *a, **k: calls.append(1) or run(*a, **k))
    return calls


@pytest.mark.usefixtures("raw", "weights")
def test_a_prepared_set_scores_as_infer_and_score_do_at_native_size(candle):
    candle("prepare raw -o ready --size 48x32")
    ranking = candle(
        "evaluate tiny.safetensors --data ready --metrics psnr,ssim --mode guided --mode resize "
        "--tta flips --json"
    ).json
    assert (ranking["count"], ranking["native"]) == (6, True)
    assert len({row["mean"]["psnr"] for row in ranking["rows"]}) == 2
    for row in ranking["rows"]:
        mode = row["settings"]["mode"]
        candle(
            f"infer raw/val/input -o {mode} --weights tiny.safetensors --mode {mode} --tta flips"
        )
        score = candle(f"score {mode} raw/val/gt --inputs raw/val/input --metrics psnr,ssim --json")
        assert row["mean"] == pytest.approx(score.json["mean"], abs=1e-6)
        assert ranking["inputs"] == pytest.approx(score.json["inputs"]["mean"], abs=1e-6)


@pytest.mark.usefixtures("raw")
def test_the_best_comes_first_and_its_command_runs(candle):
    shutil.copy("good", "it's $good")
    ranking = candle(f"evaluate fair --data raw {QUICK} --tta flips", "it's $good").json
    rows = [(r["weights"], r["rank"], r["rank_sum"], r["recipe"]) for r in ranking["rows"]]
    assert rows == [("it's $good", 1, 2, {"ema": 0.9}), ("fair", 2, 4, {"ema": 0.0})]
    assert ranking["lead"]["clear"] is True

    shutil.copytree("raw/val/input", "INPUTS")
    candle(*shlex.split(ranking["command"])[1:])
    score = candle("score results raw/val/gt --metrics psnr --json").json
    assert score["mean"]["psnr"] == pytest.approx(ranking["rows"][0]["mean"]["psnr"])


@pytest.mark.usefixtures("raw")
def test_the_rank_is_by_the_sum_and_not_by_psnr(candle):
    Path("dark.py").write_text("red = lambda a, b: a.mean()\nblue = lambda a, b: a[..., 2].mean()")
    metrics = "--metrics psnr,dark.py:red,dark.py:blue"
    rows = candle(f"evaluate good fair --data raw {QUICK} {metrics}").json["rows"]
    assert [(row["weights"], row["rank_sum"]) for row in rows] == [("fair", 4), ("good", 5)]


@pytest.mark.usefixtures("raw")
def test_a_lead_is_not_claimed_from_equals_or_from_few_scenes(candle):
    shutil.copy("good", "twin")
    ranking = candle(f"evaluate good twin --data raw {QUICK}").json
    assert [row["rank"] for row in ranking["rows"]] == [1, 1]
    assert ranking["lead"]["clear"] is False
    assert (
        candle(f"evaluate good fair --data raw/train --split all {QUICK}").json["lead"]["clear"]
        is None
    )
    out = candle(
        "evaluate good fair --data raw/train --split all --metrics psnr --code gain.py"
    ).out
    assert "Too few scenes (3 of the 6 needed)" in out


def write_results(folder, green):
    """Results for the validation pairs, which are better the closer `green` is to 1."""
    names = [f"{scene}.png" for scene in range(6)]
    write_photos(folder, names, (96, 64), lambda image: tinted(image, (1, green, 1)))


@pytest.mark.usefixtures("raw")
def test_score_and_evaluate_judge_a_lead_alike_with_and_without_seeds(candle):
    for folder, green in {"a0": 0.9, "a1": 0.8, "b0": 0.88, "b1": 0.78}.items():
        write_results(folder, green)

    def both(first, *others):
        against = " ".join(f"--against {other}" for other in others)
        lines = (
            f"evaluate {first} {' '.join(others)} --data raw",
            f"score {first} raw/val/gt {against}",
        )
        ranking, scores = (candle(f"{line} --metrics psnr --json").json for line in lines)
        assert ranking["lead"]["difference"] == scores["difference"]
        return ranking, [candle(f"{line} --metrics psnr").out for line in lines]

    one_seed, outputs = both("a0", "b0")
    assert one_seed["lead"]["clear"] is True
    assert all("covers scenes only" in out for out in outputs)

    two_seeds, outputs = both("a=a0", "a=a1", "b=b0", "b=b1")
    assert two_seeds["lead"]["clear"] is False
    first = two_seeds["rows"][0]
    seeds = [seed["mean"]["psnr"] for seed in first["seeds"]]
    assert (first["name"], seeds[0]) == ("a", one_seed["rows"][0]["mean"]["psnr"])
    shown = f"{statistics.mean(seeds):.3f} ± {statistics.stdev(seeds):.3f}"
    assert all(shown in out and "spread of the seeds" in out for out in outputs)


@pytest.mark.usefixtures("raw")
def test_a_table_holds_checkpoints_run_folders_and_results_with_their_known_costs(candle):
    Path("run").mkdir()
    shutil.copy("good", "run/best.safetensors")
    candle("infer raw/val/input -o made --weights good --code gain.py")
    write_results("theirs", 0.5)
    shutil.make_archive("theirs", "zip", "theirs")

    def table():
        candle(f"evaluate theirs.zip file=good run made --data raw {QUICK} --table t.csv")
        with open("t.csv", encoding="utf-8") as file:
            return {row["name"]: row for row in csv.DictReader(file)}

    rows = table()
    assert list(rows) == ["Input", "theirs.zip", "file", "run", "made"]
    assert rows["file"]["psnr"] == rows["run"]["psnr"] == rows["made"]["psnr"]
    assert [row["parameters"] for row in rows.values()] == ["", "", "3", "3", "3"]
    write_gain("good", (1.0, 1.0, 1.0))  # Now it is not the file that made the results.
    assert table()["made"]["parameters"] == ""


@pytest.mark.usefixtures("raw")
def test_seeds_that_are_copies_or_have_other_recipes_are_named(candle):
    shutil.copy("good", "twin")
    notes = candle(f"evaluate a=good a=twin a=fair --data raw {QUICK}").err
    assert "two seeds of a have identical scores" in notes
    assert "recipes differ in ema" in notes


@pytest.mark.usefixtures("raw")
def test_a_repeat_computes_only_what_is_new(candle, runs, monkeypatch):
    def new_runs(arguments):
        runs.clear()
        return candle(f"evaluate --data raw {QUICK} {arguments}").json, len(runs)

    first, count = new_runs("good")
    again, repeated = new_runs("good")
    assert (count, repeated) == (6, 0)
    assert again == first
    assert new_runs("good fair")[1] == 6
    assert new_runs("good --tta none --tta flips")[1] == 6
    write_image(Path("raw/val/input/0.png"), photo(7, (96, 64)))
    assert new_runs("good")[1] == 1
    write_gain("good", (1.0, 1.0, 1.1))
    assert new_runs("good")[1] == 6
    with Path("gain_parts.py").open("a") as file:
        file.write(" * 1")
    assert new_runs("good")[1] == 6
    assert new_runs("good --protocol candle")[1] == 6
    assert new_runs("good --gt-mean")[1] == 6
    assert new_runs("good --overwrite")[1] == 6
    monkeypatch.setattr("candle_cli.scoring.cache.candle_source_hash", lambda: "edited")
    assert new_runs("good")[1] == 6


@pytest.mark.usefixtures("data")
def test_a_set_without_a_split_is_scored_on_what_training_held_out(candle):
    run = candle("train data -o run --recipe tiny.toml --set data.validation_share=0.5 --json").json
    ranking = candle("evaluate run/last.safetensors --data data --metrics psnr --json").json
    assert (ranking["count"], ranking["rows"][0]["trained_on"]) == (4, 0)
    assert ranking["rows"][0]["mean"]["psnr"] == pytest.approx(run["last"]["psnr"], abs=0.01)


@pytest.mark.usefixtures("raw")
def test_a_model_that_trained_on_the_pairs_or_does_harm_is_named(candle):
    write_gain("bad", (0.2, 0.2, 0.2), trained_on=[sampled_hash(Path("raw/val/gt/0.png"))[:12]])
    out = candle("evaluate bad --data raw --metrics psnr --code gain.py").out
    assert "bad has trained on 1 of these" in out
    assert "no better than leaving the inputs unchanged" in out
    candle("infer raw/val/input -o made --weights bad --code gain.py")
    assert "made has trained on 1 of these" in candle("evaluate made --data raw --metrics psnr").out
    assert "1 of the 6 scored images" in candle("score made raw/val/gt --metrics psnr").err


@pytest.mark.usefixtures("raw")
def test_copies_are_scored_with_a_note_when_the_originals_are_gone(candle):
    candle("prepare raw -o ready --size 48x32")
    assert candle(f"evaluate good --data ready/val {QUICK}").json["native"] is True
    shutil.rmtree("raw")
    ran = candle(f"evaluate good --data ready {QUICK}")
    assert ran.json["native"] is False
    assert "resized copies" in ran.err


@pytest.mark.usefixtures("raw")
def test_a_diverged_checkpoint_does_not_stop_the_others(candle):
    write_gain("<b>nan", (float("nan"),) * 3)
    ran = candle(f"evaluate <b>nan good --data raw {QUICK} --report page.html", code=1)
    assert [row["weights"] for row in ran.json["rows"]] == ["good"]
    assert ran.json["failed"][0]["weights"] == "<b>nan"
    page = Path("page.html").read_text()
    assert "&lt;b&gt;nan failed" in page
    assert f"{ran.json['rows'][0]['mean']['psnr']:.3f}" in page


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("good absent.safetensors --code gain.py", 1, "absent.safetensors"),
        ("good", 1, "--code gain.py"),
        ("good --code gain.py --split test", 1, "no test split"),
        ("good --mode sharp", 2, "guided"),
        ("good --table table.docx", 1, ".tex, .md or .csv"),
        ("good raw/train/input --code gain.py", 1, "see --split"),
        ("good --report raw/val/gt/0.png", 1, ".html"),
    ],
)
@pytest.mark.usefixtures("raw")
def test_a_mistake_is_named_before_any_work(candle, runs, arguments, code, message):
    assert message in candle(f"evaluate --data raw {arguments}", code=code).err
    assert not runs


def test_recipes_differ_by_stage_name_and_not_by_another_architectures_sizes():
    first = {"stages": [{"name": "a", "rate": 1}, {"name": "b", "rate": 1}], "loss": {"l1": 1}}
    second = {"stages": [{"name": "b", "rate": 2}], "loss": {"l1": 1, "my.py:edges": 3}}
    first["model"] = {"network": {"kind": "candle", "heads": [1]}, "refiner": {"width": 4}}
    second["model"] = {"network": {"kind": "densesr", "window": 8}, "refiner": None}
    assert recipe_differences({"x": first, "y": second}) == {
        "stages": {"x": ["a", "b"], "y": ["b"]},
        "stages.b.rate": {"x": 1, "y": 2},
        "loss.my.py:edges": {"x": None, "y": 3},
        "model.network.kind": {"x": "candle", "y": "densesr"},
        "model.refiner": {"x": "yes", "y": None},
    }


@given(st.dictionaries(st.sampled_from("abc"), st.integers() | st.lists(st.integers()), min_size=1))
def test_only_the_changed_key_of_a_recipe_differs(table):
    key = next(iter(table))
    recipes = {"x": {"t": table}, "y": {"t": table | {key: "other"}}, "z": {"t": table}}
    assert list(recipe_differences(recipes)) == [f"t.{key}"]
