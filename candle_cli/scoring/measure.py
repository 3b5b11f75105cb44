"""Scores every source on the same images. `score` and `evaluate` both end here."""

import statistics
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path, PurePath

from candle_cli.doubts import overridden
from candle_cli.errors import CandleError, name_some
from candle_cli.imaging.arrays import Image
from candle_cli.imaging.files import ImageFile
from candle_cli.imaging.photo import Photo
from candle_cli.imaging.writing import write_image
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.progress import Progress
from candle_cli.scoring.cache import ScoreCache
from candle_cli.scoring.comparison import Comparison, Row, Run
from candle_cli.scoring.marks import History, check_history
from candle_cli.scoring.masks import Mask, find_masks
from candle_cli.scoring.recipe_differences import check_seeds
from candle_cli.scoring.scorer import Scorer
from candle_cli.scoring.sources import ScoredImages, Source
from candle_cli.storage.files import WriteError


def compare(
    sources: Sequence[Source],
    inputs: Source | None,
    images: ScoredImages,
    scorer: Scorer,
    progress: Progress,
    *,
    is_ranked: bool = False,
    cache: ScoreCache | None = None,
    pictures: Path | None = None,
) -> Comparison:
    """Make every check, and then score. A checkpoint that fails does not stop the others.

    The results of each row's first checkpoint are saved below `pictures`, for a page.
    """
    gts = images.pairs or images.gts
    histories = [check_history(each.label, each.lineage, gts) for each in sources]
    check_seeds(sources)
    for source in filter(None, [inputs, *sources]):
        if not source.is_checkpoint:
            scorer.check_headers(source.files, images.gts, progress)
    masks: list[Mask] = []
    if scorer.masks:
        files = (inputs or sources[0]).files
        masks = find_masks(scorer.masks, files, images.gts, scorer.protocol, progress)
    scorer.load()

    def measure(source: Source, history: History, folder: Path | None = None) -> Run:
        return _measure(source, history, images.gts, masks, scorer, cache, folder, progress)

    # Scoring the inputs first reads every file, so a damaged one is not blamed on a model.
    unchanged = Row([measure(inputs, History(0, []))]) if inputs else None
    runs, failed = [], []
    seeds: dict[object, list[Run]] = {}
    for number, (source, history) in enumerate(zip(sources, histories, strict=True)):
        is_shown = source.is_checkpoint and source.label not in seeds
        try:
            folder = pictures / str(number) if pictures and is_shown else None
            runs.append(run := measure(source, history, folder))
        except CandleError as error:
            if isinstance(error, WriteError) or not source.is_checkpoint:
                raise
            failed.append((source, str(error)))
            continue
        key = source.label if source.given.is_labelled else run
        if twin := next(filter(run.is_same_seed, seeds.setdefault(key, [])), None):
            same = f"{source.given.location} is the same run as {twin.source.given.location}"
            progress.notice(f"{same}, so it is not counted as another seed")
        else:
            seeds[key].append(run)
    if not runs:
        raise CandleError(name_some((f"{each.label}: {why}" for each, why in failed), 2))
    rows = [Row(each) for each in seeds.values()]
    return Comparison(images, scorer, runs, rows, unchanged, failed, is_ranked, overridden())


def _measure(
    source: Source,
    history: History,
    gts: Sequence[ImageFile],
    masks: Sequence[Mask],
    scorer: Scorer,
    cache: ScoreCache | None,
    folder: Path | None,
    progress: Progress,
) -> Run:
    indices, paths, measured = range(len(gts)), [], {}
    if cache:
        found = map_ahead(
            lambda n: cache.path(
                source.identity(n), source.files[n], gts[n], masks[n] if masks else None
            ),
            indices,
        )
        paths = list(progress.track("hashing", found, len(gts)))
        measured = {n: each for n in indices if not folder and (each := cache.read(paths[n]))}

    kept = [folder / f"{index}.png" for index in indices] if folder else []

    def decode(index: int) -> tuple[Photo, Photo, list[Image]]:
        photo, gt = map_ahead(ImageFile.photo, (source.files[index], gts[index]), 2)
        photo = scorer.protocol.prepare_input(photo) if source.is_checkpoint else photo
        return photo, gt, [masks[index].read()] if masks else []

    if new := [index for index in indices if index not in measured]:
        restore, task = source.load(), source.label if source.is_checkpoint else "scoring"
        with closing(map_ahead(decode, new, workers=1)) as decoded:
            tracked = progress.track(task, decoded, len(new))
            for (photo, gt, mask), n in zip(tracked, new, strict=True):
                result, made = restore(n, photo)
                # The ground truth's values count as they are stored, as in a challenge's script.
                pair = result.shown(gt.profile), gt.shown(gt.profile)
                measured[n] = scorer.measure(*pair, *mask), made
                if kept:
                    write_image(kept[n], result.shown())
                if cache and not made.is_fallback:  # Next time, the model may run as asked.
                    cache.write(paths[n], *measured[n])
    times = [made.seconds for _, made in measured.values() if made.seconds is not None]
    scores = scorer.summarise([measured[index][0] for index in indices])
    seconds = statistics.median(times) if times else source.recorded_seconds
    saved = [ImageFile(PurePath(path.name), path, path.read_bytes) for path in kept]
    return Run(source, scores, seconds, *history, saved if source.is_checkpoint else source.files)
