"""Trained-on images and overridden checks, in every output of `score`, `evaluate` and `figure`."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from candle_cli import score
from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.imaging.writing import write_image
from candle_cli.storage.hashing import short_hash
from candle_cli.storage.records import TrainingRecord
from tests.reports.figures import record_figures
from tests.support import photo, write_pairs

SCORE = "score Ours=out data/test/gt --metrics psnr"
EVALUATE = "evaluate Ours=out --data data --split test --metrics psnr"
FIGURE = "figure Ours=out --inputs data/test/input --gt data/test/gt -o figure.pdf"


@pytest.fixture
def infer(candle, weights):
    """Make `out` with weights that have trained on some ground truth, and then delete those."""
    write_pairs("data/train", 3, first=10)
    write_pairs("data/test", 4)

    def run(gts, **record):
        training = TrainingRecord(trained_on=[short_hash(Path(gt)) for gt in gts], **record)
        replace(Checkpoint.read(weights), training=training).write(Path("ours.safetensors"))
        candle("infer data/test/input -o out --weights ours.safetensors")
        Path("ours.safetensors").rename("moved.safetensors")

    return run


@pytest.fixture
def outputs(candle, monkeypatch):
    """The text of everything that shows the scores of `out`, by name."""

    def run(flags=""):
        figures = record_figures(monkeypatch)
        found = {"figure's table": candle(f"{FIGURE} {flags}").out}
        found["figure"] = " ".join(text.get_text() for text in figures[0].axes[0].texts)
        found["score"] = candle(f"{SCORE} {flags} --csv s.csv --report s.html").out
        found["evaluate"] = candle(f"{EVALUATE} {flags} --table t.md --report t.html").out
        for line in (SCORE, f"{EVALUATE} --table t.tex", f"{EVALUATE} --table t.csv", FIGURE):
            found[line] = " ".join(candle(f"{line} {flags} --json").json["notes"])
        return found | {path.name: path.read_text("utf-8") for path in Path().glob("[st].*")}

    return run


def lacking(outputs, words):
    assert len(outputs) == 14
    return [name for name, text in outputs.items() if words not in text]


def test_trained_on_images_are_refused_although_the_weights_have_moved(candle, infer, outputs):
    infer(Path("data/test/gt").iterdir())
    for line in (SCORE, EVALUATE, FIGURE, EVALUATE.replace("out", "moved.safetensors")):
        assert "Ours has trained on 4 of the 4" in candle(line, code=1).err
    assert not Path("figure.pdf").exists()
    assert score("out", "data/test/gt", metrics="psnr", allow="trained-on")["trained_on"] == 4
    allowed = outputs("--allow trained-on")
    assert not lacking(allowed, "Ours: Has trained on 4 of the 4")
    assert not lacking(allowed, "allow trained-on")


def test_a_ranking_leaves_out_what_any_row_has_trained_on(candle, infer):
    infer(["data/test/gt/0_0.png"])
    assert "0_0.png" in candle(SCORE, code=1).err
    ranking = candle(f"{EVALUATE} Plain=data/test/input --table t.md --json").json
    assert "1 of the split's 4 images that were trained on by Ours" in Path("t.md").read_text(
        "utf-8"
    )
    assert candle(f"{EVALUATE} --allow trained-on --json").json["count"] == 4

    for folder in ("data/test/gt", "out"):
        Path(folder, "0_0.png").unlink()
    unseen = candle(f"{SCORE} --partial --json").json
    means = {row["name"]: row["mean"] for row in ranking["rows"]}
    assert (ranking["count"], means["Ours"]) == (3, unseen["mean"])
    assert means["Plain"] == ranking["inputs"]


def test_a_benchmarks_own_overlap_is_marked_and_not_refused(candle, infer, outputs):
    shutil.copy("data/test/gt/0_0.png", "data/train/gt/13_0.png")
    write_image(Path("data/train/input/13_0.png"), photo() // 2)
    infer(Path("data/train/gt").iterdir())
    found = outputs()
    assert not lacking(found, "Ours: Has trained on 1 of the 4")
    assert all(
        "Ours †" in found[name] for name in ("score", "evaluate", "figure", "s.html", "t.md")
    )
    assert candle(f"{SCORE} --json").json["trained_on"] == 1


def test_a_check_that_was_overridden_in_training_shows_with_the_scores(candle, infer, outputs):
    infer([], allowed=["other-data"])
    assert not lacking(outputs(), "Ours: Made with")
    for line in (SCORE, EVALUATE, FIGURE):
        assert candle(f"{line} --json").json["allowed"] == ["other-data"]
