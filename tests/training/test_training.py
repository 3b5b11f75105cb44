import errno
from functools import partial
from itertools import count
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import candle_cli
from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.imaging.reading import read_image
from candle_cli.imaging.tensors import CPU
from candle_cli.imaging.writing import write_image
from candle_cli.metrics.fidelity import psnr
from candle_cli.training import run_folder
from candle_cli.training.losses import TERMS
from candle_cli.training.memory import random_batch
from candle_cli.training.optimisers import Muon
from candle_cli.training.trainer import Trainer
from tests.reports.figures import record_figures
from tests.runs import REFINE, TRAIN, column, last, stop_after, tiny_trainer
from tests.support import SET_REFINER, photo, tinted, write_pairs

pytestmark = pytest.mark.usefixtures("data")


def test_a_run_leaves_checkpoints_metrics_and_plots(candle, monkeypatch):
    figures = record_figures(monkeypatch)
    outcome = candle(f"{TRAIN} -o run --set average_best=2 --set validate_every=2 --json").json
    assert (outcome["finished"], outcome["steps"], outcome["samples"]) == (True, 6, 12)
    assert column("run", "stage") == ["first"] * 2 + ["second"] * 4
    best = Checkpoint.read(Path("run/best.safetensors")).training
    assert best.validation["psnr"] == max(map(float, column("run", "psnr")))
    assert (best.extra_data, best.used_test_inputs) == (False, False)
    loss, score, lr = ([list(line.get_ydata()) for line in a.lines] for a in figures[-1].axes)
    drawn = {"loss": loss, "rate": lr, "psnr": score[:1], "input_psnr": score[1:]}
    for name, lines in drawn.items():
        assert [y for line in lines for y in line] == list(map(float, column("run", name)))
    assert Path("run/curves.png").is_file()
    assert Path("run/samples.png").is_file()
    assert list(Path("run/tensorboard").iterdir())
    first, second = (Checkpoint.read(path).weights for path in Path("run/top").iterdir())
    mean = {key: (first[key] + second[key]) / 2 for key in first}
    torch.testing.assert_close(Checkpoint.read(Path("run/average.safetensors")).weights, mean)
    assert "--resume" in candle(f"{TRAIN} -o run", code=1).err


def test_the_samples_show_the_input_the_result_and_the_ground_truth(candle, monkeypatch):
    write_pairs("pairs/train", 2)
    write_pairs("pairs/val", 1, first=2)
    sheet = Mock(wraps=run_folder.contact_sheet)
    monkeypatch.setattr(run_folder, "contact_sheet", sheet)
    scores = candle("train pairs -o run --recipe tiny.toml --json").json["last"]
    ((image, result, gt),) = sheet.call_args.args[0]
    assert (gt == photo(2)).all()
    assert (image == tinted(photo(2))).all()
    assert psnr(result, gt) == pytest.approx(scores["psnr"])


def test_a_small_model_overfits_four_pairs_by_8_db(candle):
    write_pairs("four/train", 4)
    stage = "stages=[{name='only',crop=32,steps=70,batch=4,rate=5e-3}]"
    candle(f"train four -o run --recipe tiny.toml --set {stage} --set data.validation_share=0")
    assert last("run").training.validation == {}
    restore = candle_cli.load("run/last.safetensors")
    for scene in range(4):
        lit = read_image(Path(f"four/train/input/{scene}_0.png"))
        assert psnr(restore(lit), photo(scene)) > psnr(lit, photo(scene)) + 8


@pytest.mark.parametrize("extras", ["", "--set ema=0.9 --set optimiser.weight_decay=0.1"])
def test_the_refiner_stage_leaves_the_backbone_bit_identical(candle, monkeypatch, extras):
    with monkeypatch.context() as patch:
        stop_after(patch, 2)
        candle(f"{TRAIN} -o run {REFINE} {extras}", code=1)
    before, unrefined = last("run"), candle_cli.load("run/last.safetensors")
    candle(f"{TRAIN} -o run {REFINE} {extras} --resume")
    after = last("run")
    assert (before.config.refiner, after.config.refiner.width) == (None, 4)
    assert all(torch.equal(after.weights[key], value) for key, value in before.weights.items())
    assert (candle_cli.load("run/last.safetensors")(photo()) != unrefined(photo())).any()


