import csv
import re
import shlex
import shutil
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.imaging.photo import Photo
from candle_cli.imaging.writing import write_image
from candle_cli.inference.pipeline import Pipeline
from candle_cli.models.config import ModelConfig
from candle_cli.storage.records import TrainingRecord
from candle_cli.training.differences import recipe_differences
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
def test_an_ablation_gives_every_row_its_difference_from_the_baseline(candle):
    for name, green in (("base", 1.2), ("more", 1.4), ("less", 1.0)):
        for seed in range(2):
            run = Path(f"runs/{name}-{seed}")
            run.mkdir(parents=True)
            gain, recipe = (1.0, green + seed / 1000, 2.2), {"ema": green, "seed": seed}
            write_gain(str(run / "best.safetensors"), gain, recipe=recipe)
    rows = " ".join(f"{name}=runs/{name}-*" for name in ("base", "more", "less"))
    line = f"evaluate {rows} --data raw --metrics psnr --code gain.py --against"
    ranking = candle(f"{line} base --json --table t.csv").json
    found = {row["name"]: row for row in ranking["rows"]}
    assert (ranking["against"], found["base"]["difference"]) == ("base", None)
    with open("t.csv", encoding="utf-8") as file:
        table = {row["name"]: row for row in csv.DictReader(file)}
    ran = candle(f"{line} runs/base-1 --table t.md --report t.html")
    texts = [ran.out, *(Path(f"t.{end}").read_text(encoding="utf-8") for end in ("md", "html"))]
    assert all("2 comparisons" in text and "Bonferroni" in text for text in texts)
    for name, verdict in (("more", "better"), ("less", "worse")):
        gap = found[name]["difference"]["psnr"]
        assert gap["mean"] == pytest.approx(
            found[name]["mean"]["psnr"] - found["base"]["mean"]["psnr"]
        )
        assert (gap["verdict"], gap["covers"]) == (verdict, ["scenes", "seeds"])
        assert float(table[name]["psnr_low"]) == pytest.approx(gap["low"])
        shown = f"{abs(gap['mean']):.3f}", f"{abs(gap['mean']):.2f} (", f"{abs(gap['mean']):.3f}"
        assert all(number in text for number, text in zip(shown, texts, strict=True))
    assert "must name one row" in candle(f"{line} other", code=1).err


@pytest.mark.usefixtures("raw")
def test_the_table_counts_the_encoder_and_every_pass_at_the_size_asked_for(candle, weights):
    info = candle(f"info {weights} --cost-size 256x128 --json").json
    assert info["total"]["gmacs"] == pytest.approx(info["gmacs"] + info["encoder"]["gmacs"])
    assert info["gmacs"] == pytest.approx(2 * candle(f"info {weights} --json").json["gmacs"], 0.05)
    candle(
        f"evaluate {weights} --data raw --metrics psnr --tta none --tta flips "
        "--cost-size 256x128 --table t.csv"
    )
    with open("t.csv", encoding="utf-8") as file:
        _, plain, flipped = csv.DictReader(file)
    assert float(plain["gmacs"]) == pytest.approx(info["total"]["gmacs"])
    assert float(flipped["gmacs"]) == pytest.approx(4 * info["total"]["gmacs"])
    assert int(plain["trainable_parameters"]) == info["parameters"]
    assert int(plain["parameters"]) == info["parameters"] + info["encoder"]["parameters"]
    assert float(plain["seconds_per_image"]) > 0


@pytest.mark.usefixtures("raw")
def test_a_checkpoints_own_augmentation_is_counted_and_named(candle, weights):
    plain = Checkpoint.read(weights)
    config = plain.config.model_copy(update={"tta": "shifts"})
    replace(plain, config=config).write(Path("shifted.safetensors"))
    line = f"evaluate a={weights} b=shifted.safetensors --data raw --metrics psnr --table t.csv"
    assert "b used test-time augmentation: shifts." in candle(line).out
    with open("t.csv", encoding="utf-8") as file:
        _, a, b = csv.DictReader(file)
    assert float(b["gmacs"]) == pytest.approx(4 * float(a["gmacs"]))
    assert "--tta shifts" in candle("info shifted.safetensors").out


