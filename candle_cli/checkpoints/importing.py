"""`candle import`: turning another project's weights into a checkpoint, without changing them."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from candle_cli.checkpoints.checkpoint import Checkpoint, is_checkpoint, with_origin
from candle_cli.checkpoints.foreign import FOREIGN_TILE, ForeignFile
from candle_cli.checkpoints.import_options import ImportOptions
from candle_cli.encoders.hub import download_address, is_hub_address
from candle_cli.errors import CandleError
from candle_cli.models.baselines import BASELINES
from candle_cli.models.config import ModelConfig
from candle_cli.models.external import OwnNetwork
from candle_cli.models.trial import try_model
from candle_cli.runtime.devices import choose_device
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.runtime.user_code import is_file_source, is_reference, split_reference
from candle_cli.storage.output_file import OutputFile
from candle_cli.storage.records import TrainingRecord
from candle_cli.storage.torch_files import StateDict, flush_denormals

_ARGUMENTS_REMEDY = "Check --network, and give the class's arguments with --arg KEY=VALUE"


def import_weights(
    source: Path,
    output: Path,
    options: ImportOptions,
    args: dict[str, Any],
    *,
    device: str = "auto",
    overwrite: bool = False,
    progress: Progress = SILENT,
) -> Checkpoint:
    """`args` are the arguments of the network's class."""
    if output.suffix.lower() != ".safetensors":
        raise CandleError(f"{output} must be a file whose name ends in .safetensors")
    source = download_address(source) if is_hub_address(source) else source
    if source.is_file() and is_checkpoint(source):
        raise CandleError(f"{source} is a candle checkpoint already; pass it to --weights")
    claimed = OutputFile.claim(output, "import", overwrite=overwrite, inputs=[source])

    file = ForeignFile(source, progress, options.key)
    if options.network:
        network = _network(options.network, args, file, options)
        config, weights = _load_and_try(file, network, options.encoder, device, progress)
    else:
        config, weights = file.as_known_network()
    config = config.model_copy(update={"working_size": options.working_size or config.working_size})
    record = with_origin(TrainingRecord(imported_from=source.name), source)
    checkpoint = Checkpoint(config, weights, record)
    with claimed.writing() as path:
        checkpoint.write(path)
    return checkpoint


def _network(
    name: str, args: dict[str, Any], file: ForeignFile, options: ImportOptions
) -> OwnNetwork:
    """The network that `--network` names, with its code imported."""
    if options.root and not options.root.is_dir():
        raise CandleError(f"--root {options.root} is not a folder")
    kind = name.lower()
    flags = {"output_index": options.output_index, "size_multiple": options.size_multiple}
    given: dict[str, Any] = {key: value for key, value in flags.items() if value is not None}
    given |= {"eval": not options.no_eval, "imported": True}
    network: OwnNetwork
    if baseline := BASELINES.get(kind):
        if not options.root:
            raise CandleError(
                f"--network {name} needs your clone of its repository: add --root DIR"
            )
        found = baseline.read_settings(file.shapes)
        given["args"] = found.get("args", {}) | args
        network = baseline.parse(found | given | {"kind": kind}, "--arg")
    elif is_reference(name):
        network = OwnNetwork.parse(given | {"kind": name, "args": args}, "--arg")
    else:
        raise CandleError(
            f"--network {name} is not of the form FILE.py:CLASS, and not one of "
            f"{', '.join(BASELINES)}"
        )
    source, attribute = split_reference(network.reference)

    def defines(file: Path) -> bool:
        return attribute.encode() in file.read_bytes()

    if options.root and is_file_source(source):
        is_outside = options.root.resolve() not in Path(source).resolve().parents
        is_theirs = baseline or (
            not Path(source).is_absolute()
            and (options.root / source).is_file()
            and defines(options.root / source)
        )
        if is_outside and not is_theirs and Path(source).is_file():
            return network.with_code([source, str(options.root)])  # It is a subclass of theirs.
        if not any(map(defines, options.root.rglob(Path(source).name))):
            raise CandleError(
                f"{options.root} holds no {source} that defines {attribute}; check --network and "
                "--root"
            )
    return network.with_code([str(options.root or source)])


def _load_and_try(
    file: ForeignFile,
    network: OwnNetwork,
    encoder_name: str | None,
    device: str,
    progress: Progress,
) -> tuple[ModelConfig, StateDict]:
    """Load the weights strictly, and run the network. Return the weights as they were loaded."""
    if remark := network.misnamed_priors():
        progress.notice(remark)
    encoder = {"name": encoder_name} if encoder_name else {}
    procedure = network.procedure
    sizes = {
        "working_size": procedure.size or "native",
        "tile": procedure.tiles.across.tile if procedure.tiles else FOREIGN_TILE,
    }
    config = ModelConfig.parse({"network": network, "encoder": encoder} | sizes, "--encoder")
    # The trial needs only the shape of the tokens, so the encoder is not downloaded.
    meta_encoder = config.meta_encoder()
    try:
        model = config.build(meta_encoder)
    except CandleError as error:
        raise CandleError(f"{error}.\n{_ARGUMENTS_REMEDY}") from error.__cause__
    file.load_into(model.backbone, _ARGUMENTS_REMEDY)
    weights = {key: value.clone() for key, value in model.state_dict().items()}
    flush_denormals(model)

    def random_tokens(image: Tensor) -> list[Tensor]:
        tokens = meta_encoder(image.to("meta")) if meta_encoder else []
        return [torch.rand(each.shape, device=image.device) for each in tokens]

    return try_model(config, model, random_tokens, choose_device(device)), weights
