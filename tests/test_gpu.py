import json
from pathlib import Path

import pytest
import torch

import candle_cli
from candle_cli.metrics.fidelity import psnr
from tests.support import photo, start, tinted

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("mode", ["guided", "tiled"])
def test_cuda_is_within_45_db_of_the_cpu(weights, mode):
    image = tinted(photo(size=(300, 200)))
    on_gpu, on_cpu = (candle_cli.load(weights, mode=mode, device=d)(image) for d in ("cuda", "cpu"))
    assert psnr(on_gpu, on_cpu) > 45


def test_a_real_lack_of_memory_is_recovered_from(weights):
    image = tinted(photo(size=(2048, 2048)))
    restore = candle_cli.load(weights, mode="tiled", tile=2048, device="cuda")
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 400e6
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with pytest.warns(UserWarning, match="out of memory"):
            result = restore(image)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert psnr(result, restore(image)) > 35


@pytest.mark.usefixtures("data")
def test_training_and_inference_run_on_cuda(candle):
    outcome = candle("train data -o run --recipe tiny.toml --device cuda --json").json
    assert (outcome["steps"], outcome["skipped"]) == (6, 0)
    candle("infer data/input -o out --weights run/last.safetensors")
    assert json.loads(Path("out/candle-run.json").read_text())["device"] == "cuda"


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.usefixtures("data")
def test_a_process_that_fails_under_nccl_ends_the_run():
    Path("fail.py").write_text(
        "import itertools, torch\ncalls = itertools.count()\ndef term(restored, gt):\n"
        "    assert next(calls) < 8 or torch.distributed.get_rank() == 0, 'rank 1 has failed'\n"
        "    return restored.mean()"
    )
    line = "train data -o run --recipe tiny.toml --devices 2 --set loss.fail.py:term=1"
    with start(f"{line} --set stages.first.steps=50") as process:
        try:
            assert "rank 1 has failed" in process.communicate(timeout=600)[1]
        finally:
            process.kill()
    assert process.returncode != 0
