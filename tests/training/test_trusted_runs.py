"""A run gives weights and scores that can be trusted, or it refuses."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.encoders import pretrained
from candle_cli.errors import CandleError
from candle_cli.storage.hashing import sampled_hash
from candle_cli.training import splits
from candle_cli.training.recipe_io import load_recipe
from tests.runs import TRAIN as TRAIN_CANDLE
from tests.runs import column, last, stop_after
from tests.support import TINY_ENCODER, stir, write_pairs

TRAIN = "train --recipe gain.toml"
CODE = """\
import torch
from torch import nn

class Gain(nn.Module):
    def __init__(self, start=1.0):
        super().__init__()
        self.gain = nn.Parameter(torch.full((3, 1, 1), start))

    def forward(self, image):
        return image * self.gain

class Unstable(Gain):
    def forward(self, image):
        return super().forward(image) * (1 if self.training else torch.nan)

def normalised():
    return nn.Sequential(nn.BatchNorm2d(3))

def distance(restored, gt):
    return abs(restored - gt).mean()
"""
RECIPE = """\
stages = [{ name = "only", crop = 16, steps = 4, lr = 0.02 }]
[model]
working_size = [48, 32]
tile = 32
network = { kind = "gain.py:Gain" }
"""
CONTINUE = "--code gain.py --set stages.0.steps=2"


@pytest.fixture(autouse=True)
def _files(_isolated):
    Path("gain.py").write_text(CODE)
    Path("gain.toml").write_text(RECIPE)
    write_pairs("data/train", 4)
    write_pairs("data/val", 2, first=4)


@pytest.fixture
def stopped(candle, monkeypatch):
    def train(line):
        with monkeypatch.context() as patch:
            stop_after(patch, 2)
            assert "Stopped and saved" in candle(line, code=1).err

    return train


def hashes(folder):
    return {sampled_hash(path)[:12] for path in Path(folder).iterdir()}


def test_a_resumed_run_reads_its_stored_pairs_and_guesses_nothing(candle, stopped, monkeypatch):
    write_pairs("flat", 6)
    candle(f"{TRAIN} flat -o whole")
    stopped(f"{TRAIN} flat -o run")
    write_pairs("flat", 20, first=6)
    monkeypatch.delattr(splits, "find_data_set")
    candle(f"{TRAIN} flat -o run --resume --set data.token_cache=1")
    assert column("run", "psnr") == column("whole", "psnr")


def test_resuming_on_changed_files_is_refused_or_recorded(candle, stopped):
    stopped(f"{TRAIN} data -o run")
    shutil.copy("data/train/gt/0_0.png", "data/train/input/0_0.png")
    assert "--allow other-data" in candle(f"{TRAIN} data -o run --resume", code=1).err
    candle(f"{TRAIN} data -o run --resume --allow other-data")
    candle(f"train data -o next --init run/last.safetensors {CONTINUE}")
    assert last("run").training.allowed == last("next").training.allowed == ("other-data",)


@pytest.mark.parametrize(
    ("flags", "frozen"),
    [("", True), ("--recipe own.toml", True), ("--set freeze_statistics=false", False)],
)
def test_finetuning_keeps_the_statistics_of_batch_norm(candle, stopped, flags, frozen):
    theirs = torch.nn.Sequential(torch.nn.BatchNorm2d(3)).state_dict()
    torch.save(theirs, "theirs.pth")
    Path("own.toml").write_text(RECIPE.partition("[model]")[0])
    candle("import theirs.pth -o theirs.safetensors --network gain.py:normalised")
    line = f"train data -o run --init theirs.safetensors --code gain.py {flags}"
    stopped(f"{line} --set stages.0.crop=16 --set stages.0.steps=4")
    candle("train data -o run --resume --code gain.py")
    weights = last("run").weights
    assert torch.equal(weights["backbone.0.running_var"], theirs["0.running_var"]) == frozen
    assert not torch.equal(weights["backbone.0.weight"], theirs["0.weight"])


def test_a_run_from_random_weights_gathers_statistics(candle):
    candle(f"{TRAIN} data -o run --set model.network.kind=gain.py:normalised")
    assert last("run").weights["backbone.0.running_mean"].all()


def test_the_starting_weights_stay_the_best_if_training_harms_them(candle):
    start = torch.tensor([1, 1 / 0.7, 1 / 0.45]).view(3, 1, 1)
    torch.save({"gain": start}, "start.pth")
    candle("import start.pth -o start.safetensors --network gain.py:Gain")
    flags = f"{CONTINUE} --set stages.0.crop=16 --set stages.0.lr=1"
    ran = candle(f"train data -o run --init start.safetensors {flags}")
    assert "These are the starting weights" in ran.out
    best = Checkpoint.read(Path("run/best.safetensors"))
    assert torch.equal(best.weights["backbone.gain"], start)
    assert (best.training.trained_on, best.training.started_from.imported_from) == ((), "start.pth")


def test_a_run_that_fails_at_step_1_can_simply_be_repeated(candle, monkeypatch):
    candle(f"{TRAIN} data -o first")
    line = f"train data -o run --init first/last.safetensors {CONTINUE}"
    with monkeypatch.context() as patch:
        patch.setattr("candle_cli.training.trainer.Trainer.train_step", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            candle(line)
    candle(line)
    assert column("run", "step") == ["0", "2"]


def test_nan_stops_validation_and_import(candle):
    ran = candle(f"{TRAIN} data -o run --set model.network.kind=gain.py:Unstable", code=1)
    assert "NaN or infinite values for 2 of the 2 validation images" in ran.err
    for value in (torch.nan, torch.inf):
        torch.save({"gain": torch.full((3, 1, 1), value)}, "a.pth")
        for line in ("import a.pth -o a.safetensors --network gain.py:Gain", f"{TRAIN} data -o b"):
            init = " --init a.pth" if line.startswith("train") else ""
            assert "gain holds NaN or infinite" in candle(line + init, code=1).err
    assert not Path("a.safetensors").exists()


def test_validation_leaves_out_what_the_starting_weights_have_seen(candle):
    candle(f"{TRAIN} data -o all --set data.validation_share=0")
    line = f"train data -o run --init all/last.safetensors {CONTINUE} --overwrite --json"
    assert "--allow trained-on" in candle(line, code=1).err
    assert not Path("run").exists()
    assert candle(f"{line} --allow trained-on").json["best"]["count"] == 2
    assert last("run").training.allowed == ("trained-on",)

    write_pairs("data/val", 1, first=9)
    assert candle(line).json["best"]["count"] == 1
    assert last("run").training.allowed == ()


@pytest.mark.parametrize("flags", ["", "--set data.relight={}"])
def test_training_in_legs_meets_no_refusal(candle, flags):
    write_pairs("more", 5, first=3)
    candle(f"{TRAIN} data more -o first {flags} --set data.relit_validation=2")
    line = f"{TRAIN} data more -o second {flags} --set data.relit_validation=2"
    assert "have trained on" not in candle(f"{line} --init first/last.safetensors").err
    assert last("second").training.trained_on == last("first").training.trained_on


@pytest.mark.parametrize("flags", ["", "--set data.relight={}"])
def test_another_sets_test_pairs_are_left_out_and_a_sets_own_overlap_stays(candle, flags):
    write_pairs("data/test", 1, first=3)
    write_pairs("data/test", 2, first=10)
    write_pairs("more/train", 3, first=11)
    shutil.rmtree("data/val")
    candle(f"{TRAIN} data more -o run {flags} --set data.validation_share=0")
    record = last("run").training
    expected = hashes("data/train/gt") | hashes("more/train/gt") - hashes("data/test/gt")
    assert (set(record.trained_on), len(expected)) == (expected, 6)
    assert set(record.test_overlap) == hashes("data/train/gt") & hashes("data/test/gt")


@pytest.mark.parametrize("size", ["native", "[48,32]"])
def test_a_network_that_needs_more_than_the_copies_reads_the_originals(candle, stopped, size):
    flags = f"--set model.working_size={size}"
    candle("prepare data -o ready --size 24x16")
    candle(f"{TRAIN} data -o direct {flags}")
    stopped(f"{TRAIN} ready -o run {flags}")
    candle(f"{TRAIN} ready -o run {flags} --resume")
    assert column("run", "psnr") == column("direct", "psnr")
    assert hashes("data/train/input") <= set(last("run").training.trained_inputs)

    shutil.rmtree("data")
    assert "--allow resized-copies" in candle(f"{TRAIN} ready -o lost {flags}", code=1).err
    candle(f"{TRAIN} ready -o small --set model.working_size=[24,16]")
    assert last("small").training.trained_inputs == last("run").training.trained_inputs


@pytest.mark.parametrize("folder", ["ready", "ready/train"])
def test_an_edited_list_of_pairs_is_refused_until_it_is_applied(candle, folder):
    candle("prepare data -o ready --size 48x32")
    listed = Path("ready/pairs.csv")
    listed.write_text(listed.read_text("utf-8").replace(",train\n", ",test\n", 1), "utf-8")
    line = f"{TRAIN} {folder} -o run --set data.validation_share=0"
    command = candle(line, code=1).err.partition("run: candle ")[2].partition(". To go on")[0]
    candle(command)
    candle(line)
    assert sampled_hash(Path("data/train/gt/0_0.png"))[:12] not in last("run").training.trained_on


@pytest.mark.parametrize("way", ["loss", "results"])
def test_a_teacher_belongs_to_the_students_history(candle, way):
    write_pairs("private", 3, first=10)
    candle(f"{TRAIN} private -o teacher --set data.extra=true")
    flags = ""
    if way == "loss":
        Path("distil.py").write_text(
            "import candle_cli\n"
            "teacher = candle_cli.load('teacher/last.safetensors', code='gain.py')\n"
            "def loss(restored, gt, image):\n"
            "    return (restored - teacher(image).clone()).abs().mean()\n"
        )
        flags = "--set loss.distil.py:loss=1"
    else:
        shutil.rmtree("data/train/gt")
        weights = "--weights teacher/last.safetensors --code gain.py"
        candle(f"infer data/train/input -o data/train/gt {weights}")
    candle(f"{TRAIN} data -o run {flags}")
    record = last("run").training
    assert record.extra_data is True
    assert set(last("teacher").training.trained_on) < set(record.trained_on)
    assert record.teachers == (("last.safetensors",) if way == "loss" else ())


def test_resuming_refuses_an_edited_data_file(candle, stopped):
    reading = "image * self.gain * float(open('scale.txt').read())"
    Path("gain.py").write_text(CODE.replace("image * self.gain", reading))
    Path("scale.txt").write_text("1")
    stopped(f"{TRAIN} data -o run")
    Path("scale.txt").write_text("2")
    assert "scale.txt has changed" in candle(f"{TRAIN} data -o run --resume", code=1).err


@pytest.mark.usefixtures("data")
def test_another_encoder_is_refused_on_resuming_and_on_continuing(candle, stopped):
    shutil.rmtree("data/train"), shutil.rmtree("data/val")
    for name in ("own", "other"):
        weights = stir(pretrained.build_untrained(TINY_ENCODER)).state_dict()
        save_file(weights, f"{name}.safetensors")
    stopped(f"{TRAIN_CANDLE} -o run --encoder-weights own.safetensors")
    for flags in ("-o run --resume", "-o next --init run/last.safetensors"):
        line = f"{TRAIN_CANDLE} {flags} --encoder-weights other.safetensors"
        assert "--allow other-encoder" in candle(line, code=1).err


def test_a_checkpoint_names_no_folder_of_a_loss_or_a_metric(candle, tmp_path):
    own = tmp_path / "gain.py:distance"
    settings = [f"loss.{own}=1", f"metrics=['{own}']", f"best_metric={own}"]
    candle(f"{TRAIN} data -o run", *(f"--set={each}" for each in settings))
    candle(f"train data -o next --init run/last.safetensors {CONTINUE}")
    for run in ("run", "next"):
        assert tmp_path.name.encode() not in Path(run, "last.safetensors").read_bytes()
        assert last(run).training.recipe["loss"]["gain.py:distance"] == 1


def test_setting_another_class_equals_editing_the_recipe():
    with_args = RECIPE.replace('Gain" }', 'Gain", args = { start = 2.0 } }')
    Path("gain.toml").write_text(with_args)
    by_flag = load_recipe("gain.toml", ["model.network.kind=gain.py:Unstable"])
    assert load_recipe("gain.toml", ["model.network.kind=nafnet"]).model.network.kind == "nafnet"
    assert (
        load_recipe("gain.toml", ["model.network.kind=gain.py:normalised"]).model.network.args == {}
    )
    Path("gain.toml").write_text(with_args.replace(":Gain", ":Unstable"))
    assert by_flag.document() == load_recipe("gain.toml").document()
    assert by_flag.model.network.args == {"start": 2.0}


def test_an_error_in_a_stage_is_the_only_one_reported():
    with pytest.raises(CandleError, match=r"stages.0.crop: [^,]*16$"):
        load_recipe("gain.toml", ["stages.0.crop=8"])


def test_a_mean_that_includes_the_starting_weights_knows_what_the_run_trained_on(candle):
    candle(f"{TRAIN} data -o first")
    write_pairs("more/train", 2, first=10)
    write_pairs("more/val", 2, first=20)
    harmful = "--set stages.0.lr=50 --set average_best=2"
    candle(f"train more -o second --init first/last.safetensors {CONTINUE} {harmful}")
    best, mean = (Checkpoint.read(Path(f"second/{n}.safetensors")) for n in ("best", "average"))
    assert best.training.steps == 0
    assert mean.training.trained_on == last("second").training.trained_on
    assert len(mean.training.trained_on) == len(best.training.trained_on) + 2