def test_init_takes_the_weights_alone(candle):
    candle(f"{TRAIN} -o first")
    candle(f"{TRAIN} -o second --init first/last.safetensors --set stages.*.rate=1e-12")
    torch.testing.assert_close(last("second").weights, last("first").weights)
    assert (last("second").training.steps, last("second").training.earlier_samples) == (6, 12)


@pytest.mark.parametrize(
    "saving",
    [
        "--set stages.*.accumulate=2",
        "--set stages.*.micro_batch=1",
        "--set stages.*.checkpoint_activations=true",
        "--workers 1",
    ],
)
def test_saving_memory_or_time_changes_nothing(candle, saving):
    candle(f"{TRAIN} -o plain")
    candle(f"{TRAIN} -o saving {saving}")
    torch.testing.assert_close(last("saving").weights, last("plain").weights, atol=2e-4, rtol=0)


def spoil_losses(monkeypatch, is_spoilt):
    calls, l1 = count(), TERMS["l1"]
    monkeypatch.setitem(
        TERMS, "l1", lambda *pair: l1(*pair) * (torch.nan if is_spoilt(next(calls)) else 1)
    )


def test_a_nan_step_is_skipped_and_counted(candle, monkeypatch):
    spoil_losses(monkeypatch, lambda step: step == 3)
    assert candle(f"{TRAIN} -o run --json").json["skipped"] == 1
    assert all(weight.isfinite().all() for weight in last("run").weights.values())


def test_lasting_nan_stops_the_run_and_keeps_the_last_good_checkpoint(candle, monkeypatch):
    spoil_losses(monkeypatch, lambda step: step >= 2)
    assert "not been finite" in candle(f"{TRAIN} -o run --set stages.1.steps=50", code=1).err
    assert last("run").training.steps == 2


def test_a_batch_larger_than_the_data_set_trains(candle):
    write_pairs("two", 2)
    command = "train two -o run --recipe tiny.toml --set stages.*.batch=8 --json"
    assert candle(command).json["samples"] == 48


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--set stages.second.crop=64", "second crops 64"),
        ("--set stages.second.loss.lpips=1", "alexnet"),
        ("--set stages.second.trains=refiner", "model.refiner"),
        ("--set model.network.guidance=normals", "normal/"),
        ("--set data.weights=[1,2]", "data.weights"),
        ("--init densesr-small", "--init does not fit"),
    ],
)
def test_what_would_fail_later_is_found_before_step_1(candle, monkeypatch, flags, message):
    monkeypatch.delattr(Trainer, "train_step")
    assert message in candle(f"{TRAIN} -o run {flags}", code=1).err


def test_a_pair_of_two_sizes_is_found_before_step_1(candle):
    write_image(Path("data/input/2_0.png"), photo(size=(40, 40)))
    assert "2_0.png is 40×40" in candle(f"{TRAIN} -o run", code=1).err


@pytest.mark.usefixtures("metric_weights")
def test_the_optional_losses_and_bf16_train(candle):
    terms = "--set stages.second.loss={lpips=0.1,mse=0.1,frequency=0.1,colour=0.1,charbonnier=0.1}"
    assert candle(f"{TRAIN} -o run {terms} --set precision=bf16 --json").json["skipped"] == 0
    assert all(0 < float(loss) < 5 for loss in column("run", "loss"))


def test_relighting_trains_on_plain_photos_and_counts_as_extra_data(candle):
    relight = "--set data.relight={} --set data.relit_validation=3"
    assert (
        candle(f"train data/gt -o run --recipe tiny.toml {relight} --json").json["last"]["count"]
        == 3
    )
    assert last("run").training.extra_data


def test_a_run_shows_a_header_and_logs_each_validation_and_term(candle):
    log = candle(f"{TRAIN} -o run").err
    for shown in ("data: 6 pairs", "1 × cpu, fp32", "parameters", "micro-batch", "samples/s"):
        assert shown in log
    assert [line.split()[1] for line in log.splitlines() if "PSNR" in line] == ["2/6", "6/6"]
    total, l1, ssim = (float(column("run", key)[-1]) for key in ("loss", "loss/l1", "loss/ssim"))
    assert total == pytest.approx(l1 + 0.7 * ssim)
    logged = EventAccumulator("run/tensorboard").Reload().Tags()
    assert logged["images"] == ["samples"]
    assert {"samples_per_second", "loss/l1", "input_psnr"} <= set(logged["scalars"])


