"""The manual's batch script on a real SLURM cluster. It takes ten minutes, mostly asleep."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.runs import TRAIN, column
from tests.support import COMMAND, ROOT

pytestmark = pytest.mark.skipif(
    not os.environ.get("CANDLE_TEST_SLURM"), reason="CANDLE_TEST_SLURM is not set"
)

SLOW_AT_FIRST = """
import os, time
def term(restored, gt):
    time.sleep(0 if os.environ.get("SLURM_RESTART_COUNT") else 10)
    return restored.mean()
"""


@pytest.mark.usefixtures("data")
def test_a_job_saves_before_its_time_limit_and_finishes_after_a_requeue():
    Path("slow.py").write_text(SLOW_AT_FIRST)
    manual = (ROOT / "docs/cluster.md").read_text(encoding="utf-8")
    (script,) = re.findall(r"```bash\n(.*?)```", manual, re.S)
    tiny = f"{TRAIN} --workers 1 --set loss.slow.py:term=1 --set stages.first.steps=60"
    script = script.replace("#SBATCH --gpus-per-node=4\n", "").replace(
        "candle train cl3an -o run --recipe color", f"{shlex.join(COMMAND)} {tiny} -o run"
    )
    options = "--wait --ntasks-per-node=2 --cpus-per-task=2 --time=11 --output=log"
    job = subprocess.run(["sbatch", *options.split()], input=script, text=True)
    log = Path("log").read_text(encoding="utf-8")
    assert job.returncode == 0, log
    assert log.count("2 × cpu, fp32, 1 loader worker per device") == 2
    (step,) = re.findall(r"Stopped and saved after step (\d+)", log)
    assert f"resuming after step {step}," in log
    assert column("run", "step") == [str(number) for number in range(1, 65)]