@pytest.mark.usefixtures("raw")
def test_copies_and_checkpoints_of_one_run_are_one_seed(candle):
    write_results("made", 0.9)
    shutil.copytree("made", "copy")
    write_gain("later", (1.0, 1.39, 2.2), recipe={"ema": 0.9, "seed": 1}, steps=9)
    write_gain("second", (1.0, 1.38, 2.2), recipe={"ema": 0.9, "seed": 2})
    ranking = candle(f"evaluate a=good a=later b=made b=copy --data raw {QUICK}").json
    assert ranking["lead"]["difference"]["psnr"]["covers"] == ["scenes"]
    (row,) = candle(f"evaluate a=good a=later a=second --data raw {QUICK}").json["rows"]
    assert [seed["location"] for seed in row["seeds"]] == ["good", "second"]
    assert (
        "seeds" not in candle("score a=made raw/val/gt --against a=copy --metrics psnr --json").json
    )


@pytest.mark.usefixtures("data")
def test_two_training_runs_that_differ_in_their_seed_are_seeds(candle):
    for seed in range(2):
        candle(f"train data -o {seed} --recipe tiny.toml --set stages.*.steps=1 --set seed={seed}")
    line = "evaluate a=0 a=0/last.safetensors a=1 --data data --metrics psnr --json"
    assert len(candle(line).json["rows"][0]["seeds"]) == 2


@pytest.mark.usefixtures("raw")
def test_runs_of_other_recipes_are_not_seeds(candle, runs):
    assert (
        "recipes differ in ema" in candle(f"evaluate a=good a=fair --data raw {QUICK}", code=1).err
    )
    assert not runs


@pytest.mark.usefixtures("raw")
def test_folders_are_judged_as_seeds_like_their_weights_even_when_those_are_gone(candle):
    write_gain("later", (1.0, 1.39, 2.2), recipe={"ema": 0.9, "seed": 1}, steps=9)
    write_gain("second", (1.0, 1.38, 2.2), recipe={"ema": 0.9, "seed": 2})
    for name in ("good", "later", "second", "fair"):
        candle(f"infer raw/val/input -o of-{name} --weights {name} --code gain.py")
    (row,) = candle(f"evaluate a=good a=of-later a=of-second --data raw {QUICK}").json["rows"]
    assert [seed["location"] for seed in row["seeds"]] == ["good", "of-second"]

    for name in ("good", "later", "second", "fair"):
        Path(name).unlink()
    line = "score a=of-good raw/val/gt --metrics psnr --json --against"
    assert "seeds" not in candle(f"{line} a=of-later").json
    assert len(candle(f"{line} a=of-second").json["seeds"]) == 2
    assert "recipes differ in ema" in candle(f"{line} a=of-fair", code=1).err
    assert candle(f"{line} a=of-fair --allow other-recipes").json["allowed"] == ["other-recipes"]


@pytest.mark.usefixtures("raw", "offline")
def test_there_is_no_ranking_without_all_of_its_metrics(candle, runs):
    assert "--metrics" in candle("evaluate good fair --data raw --code gain.py", code=1).err
    assert not runs