def test_each_data_set_is_scored_apart_and_the_first_chooses_the_best(candle):
    for name, first in (("real", 0), ("easy", 10)):
        write_pairs(f"{name}/train", 2, first=first)
        write_pairs(f"{name}/val", 1, first=first + 2)
    write_image(Path("easy/val/input/12_0.png"), photo(12) + 1)
    flags = "--recipe tiny.toml --set validate_every=1 --set best_metric=color --json"
    best = candle(f"train real easy -o run {flags}").json["best"]
    assert best["input_psnr"] == pytest.approx(psnr(tinted(photo(2)), photo(2)))
    assert best["easy/input_psnr"] == pytest.approx(48.13, abs=0.01)
    assert best["colour"] == min(map(float, column("run", "colour")))
    assert Checkpoint.read(Path("run/best.safetensors")).training.steps == best["step"]
    image = read_image(Path("real/val/input/2_0.png"))
    restored = candle_cli.load("run/best.safetensors")(image)
    assert best["psnr"] == pytest.approx(psnr(restored, photo(2)), abs=0.01)


def test_a_held_out_scene_is_not_trained_on_through_another_set(candle):
    write_pairs("real/train", 2)
    write_pairs("real/val", 1, first=2)
    write_pairs("copy/train", 2, first=2)
    write_pairs("copy/val", 1, first=7)
    ran = candle("train real copy -o run --recipe tiny.toml --dry-run --json")
    assert ran.json["pairs"] == [2, 1]
    assert "2_0.png" in ran.err


LRS = {"backbone": 1e-3}


