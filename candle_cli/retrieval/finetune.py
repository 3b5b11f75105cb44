"""Retrieval finetuning: a short run at a low LR, on the pairs that look like the test inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

from candle_cli.checkpoints.assets import NO_ASSETS, Assets
from candle_cli.checkpoints.checkpoint import Checkpoint, open_checkpoint
from candle_cli.checkpoints.own_code import advising_saved_code
from candle_cli.data.matching import select_role
from candle_cli.data.pairs import Pair, content_keys
from candle_cli.encoders import pretrained
from candle_cli.encoders.dino import EncoderConfig
from candle_cli.errors import CandleError
from candle_cli.imaging.files import ImageFile, list_images
from candle_cli.retrieval.options import SearchOptions
from candle_cli.retrieval.search import Retrieval, neighbour_files, retrieve
from candle_cli.runtime.devices import choose_device
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.hashing import json_hash
from candle_cli.training.continuation import asset_overrides, continuation, resumed_recipe
from candle_cli.training.options import RunOptions
from candle_cli.training.recipe import Recipe
from candle_cli.training.recipe_io import build_recipe
from candle_cli.training.setup import Job, dry_run, run_to_resume, setup_run
from candle_cli.training.splits import Split
from candle_cli.training.trainer import RunOutcome

STEPS = 200


def finetuning_recipe(
    checkpoint: Checkpoint, overrides: Sequence[str] = (), code: Sequence[str] = ()
) -> Recipe:
    """One short stage, with the settings that the model was trained with."""
    recipe = continuation(checkpoint, "finetune", overrides)
    recipe["stages"][0] |= {"epochs": None, "steps": STEPS}
    recipe["data"]["extra"] = checkpoint.training.recipe.get("data", {}).get("extra")
    with advising_saved_code(checkpoint.path.parent):
        return build_recipe(recipe, {}, overrides, code, "the finetuning recipe")


def run_finetuning(
    folders: Sequence[Path],
    targets: Path,
    output: Path,
    weights: str | Path | None,
    *,
    steps: int | None = None,
    overrides: Sequence[str] = (),
    assets: Assets = NO_ASSETS,
    search: SearchOptions,
    options: RunOptions,
    progress: Progress = SILENT,
) -> tuple[dict[str, Any], RunOutcome | None] | None:
    """The `finetune` command. Returns its JSON and the outcome, in the main process only.

    A dry run has no outcome, and lists the neighbours in the JSON.
    """
    changes = [*([f"stages.0.steps={steps}"] if steps else []), *overrides]
    changes += asset_overrides(assets)
    if saved := run_to_resume(output, options):
        checkpoint, inputs = None, [*folders, targets]
        recipe = resumed_recipe(output, saved.state.recipe, None, changes, assets.code)
    else:
        checkpoint = open_checkpoint(weights, assets, progress, require_code=False)
        inputs = [*folders, targets, checkpoint.path]
        recipe = finetuning_recipe(checkpoint, changes, assets.code)
    if recipe.data.relight:
        raise CandleError("finetune trains on the pairs that it retrieves, so it cannot relight")
    images = select_role("input", list_images(targets), progress)
    retriever = _Retriever(images, recipe, search, options)
    job = Job(
        output,
        recipe,
        folders,
        checkpoint,
        saved,
        command="finetune",
        inputs=inputs,
        retrieve=retriever,
        search=retriever.settings(),
        extra_files=neighbour_files(len(images)),
    )
    summary: dict[str, Any] = {"output": str(output), "before": None, "after": None}

    if options.dry_run:
        run, plan = dry_run(job, options, progress)
        summary |= {key: plan[key] for key in ("steps", "hours", "stages")}
        summary["neighbours"] = retriever.retrieval.rows() if retriever.retrieval else []
        return summary | retriever.counts(run.data.splits), None

    with setup_run(job, options, progress) as run:
        if run.folder and retriever.retrieval:
            retriever.retrieval.write(run.folder.output)
        run.group.barrier()
        outcome = run.train()
    if not run.group.is_main:
        return None
    summary["before"] = outcome.before
    if outcome.before and outcome.finished:
        summary["after"] = {key: outcome.last.get(key) for key in outcome.before}
    return summary | retriever.counts(run.data.splits), outcome


@dataclass
class _Retriever:
    targets: Sequence[ImageFile]
    recipe: Recipe
    search: SearchOptions
    options: RunOptions
    retrieval: Retrieval | None = None
    """None in a resumed run, which has stored the pairs that it retrieved."""

    def __call__(
        self, splits: list[Split], device: torch.device, progress: Progress
    ) -> list[Split]:
        """Mark the training pairs that are nearest to the targets. Validation is never searched."""
        model = self.recipe.model
        dino = model.encoder if model.uses_encoder else EncoderConfig(name=pretrained.DINOV2_SMALL)
        device = choose_device(self.options.device) if self.options.memory else device
        self.retrieval = retrieve(self.targets, _pool(splits), dino, self.search, device, progress)
        found = self.retrieval.indices
        starts = accumulate((len(split.training) for split in splits), initial=0)
        return [
            replace(split, retrieved=[n - at for n in found if 0 <= n - at < len(split.training)])
            for split, at in zip(splits, starts, strict=False)
        ]

    def settings(self) -> dict[str, Any]:
        """What must stay the same on resuming, by its flag. A file of CLIP weights may move."""
        targets = json_hash(sorted(content_keys([image.path for image in self.targets])))
        settings = self.search.document() | {"clip": self.search.uses_clip, "targets": targets}
        return {f"--{key.replace('_', '-')}": value for key, value in settings.items()}

    def counts(self, splits: Sequence[Split]) -> dict[str, int]:
        return {
            "targets": len(self.targets),
            "pool": sum(len(split.training) for split in splits),
            "retrieved": sum(len(split.retrieved) for split in splits),
            "embedded": self.retrieval.embedded if self.retrieval else 0,
        }


def _pool(splits: Sequence[Split]) -> Sequence[Pair]:
    """All training pairs. Names and scenes get their folder as a prefix, since they may repeat."""
    if len(splits) == 1:
        return splits[0].training
    named = ((split.folder.as_posix(), pair) for split in splits for pair in split.training)
    return [replace(p, name=f"{at}/{p.name}", scene=f"{at}/{p.scene}") for at, p in named]
