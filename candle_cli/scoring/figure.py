"""`candle figure`: choose the images and the crops that compare several methods in a paper."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import cv2
import numpy as np

from candle_cli.checkpoints.assets import Assets
from candle_cli.data.guess.names import parse_names
from candle_cli.data.guess.partners import pair_versions
from candle_cli.data.matching import match_ground_truth
from candle_cli.doubts import overridden
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.imaging.arrays import Image, to_float
from candle_cli.imaging.files import ImageFile, check_same_size
from candle_cli.imaging.sizes import Size, format_size
from candle_cli.imaging.writing import encode
from candle_cli.inference.settings import InferenceSettings
from candle_cli.metrics.lookup import Psnr
from candle_cli.metrics.protocols import NTIRE, Protocol
from candle_cli.reports.figure_grid import Box, FigureGrid, Panel, check_letters
from candle_cli.results import ResultSet
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.progress import Progress
from candle_cli.scoring.marks import check_history, footnotes, marked
from candle_cli.scoring.named_paths import NamedPath, parse_named_paths, with_short_names
from candle_cli.scoring.settings import FigureOptions
from candle_cli.scoring.split import choose_images
from candle_cli.scoring.statistics import best_median_worst
from candle_cli.storage.files import make_output_folder
from candle_cli.storage.output_file import OutputFile
from candle_cli.storage.records import Lineage

MAX_METHODS = 16
MAX_ROWS = 12
_MAX_ASPECT = 4
"""An image or a box may be this many times taller than wide. A taller one would fill the page."""
_SAMPLED_SIDE = 1000


class _Row(NamedTuple):
    """The files of one image."""

    input: ImageFile
    results: list[ImageFile]
    gt: ImageFile | None
    chosen_as: str | None = None

    @property
    def files(self) -> list[ImageFile]:
        return [self.input, *self.results, *filter(None, [self.gt])]

    @property
    def size(self) -> Size:
        return self.input.header().size


def write_figure(
    path: Path,
    given: Sequence[str],
    options: FigureOptions,
    assets: Assets,
    device: str,
    progress: Progress,
) -> dict[str, Any]:
    """Return the JSON document."""
    names, protocol = options.image, options.find_protocol()
    methods = _median_seeds(with_short_names(parse_named_paths(given)), assets, progress)
    labels = [method.label for method in methods]
    _check_request(path, labels, names)
    output = OutputFile.claim(path, "figure", overwrite=options.overwrite)
    if path.suffix.lower() == ".png":  # The next command would take it for one of the images.
        results = (method.path for method in methods if not method.is_checkpoint)
        folders = filter(None, [options.inputs, options.gt, options.data])
        make_output_folder(path.parent, apart_from=[*folders, *results])
    opened = [
        _Model(method, assets, device, progress)
        if method.is_checkpoint
        else ResultSet.open(method.path, progress, partial=True)
        for method in methods
    ]
    lineages = {method: each.lineage for method, each in zip(methods, opened, strict=True)}
    rows = _find_rows(opened, *_inputs_and_gts(options, lineages, progress), options)
    gts = [row.gt for row in rows if row.gt]
    marks = {
        method.label: check_history(method.label, each, gts).marks
        for method, each in lineages.items()
    }
    check_same_size([row.files for row in rows], progress)
    if not names:
        rows = _choose_rows(rows, opened[-1], protocol if gts else NTIRE, progress)
    for column, model in enumerate(opened):
        if isinstance(model, _Model):
            for row, result in zip(rows, model.restore([row.input for row in rows]), strict=True):
                row.results[column] = result
    asked = zip(rows, cycle(options.zoom))
    zooms = [_zoom(*each) for each in progress.track("choosing crops", asked, len(rows))]

    headings = ["Input", *map(marked, labels, marks.values()), *(["Ground truth"] if gts else [])]
    grid = FigureGrid(headings, [(row.size, box) for row, box in zip(rows, zooms, strict=True)])
    panels, captions, images = [], [], []
    for row, box in progress.track("drawing", zip(rows, zooms, strict=True), len(rows)):
        row_panels, psnrs = _read_row(row, box, grid, protocol)
        panels.append(row_panels)
        captions.append([f"{value:.2f} dB".replace("inf", "∞") for value in psnrs])
        images.append(
            {
                "name": row.input.name.as_posix(),
                "chosen_as": row.chosen_as,
                "zoom": box,
                "input_psnr": psnrs[0] if gts else None,
                "psnr": dict(zip(labels, psnrs[1:], strict=True)) if gts else None,
            }
        )
    notes = footnotes(marks.items(), overridden())
    output.write(grid.draw(panels, captions, path.suffix.lower()[1:], notes))
    measure = f"the PSNR of {labels[-1]}" if gts else f"how much {labels[-1]} changes them"
    return {
        "output": str(path),
        "protocol": protocol.document() if gts else None,
        "methods": labels,
        "chosen_by": None if names else measure,
        "images": images,
        "allowed": list(Lineage.of(each.lineage for each in opened).with_overridden().allowed),
        "notes": notes,
    }


class _Model:
    """A method that is given as a checkpoint. It runs only on the images that are needed."""

    def __init__(self, given: NamedPath, assets: Assets, device: str, progress: Progress) -> None:
        from candle_cli.checkpoints.checkpoint import open_checkpoint  # It imports torch.

        self._given, self._assets, self._device, self._progress = given, assets, device, progress
        self._checkpoint = replace(open_checkpoint(given.location, assets, progress), weights={})
        self.lineage = self._checkpoint.training

    def restore(self, inputs: list[ImageFile]) -> Iterator[ImageFile]:
        from candle_cli.runtime.devices import choose_device
        from candle_cli.scoring.checkpoint_source import checkpoint_sources

        (source,) = checkpoint_sources(
            self._given,
            self._checkpoint,
            [InferenceSettings()],
            [],
            inputs,
            self._assets,
            choose_device(self._device),
        )
        restore = source.load()
        for index, file in self._progress.track(source.label, enumerate(inputs), len(inputs)):
            data = encode(restore(index, file.photo())[0].shown(), ".png")
            yield ImageFile(file.name, self._given.path / file.name, partial(bytes, data))


def _median_seeds(
    methods: Sequence[NamedPath], assets: Assets, progress: Progress
) -> list[NamedPath]:
    """Checkpoints with one name are seeds. A column shows the typical one, and not a lucky one."""

    def validation_psnr(seed: NamedPath) -> float:
        from candle_cli.checkpoints.checkpoint import open_checkpoint  # It imports torch.

        psnr = open_checkpoint(seed.location, assets).training.validation.get("psnr")
        if psnr is None:
            raise CandleError(
                f"{seed.location} has no validation PSNR, so the median seed of {seed.label} is "
                "not known; name the one run to show"
            )
        return psnr

    kept = []
    for method in methods:
        seeds = [each for each in methods if each.label == method.label and each.is_checkpoint]
        if not (method.is_checkpoint and seeds[1:]):
            kept.append(method)
        elif method is seeds[0]:
            kept.append(median := sorted(seeds, key=validation_psnr)[(len(seeds) - 1) // 2])
            progress.line(f"{median.label} shows {median.location}, the median seed in validation")
    return kept


def _inputs_and_gts(
    options: FigureOptions, lineages: Mapping[NamedPath, Lineage], progress: Progress
) -> tuple[list[ImageFile], list[ImageFile] | None]:
    if options.data:
        chosen = choose_images(options.data, options.split, lineages, progress)
        return chosen.inputs, chosen.gts
    assert options.inputs
    images, gt = ResultSet.open(options.inputs, progress, role="input").images, options.gt
    if not gt:
        return images, None
    return images, match_ground_truth(images, gt, partial=True, noun="input", progress=progress)


def _check_request(path: Path, labels: Sequence[str], names: Sequence[str]) -> None:
    if path.suffix.lower() not in (".pdf", ".png"):
        raise CandleError(f"cannot write the figure to {path}; name a .pdf or .png file")
    if len(labels) > MAX_METHODS or len(names) > MAX_ROWS:
        raise CandleError(f"a figure holds at most {MAX_METHODS} methods and {MAX_ROWS} images")
    if repeated := [label for label in labels if labels.count(label) > 1]:
        raise CandleError(f"two methods are called {repeated[0]}; each column needs its own name")
    check_letters(labels)


def _find_rows(
    methods: Sequence[ResultSet | _Model],
    images: list[ImageFile],
    gts: list[ImageFile] | None,
    options: FigureOptions,
) -> list[_Row]:
    """The files of the named images, or of all inputs. Only those images need a result.

    Until a model has run, its column holds the inputs.
    """
    gt, names, folder = options.gt, options.image, options.inputs or options.data
    wanted = [_find_image(name, images, folder) for name in names] or range(len(images))
    columns = []
    for method in methods:
        if isinstance(method, _Model):
            columns.append(dict(enumerate(images)))
            continue
        results = method.images
        # Names are paired by what they have in common, so the whole set is paired.
        partners = pair_versions(
            *(parse_names([file.name for file in files]) for files in (images, results))
        )
        found = {index: results[n] for index, n in enumerate(partners) if n is not None}
        if lacking := [images[index].name for index in wanted if index not in found]:
            advice = "; choose among the others with --image" if found and not names else ""
            raise CandleError(
                f"{method.location} has no result for {counted(len(lacking), 'input')}: "
                f"{name_some(lacking)}{advice}"
            )
        method.check_inputs([found[n] for n in wanted], [images[n] for n in wanted])
        if gt and gts:
            shown = replace(method, images=[found[n] for n in wanted])
            shown.check_inputs_beside(gt, [gts[n] for n in wanted])
        columns.append(found)
    return [
        _Row(images[index], [found[index] for found in columns], gts[index] if gts else None)
        for index in wanted
    ]


def _find_image(name: str, images: Sequence[ImageFile], folder: Path | None) -> int:
    """The index of the input with this name. Its folder and its suffix may be left out."""
    for spell in (
        lambda image: image.name,
        lambda image: image.path,
        lambda image: image.name.with_suffix(""),
        lambda image: PurePath(image.name.name),
        lambda image: PurePath(image.name.stem),
    ):
        found = [index for index, image in enumerate(images) if spell(image) == PurePath(name)]
        if len(found) > 1:
            choices = name_some(images[index].name for index in found)
            raise CandleError(f"--image {name} could be any of {choices}; give the whole name")
        if found:
            return found[0]
    raise CandleError(
        f"--image {name} is not in {folder}, which has {name_some(image.name for image in images)}"
    )


def _psnr(result: Image, gt: Image, protocol: Protocol) -> float:
    """The value that `candle score` gives this pair."""
    return Psnr(protocol).measure(*protocol.prepare_pair(result, gt))


def _choose_rows(
    rows: Sequence[_Row], last: ResultSet | _Model, protocol: Protocol, progress: Progress
) -> list[_Row]:
    """Rank the images by the last method, where a paper puts its own, and take three."""

    def measure(row: _Row) -> float:
        return _psnr(row.results[-1].read(), (row.gt or row.input).read(), protocol)

    ranked: Iterable[_Row] = rows
    if isinstance(last, _Model):
        results = last.restore([row.input for row in rows])
        ranked = (row._replace(results=[each]) for row, each in zip(rows, results, strict=True))
    values = list(progress.track("choosing images", map_ahead(measure, ranked, 2), len(rows)))
    chosen = best_median_worst(values, higher_is_better=True)
    words = {} if rows[0].gt else {"best": "least changed", "worst": "most changed"}
    return [rows[n]._replace(chosen_as=words.get(place, place)) for n, place in chosen.items()]


def _zoom(row: _Row, text: str) -> Box:
    """Check the user's box, or find one."""
    name, size = row.input.name, row.size
    if size[1] > _MAX_ASPECT * size[0]:
        raise CandleError(f"{name} is {format_size(size)}, too tall for a figure; see --image")
    if text == "auto":
        return _where_methods_differ(row, size)
    box = Box(*map(int, text.split(",")))
    if box.x + box.width > size[0] or box.y + box.height > size[1]:
        raise CandleError(f"--zoom {box} reaches outside {name}, which is {format_size(size)}")
    if box.height > _MAX_ASPECT * box.width:
        raise CandleError(f"--zoom {box} is over {_MAX_ASPECT} times taller than wide; widen it")
    return box


