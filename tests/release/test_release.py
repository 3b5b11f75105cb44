import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from safetensors import safe_open
from safetensors.torch import save_file

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.imaging.reading import read_image
from candle_cli.imaging.writing import write_image
from candle_cli.models.config import ModelConfig
from candle_cli.release import factsheet, script
from candle_cli.runtime.user_code import open_source
from candle_cli.storage.hashing import file_hash
from candle_cli.storage.records import TrainingRecord
from tests.support import ROOT, photo, tinted, write_photos

NAMES = ["0000.png", "it's $HOME/0001.png"]
ODD = "a $(touch pwned) `b` 'c' | <i>"
NETWORK = """\
import json, pathlib
import torch, yaml
from release_parts.layers import convolution

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = convolution()
        self.share = json.loads((pathlib.Path(__file__).parent / "share.json").read_text())

    def forward(self, image):
        return image + self.share * self.layer(image)
"""


@pytest.fixture(autouse=True)
def _project(monkeypatch, tmp_path):
    """Inputs with truths, and a network of the user's own in `own.safetensors`."""
    write_photos("in", NAMES, (72, 48), tinted)
    write_photos("gt", NAMES, (72, 48))
    Path("mine/release_parts").mkdir(parents=True)
    Path("mine/net.py").write_text(NETWORK)
    Path("mine/unused.py").write_text("")
    Path("mine/share.json").write_text("0.3")
    Path("mine/release_parts/layers.py").write_text(
        "import torch\nconvolution = lambda: torch.nn.Conv2d(3, 3, 3, padding=1)"
    )
    monkeypatch.setattr(sys, "path", [*sys.path])
    network = {"kind": f"{tmp_path}/mine/net.py:Net"}
    config = ModelConfig.parse({"network": network, "working_size": [48, 32]}, "test")
    weights = config.with_code(["mine/net.py"]).build(None).state_dict()
    Checkpoint(config, weights, TrainingRecord()).write(Path("own.safetensors"))


@pytest.fixture
def unchecked(monkeypatch):
    skip_the_check(monkeypatch)


def skip_the_check(monkeypatch):
    """Without the script's run, which starts torch anew for each model. test_entry has it."""
    monkeypatch.setattr(
        "candle_cli.release.release.check_release",
        lambda *_: script.Reproduction("a.png", "cpu", 60, 1),
    )


OWN = "infer in -o own --weights own.safetensors --code mine/net.py"


@pytest.mark.usefixtures("weights")
def test_a_blend_in_the_format_of_its_inputs_is_reproduced(candle):
    write_photos("photos", ["a.jpeg"])
    candle("infer photos -o made --weights tiny.safetensors")
    candle("ensemble made tiny.safetensors --inputs photos -o results --format same")
    assert candle("release results -o release --json").json["check"]["image"] == "a.jpeg"


@pytest.mark.usefixtures("unchecked", "weights")
def test_a_moved_release_of_an_ensemble_with_tta_reproduces_its_images(
    candle, tmp_path, tmp_path_factory
):
    members = [tmp_path / "tiny.safetensors", tmp_path / f"{ODD}.safetensors"]
    shutil.move("own.safetensors", members[1])
    run = "ensemble --inputs in --tta shifts --code mine/net.py -o results --weight 1 --weight 3"
    candle(run, *members)
    made = candle("release results -o release --include mine/share.json --json").json
    assert made["downloads"] == []
    for path in Path("release").rglob("*"):
        if path.is_file():
            assert not any(os.fsencode(own) in path.read_bytes() for own in (tmp_path, ROOT)), path

    away = tmp_path_factory.mktemp("organisers")
    shutil.move("release", away / "team: $x's")
    shutil.move("in", away / "test inputs")
    for path in ("mine", *members):
        shutil.move(path, tmp_path_factory.mktemp("gone"))
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "HOME": str(away)}
    command = ["team: $x's/reproduce.sh", "test inputs", "out"]
    subprocess.run(command, cwd=away, env=environment, check=True)
    for name in NAMES:
        assert (read_image(away / "out" / name) == read_image(Path("results", name))).all()
        assert (read_image(away / "out" / name) != read_image(away / "test inputs" / name)).any()
    assert not [*away.rglob("pwned"), *away.glob("out/.steps*")]


def test_a_script_that_makes_another_image_leaves_the_earlier_release(candle, monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in Path("release").rglob("*") if path.is_file()}

    candle(OWN)
    with monkeypatch.context() as patch:
        skip_the_check(patch)
        candle("release own -o release --include mine/share.json")
    before = contents()
    Path("mine/share.json").write_text("0.6")
    ran = candle("release own -o release --include mine/share.json", code=1)
    assert "does not reproduce" in ran.err
    assert contents() == before