@pytest.mark.usefixtures("raw")
def test_scores_that_a_lack_of_memory_changed_are_refused_and_never_cached(
    candle, runs, monkeypatch
):
    line, run = f"evaluate good --data raw {QUICK}", Pipeline.run

    def short_of_memory(*arguments):
        result, record = run(*arguments)
        return Photo(result.pixels // 2), record.model_copy(update={"is_fallback": True})

    with monkeypatch.context() as patch:
        patch.setattr(Pipeline, "run", short_of_memory)
        assert "--allow low-memory" in candle(line, code=1).err
        allowed = candle(f"{line} --allow low-memory").json
    assert allowed["allowed"] == ["low-memory"]
    assert candle(line).json["rows"][0]["mean"]["psnr"] > allowed["rows"][0]["mean"]["psnr"] + 10


@pytest.mark.usefixtures("raw")
def test_scores_are_computed_again_when_a_file_that_the_network_reads_changes(candle):
    reading = "float(open('scale.txt').read()) * apply("
    Path("gain.py").write_text(GAIN.replace("apply(", reading))
    write_gain("reader", (1.0, 1.4, 2.2))
    scores = []
    for scale in ("0.5", "1"):
        Path("scale.txt").write_text(scale)
        scores.append(candle(f"evaluate reader --data raw {QUICK}").json["rows"][0]["mean"]["psnr"])
    assert scores[1] > scores[0] + 10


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
    with Path("gain_parts.py").open("a") as file:
        file.write(" * 1")
    assert new_runs("good --allow edited-code")[1] == 6
    write_gain("good", (1.0, 1.0, 1.1))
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
def test_a_winner_that_does_harm_is_called_so(candle):
    write_gain("bad", (0.2, 0.2, 0.2))
    out = candle("evaluate bad --data raw --metrics psnr --code gain.py").out
    assert "no better than leaving the inputs unchanged" in out


@pytest.mark.usefixtures("raw")
def test_copies_are_scored_only_if_allowed_when_the_originals_are_gone(candle):
    candle("prepare raw -o ready --size 48x32")
    assert candle(f"evaluate good --data ready/val {QUICK}").json["native"] is True
    shutil.rmtree("raw")
    line = f"evaluate good --data ready {QUICK}"
    assert "--allow resized-copies" in candle(line, code=1).err
    assert candle(f"{line} --allow resized-copies").json["native"] is False


@pytest.mark.usefixtures("raw")
def test_a_diverged_checkpoint_does_not_stop_the_others(candle):
    write_gain("<b>nan", (float("nan"),) * 3)
    ran = candle(f"evaluate <b>nan good --data raw {QUICK} --report page.html", code=1)
    assert [row["weights"] for row in ran.json["rows"]] == ["good"]
    assert ran.json["failed"][0]["weights"] == "<b>nan"
    page = Path("page.html").read_text()
    assert "&lt;b&gt;nan failed" in page
    assert f"{ran.json['rows'][0]['mean']['psnr']:.3f}" in page


@pytest.mark.usefixtures("raw")
def test_a_network_that_raises_is_left_out_and_the_earlier_table_stays(candle):
    picky = "assert self.gain[0] > 0 and image.shape[2] != 128\n        return"
    Path("gain.py").write_text(GAIN.replace("return", picky))
    write_gain("works", (1.0, 1.4, 2.2))
    write_gain("raises", (-1.0, 1.0, 1.0))
    candle(f"evaluate works --data raw {QUICK} --table t.md --report t.html")
    before = [Path(name).read_text() for name in ("t.md", "t.html")]
    assert "GMACs" not in before[0]  # The network cannot run at the size at which they are counted.
    ran = candle(f"evaluate raises works --data raw {QUICK} --table t.md --report t.html", code=1)
    assert [row["name"] for row in ran.json["rows"]] == ["works"]
    assert "AssertionError" in ran.json["failed"][0]["error"]
    assert [Path(name).read_text() for name in ("t.md", "t.html")] == before


@pytest.mark.usefixtures("raw")
def test_tables_and_pages_do_not_name_the_home_folder(candle):
    home = Path("kim").absolute()
    shutil.copytree("raw", home / "raw")
    write_photos(home / "masks", [f"{n}.png" for n in range(6)], (96, 64), lambda x: x * 0)
    for run in ("a", "b"):
        write_results(home / run / "out", 0.9)
    shutil.copy("good", home)
    line = f"evaluate {home}/a/out {home}/b/out {home}/good --data {home}/raw --masks {home}/masks"
    for flag, name in (("--table", "t.tex"), ("--table", "t.csv"), ("--report", "t.html")):
        candle(f"{line} {QUICK} {flag} {name}")
        text = Path(name).read_text(encoding="utf-8")
        assert str(Path("a/out")) in text
        assert "kim/" not in re.sub('base64,[^"]*', "", text)


@pytest.mark.usefixtures("raw", "weights")
def test_a_network_without_an_encoder_is_not_listed_with_one(candle):
    rows = candle(f"evaluate good tiny.safetensors --data raw {QUICK}").json["rows"]
    assert [row["recipe"]["model.encoder"] for row in rows] == [None, "yes"]
    assert "model.encoder.name" not in rows[0]["recipe"]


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