def _where_methods_differ(row: _Row, size: Size) -> Box:
    """The box in which the results vary most. One method is set against its reference."""
    files = row.results if row.results[1:] else [*row.results, row.gt or row.input]
    # Take every nth pixel. Averaging would hide differences in noise and in fine detail.
    step = -(-max(size) // _SAMPLED_SIDE)
    samples = [to_float(file.read()[::step, ::step].copy()) for file in files]
    variance = np.var(samples, axis=0).sum(2)
    width = max(1, min(size[0] // 4, size[1]))
    height = max(1, width * 2 // 3)
    # Two blurs of half the box's size weigh its centre most, so a small spot is centred.
    window = (width // (2 * step) | 1, height // (2 * step) | 1)
    for _ in range(2):  # A mirrored border would count twice, and draw the box to the edges.
        variance = cv2.blur(variance, window, borderType=cv2.BORDER_CONSTANT)
    line, column = divmod(int(variance.argmax()), variance.shape[1])
    x = min(max(column * step - width // 2, 0), size[0] - width)
    y = min(max(line * step - height // 2, 0), size[1] - height)
    return Box(x, y, width, height)


def _read_row(
    row: _Row, box: Box, grid: FigureGrid, protocol: Protocol
) -> tuple[list[Panel], list[float]]:
    """The row's panels and PSNRs. Only the ground truth and one other image are in memory."""
    gt = row.gt.read() if row.gt else None
    panels, scores = [], []
    for file in (row.input, *row.results):
        pixels = file.read()
        panels.append(grid.panel(pixels, box))
        if gt is not None:
            scores.append(_psnr(pixels, gt, protocol))
    return panels + ([] if gt is None else [grid.panel(gt, box)]), scores
