"""Whatever happens to one folder, its zip is a clean run's, or there is none."""

import itertools
import shutil
import tempfile
import zipfile
from contextlib import chdir
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, event, given, settings
from hypothesis import strategies as st

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.cli.app import run
from candle_cli.imaging.writing import write_image
from candle_cli.inference.pipeline import Pipeline
from candle_cli.models.config import ModelConfig
from candle_cli.storage.hashing import file_hash
from candle_cli.storage.output_folder import OutputFolder
from candle_cli.storage.records import TrainingRecord
from tests.support import TINY_REFINER, photo, stir, write_photos

SIZE = (16, 16)
COMMANDS = [
    "infer in --weights ../plain.safetensors",
    "infer in --weights ../extra.safetensors",
    "infer in --weights ../plain.safetensors --tta flips",
    "infer in --weights ../extra.safetensors --format tiff",
    "infer in --weights ../plain.safetensors --overwrite",
    "ensemble ../plain.safetensors ../extra.safetensors --inputs in",
    "ensemble ../plain.safetensors ../extra.safetensors --inputs in --weight 1 --weight 0",
    "ensemble ../extra.safetensors --inputs in --overwrite",
]
STEMS = st.sampled_from("abcd")
STOPS = st.tuples(st.sampled_from(["interrupt", "kill"]), st.integers(0, 5))
STEPS = st.one_of(
    st.tuples(st.just("command"), st.sampled_from(COMMANDS), st.none()),
    st.tuples(st.just("command"), st.sampled_from(COMMANDS), STOPS),
    st.tuples(st.just("repeat"), st.none(), st.none()),
    st.tuples(st.sampled_from(["write", "delete"]), st.sampled_from(["in", "out"]), STEMS),
)


@pytest.fixture(autouse=True)
def _models(_isolated, monkeypatch):
    network = {"kind": "nafnet", **TINY_REFINER}
    config = ModelConfig.parse({"network": network}, "test")
    for name, extra in (("plain", False), ("extra", True)):
        training = TrainingRecord(extra_data=extra, used_test_inputs=extra)
        weights = stir(config.build(None)).state_dict()
        Checkpoint(config, weights, training).write(Path(f"{name}.safetensors"))
    restore = Pipeline.run

    def timed_by_result(*arguments):
        """A runtime that repeats, and that tells one model's image from another's."""
        result, record = restore(*arguments)
        seconds = 1000.0 + int(result.pixels.sum()) % 9 * 1000
        return result, record.model_copy(update={"seconds": seconds})

    monkeypatch.setattr(Pipeline, "run", timed_by_result)


def run_until(line, stop):
    """Stop before or after some write: by Ctrl-C, or with no chance to save the record."""
    with pytest.MonkeyPatch.context() as patch:
        if stop:
            log, calls = OutputFolder._add_to_journal, itertools.count()

            def log_or_stop(*arguments):
                if next(calls) >= stop[1]:
                    raise KeyboardInterrupt
                log(*arguments)

            patch.setattr(OutputFolder, "_add_to_journal", log_or_stop)
            if stop[0] == "kill":
                patch.setattr(OutputFolder, "close", lambda _: None)
        return run(line.split())


def entry_of(folder):
    """The images, the runtime and the rest of the readme; or None if packaging refuses."""
    if run(["package-submission", folder, "-o", "entry.zip"]):
        return None
    with zipfile.ZipFile("entry.zip") as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    runtime, *rest = files.pop("readme.txt").decode().splitlines()
    return files, round(float(runtime.split(":")[1]) / 250), rest


# Shrinking a failure would take many minutes.
@settings(
    max_examples=30,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(STEPS, min_size=4, max_size=10))
def test_no_sequence_gives_a_zip_that_a_clean_run_would_not(steps):
    with chdir(tempfile.mkdtemp(dir=".")):
        write_photos("in", ["a.png", "b.png", "c.png"], SIZE)
        line, clean, users, stopped = COMMANDS[0], None, {}, False
        for seed, (action, what, how) in enumerate([("repeat", None, None), *steps], 10):
            is_done = False
            if action in ("write", "delete"):
                path = Path(what, f"{how}.png")
                users.pop(path, None)
                path.unlink(missing_ok=True)
                if action == "write":
                    write_image(path, photo(seed, SIZE))
                    # A stopped run may have been writing this very file.
                    users |= {} if stopped and what == "out" else {path: file_hash(path)}
            else:
                line = what or line
                code = run_until(f"{line} -o out", how)
                is_done, stopped = code == 0, code == 130 or (stopped and code == 1)
                if "--overwrite" in line:
                    users = {
                        path: sha256
                        for path, sha256 in users.items()
                        if path.parts[0] == "in" or (path.exists() and file_hash(path) == sha256)
                    }
                if is_done:
                    shutil.rmtree("clean", ignore_errors=True)
                    assert run(f"{line} -o clean".split()) == 0
                    clean = entry_of("clean")
            assert {path: file_hash(path) for path in users} == users, "a user's file was lost"
            entry = entry_of("out")
            event("zipped" if entry else "refused")
            assert entry in (clean, None)
            if is_done and not any(step[:2] == ("write", "out") for step in steps):
                assert entry, "a finished folder was refused"