def weights_of(trainer):
    return torch.cat([weight.detach().flatten() for weight in trainer.model.parameters()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_steps_along_the_orthogonal_factor_of_the_gradient(dtype):
    weight = torch.zeros(16, 48, requires_grad=True)
    weight.grad = torch.randn(16, 48, generator=torch.Generator().manual_seed(0))
    Muon([{"params": [weight], "lr": 1.0}], 0, dtype).step()
    left, _, right = torch.linalg.svd(weight.grad, full_matrices=False)
    assert torch.cosine_similarity(weight.flatten(), -(left @ right).flatten(), 0) > 0.97
    assert weight.square().mean().sqrt().item() == pytest.approx(0.2, rel=0.25)


@pytest.mark.parametrize("method", ["adam", "muon"])
def test_one_nan_gradient_skips_the_step_and_halves_the_fp16_loss_scale(monkeypatch, method):
    monkeypatch.setattr(torch.amp, "GradScaler", partial(torch.amp.GradScaler, init_scale=1024.0))
    trainer = tiny_trainer("precision=fp16", f"optimiser.method={method}")
    batch, before = random_batch(trainer.recipe, 32, 2, CPU), weights_of(trainer)
    hook = next(trainer.model.parameters()).register_hook(lambda gradient: gradient * torch.nan)
    assert trainer.train_step([batch], LRS, 0)[0] is None
    assert trainer.scaler.get_scale() == 512
    assert torch.equal(weights_of(trainer), before)
    hook.remove()
    assert trainer.train_step([batch], LRS, 1)[0] is not None
    assert trainer.scaler.get_scale() == 512
    assert not torch.equal(weights_of(trainer), before)


def test_fp16_matches_fp32(candle, monkeypatch):
    monkeypatch.setattr(torch.amp, "GradScaler", partial(torch.amp.GradScaler, init_scale=1024.0))
    assert candle(f"{TRAIN} -o half --set precision=fp16 --json").json["skipped"] == 0
    candle(f"{TRAIN} -o full")
    half, full = (list(map(float, column(run, "loss"))) for run in ("half", "full"))
    assert half == pytest.approx(full, rel=0.02)


def test_the_optimiser_gets_gradients_that_are_clipped_to_the_norm():
    def norm_in_adam(clip):
        torch.manual_seed(0)
        trainer = tiny_trainer(f"optimiser.clip={clip}", "optimiser.betas=[0,0.9]")
        trainer.train_step([random_batch(trainer.recipe, 32, 2, CPU)], LRS, 0)
        # With a first beta of 0, the first moment is the gradient itself.
        moments = [state["exp_avg"] for state in trainer.optimisers[0].state.values()]
        return torch.nn.utils.get_total_norm(moments).item()

    unclipped = norm_in_adam(0)
    assert norm_in_adam(unclipped / 4) == pytest.approx(unclipped / 4, rel=1e-3)
    assert norm_in_adam(unclipped * 4) == pytest.approx(unclipped)


def test_each_part_has_its_own_rate(candle):
    candle(f"{TRAIN} -o first --set {SET_REFINER} --set stages.*.trains=both")
    rates = "--set stages.*.lr=1e-12 --set stages.*.refiner_lr=1e-2 --set stages.*.trains=both"
    candle(f"{TRAIN} -o second --init first/last.safetensors --set {SET_REFINER} {rates}")
    before, after = last("first").weights, last("second").weights
    moved = {key.split(".")[0] for key in before if (before[key] - after[key]).abs().max() > 1e-6}
    assert moved == {"refiner"}


def test_init_alone_continues_a_model_on_the_pairs_as_they_are(candle):
    relit = candle(f"{TRAIN} -o first --set data.relight={{}} --set data.relit_validation=1")
    assert "data.relight=false" in relit.err
    command = "train data -o second --init first/last.safetensors --set stages.0.epochs=1 --json"
    assert candle(command).json["last"]["count"] == 2
    record = last("second").training
    assert (record.recipe["data"]["relight"], record.extra_data) == (None, True)
    assert last("second").config == last("first").config


def test_init_may_gain_aligned_guidance_and_lends_its_network_to_a_recipe_without_one(candle):
    candle(f"{TRAIN} -o first")
    brief = "--set stages.*.steps=1 --set stages.*.crop=16 --set model.network.aligned=true"
    candle(f"train data -o second --recipe progressive --init first/last.safetensors {brief}")
    assert last("second").config.network.widths == last("first").config.network.widths
    assert last("second").config.network.aligned


def test_a_runs_recipe_can_be_used_again(candle):
    candle(f"{TRAIN} -o first --set ema=0.5")
    candle("train data -o second --recipe first/recipe.json")
    torch.testing.assert_close(last("second").weights, last("first").weights, atol=0, rtol=0)


def test_weights_that_no_run_left_are_not_replaced(candle):
    Path("run").mkdir()
    Path("run/best.safetensors").write_text("mine")
    assert "best.safetensors" in candle(f"{TRAIN} -o run", code=1).err
    assert Path("run/best.safetensors").read_text() == "mine"
    candle(f"{TRAIN} -o run --overwrite --set average_best=1")
    Path("run/state.pt").unlink()
    assert "--overwrite" in candle(f"{TRAIN} -o run --resume", code=1).err
    candle(f"{TRAIN} -o run --overwrite")
    assert not Path("run/average.safetensors").exists()


def test_a_table_that_a_spreadsheet_holds_open_does_not_end_the_run(candle, monkeypatch):
    replace = Path.replace

    def locked(path, target):
        if Path(target).name == "metrics.csv":
            raise PermissionError(errno.EACCES, "Permission denied")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", locked)
    assert candle(f"{TRAIN} -o run").err.count("metrics.csv") == 1


def test_a_compiled_run_equals_a_plain_one(candle, monkeypatch):
    graphs = []

    def backend(graph, _):  # Inductor would take minutes.
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    line = f"{TRAIN} --set ema=0.9 --set stages=[{{name='only',crop=32,steps=2,batch=2,rate=1e-3}}]"
    candle(f"{line} -o plain")
    candle(f"{line} -o compiled --compile")
    assert graphs
    torch.testing.assert_close(last("compiled").weights, last("plain").weights)


def test_a_run_from_weights_shows_their_score_before_its_first_step(candle):
    first = candle(f"{TRAIN} -o first --json").json
    assert first["before"] is None
    again = f"{TRAIN} -o again --init first/last.safetensors"
    ran = candle(again)
    before, best = first["last"]["psnr"], max(map(float, column("again", "psnr")))
    assert f"step 0/6 starting weights | data: PSNR {before:.3f}" in ran.err
    verdict = "better" if best > before else "WORSE"
    assert f"{abs(best - before):.2f} dB {verdict} than the starting weights" in ran.out
    assert candle(f"{again} --resume --json").json["before"]["psnr"] == pytest.approx(before)