def test_files_that_the_code_reads_outside_the_release_fail_its_test(candle):
    """The network also draws random numbers, which the script must draw again."""
    own = Checkpoint.read(Path("own.safetensors"))
    replace(own, config=own.config.with_code(["mine/net.py"])).write(Path("own.safetensors"))
    code = NETWORK.replace("pathlib.Path(__file__).parent", f"pathlib.Path({str(Path.cwd())!r})")
    code = code.replace("share.json", "mine/share.json").replace("self.share *", "random() *")
    reference = Path("gt/0000.png").resolve()
    code += f"import cv2\nfrom random import random\nREFERENCE = cv2.imread({str(reference)!r})"
    Path("mine/net.py").write_text(code)
    candle(f"{OWN} --allow edited-code")
    error = candle("release own -o release", code=1).err
    assert not Path("release").exists()
    ran = candle("release own -o release --json --allow outside-files")
    outside = [str(reference), str(Path("mine/share.json").resolve())]
    assert ran.json["check"]["outside_files"] == outside
    assert all(name in error for name in outside)
    sheet = Path("release/factsheet.md").read_text()
    for fact in ("uses 0000.png, share.json", "--allow edited-code", "--allow outside-files"):
        assert fact in sheet


def test_without_a_shell_nothing_is_written(candle, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "Git for Windows" in candle("release own -o release", code=1).err
    assert not Path("release").exists()


@pytest.mark.usefixtures("unchecked")
def test_imported_weights_are_declared_as_someone_elses(candle):
    own = Checkpoint.read(Path("own.safetensors"))
    config = own.config.model_copy(update={"working_size": "native"})
    record = TrainingRecord(imported_from="best_epoch.pth")
    Checkpoint(config, own.weights, record).write(Path("own.safetensors"))
    candle(OWN.replace("mine/net.py", "mine"))
    candle("release own -o release")
    sheet = Path("release/factsheet.md").read_text()
    assert "Someone else trained these weights. They were imported from best_epoch.pth" in sheet
    assert "| Extra data | **TODO** |" in sheet
    assert "working size native" in sheet


@pytest.mark.usefixtures("unchecked")
def test_the_users_code_and_its_libraries_are_carried_and_nothing_else(candle):
    candle(OWN)
    candle("release own -o release")
    carried = {path.as_posix() for path in Path("release/code").rglob("*.*")}
    assert carried == {"release/code/own/net.py", "release/code/own/release_parts/layers.py"}
    lines = Path("release/requirements.txt").read_text().splitlines()
    pins = dict(line.split()[0].split("==") for line in lines if not line.startswith("#"))
    assert {"torch", "timm", "pyyaml", "pydantic-core"} <= pins.keys()
    assert not pins.keys() & {"candle-cli", "pytest", "transformers"}
    assert all(metadata.version(name).startswith(version) for name, version in pins.items())


@pytest.mark.usefixtures("unchecked")
def test_a_path_in_an_older_checkpoint_stays_out_of_the_release(candle):
    with safe_open("own.safetensors", "pt") as file:
        header = json.loads(file.metadata()["candle"]) | {"format_version": 3}
    header["training"]["recipe"] = {"loss": {"/home/ann/mine.py:mae": 1}}
    weights = Checkpoint.read(Path("own.safetensors")).weights
    save_file(weights, "own.safetensors", {"candle": json.dumps(header)})
    candle(OWN)
    candle("release own -o release")
    released = Path("release/weights/own.safetensors")
    sheet = Path("release/factsheet.md").read_text()
    assert b"home/ann" not in released.read_bytes() + sheet.encode()
    assert file_hash(released) in sheet


def test_code_in_a_package_is_found_by_its_module_name():
    sys.path.append(str(Path("mine").resolve()))
    found = open_source("release_parts.layers").files()
    assert (list(found.paths), found.libraries) == (["release_parts/layers.py"], {"torch"})


@pytest.mark.usefixtures("unchecked", "weights")
def test_folders_with_a_fitted_blend_are_each_run_with_their_own_settings(candle):
    candle(f"{OWN} --tta d4")
    candle("infer in -o tiny --weights tiny.safetensors --mode resize --working-size 32x16")
    candle("infer tiny -o twice --weights tiny.safetensors")
    candle("ensemble own twice -o fit --fit gt")
    blend = json.loads(Path("fit/blend.json").read_text())
    for member, weights in zip(blend["members"], ([3, 1], [1, 1]), strict=True):
        member["weights"] = weights
    blend["members"].append({"name": "gt", "weights": [0, 0]})
    Path("blend.json").write_text(json.dumps(blend))
    candle("ensemble own twice gt -o results --blend blend.json")
    candle("release results -o release --include mine/share.json")

    # The script's commands are printed, and then run in this process.
    Path("print").write_text('#!/bin/sh\nshift 2\nprintf "%s\\t" "$PWD" "$@"\necho')
    Path("print").chmod(0o755)
    environment = os.environ | {"PYTHON": "./print"}
    printed = subprocess.check_output(["release/reproduce.sh", "in", "out"], env=environment)
    home = Path.cwd()
    for folder, *command in (line.split("\t")[:-1] for line in printed.decode().splitlines()):
        os.chdir(folder)
        candle(*command)
    for name in NAMES:
        assert (read_image(home / "out" / name) == read_image(home / "results" / name)).all()
    assert len(list(home.glob("release/weights/*.safetensors"))) == 2


@pytest.mark.usefixtures("unchecked", "data")
def test_the_fact_sheet_holds_the_records_and_marks_what_they_lack(candle):
    Path("data").rename(ODD)
    Path("my_loss.py").write_text("edges = lambda a, b: (a - b).abs().mean()")
    with Path("tiny.toml").open("a") as recipe:
        recipe.write(f'[loss]\n"{Path.cwd()}/my_loss.py:edges" = 0.25\n')
    candle("train -o run --recipe tiny.toml", ODD)
    finetune = "finetune --targets in -o tuned --weights run/last.safetensors --steps 1"
    candle(f"{finetune} --clip none --code my_loss.py", ODD)
    candle("infer in -o results --weights tuned/last.safetensors --tta flips")
    gaps = candle("release results -o release --json").json["gaps"]

    text = Path("release/factsheet.md").read_text()
    page = MarkdownIt().enable("table").render(text)
    model = Checkpoint.read(Path("tuned/last.safetensors"))
    count = sum(weight.numel() for weight in model.weights.values())
    seconds = json.loads(Path("results/candle-run.json").read_text())["seconds_per_image"]
    for fact in (f"{count:,} parameters", "test_vit", "4 flips", "6 steps, 12 samples", "second"):
        assert fact in page
    assert f"{seconds:.3g} s, the mean of 2" in page
    assert "my_loss.py:edges 0.25" in page
    assert "<td>Extra data</td>\n<td>No</td>" in page
    assert "<td>Test inputs used in training</td>\n<td>Yes" in page
    assert "<td>Team name</td>\n<td><strong>TODO</strong></td>" in page
    assert f"<td>{ODD.replace('<i>', '&lt;i&gt;')}." in page
    assert gaps == page.count("TODO")
    assert str(Path.cwd()) not in text
    assert Path("release/code/tuned-last/my_loss.py").is_file()

    Path("release/factsheet.md").write_text("Our words")
    assert "--overwrite" in candle("release results -o release", code=1).err
    assert Path("release/factsheet.md").read_text() == "Our words"


@given(st.text("ab_*`[]()!<>&#|\\~$ \n;"))
def test_any_text_stays_text_in_the_fact_sheet(text):
    tokens = (
        MarkdownIt()
        .enable(["table", "strikethrough"])
        .parse(f"| a |\n|---|\n| {factsheet._as_text(text)} |")
    )
    cell = [token for token in tokens if token.type == "inline"][-1]
    assert {part.type for part in cell.children} <= {"text"}
    assert "".join(part.content for part in cell.children) == " ".join(text.split())


@pytest.mark.usefixtures("unchecked", "demo")
def test_a_bundled_model_is_carried_and_its_encoder_named(candle):
    candle("infer in -o results")
    made = candle("release results -o release --json").json
    assert made["weights"] == ["weights/candle-small.safetensors"]
    assert made["downloads"] == ["facebook/dinov2-small"]
    assert candle("release results -o release --offline --json").json["downloads"] == []
    assert "encoders/candle-small.safetensors" in Path("release/reproduce.sh").read_text()


@pytest.mark.usefixtures("unchecked")
def test_what_has_moved_is_asked_for_and_taken_by_its_hash(candle, weights):
    candle(OWN)
    for name in ("own.safetensors", "mine", "in"):
        Path(name).rename(f"old-{name}")
    shutil.copy(weights, "own.safetensors")
    command = "release own -o release"
    for flag in ("--weights old-own.safetensors", "--code old-mine/net.py", "--inputs old-in"):
        assert flag.split()[0] in candle(command, code=1).err
        command += f" {flag}"
    candle(command)
    assert Path("release/weights/old-own.safetensors").is_file()


def _edit_the_code(_):
    Path("mine/net.py").write_text(NETWORK + "# new")


@pytest.mark.parametrize(
    ("change", "results", "message"),
    [
        (lambda _: None, "gt", "no record"),
        (lambda _: write_image(Path("own/0000.png"), photo()), "own", "0000.png"),
        (lambda _: Path("own/0000.png").unlink(), "own", "removed"),
        (lambda candle: candle("ensemble own gt -o mixed"), "mixed", "the member gt"),
        (_edit_the_code, "own", "net.py has changed"),
    ],
)
def test_results_that_no_script_could_reproduce_are_refused(candle, change, results, message):
    candle(OWN)
    change(candle)
    assert message in candle(f"release {results} -o release", code=1).err
    assert not Path("release").exists()
