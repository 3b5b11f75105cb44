"""An ensemble's record, from its members' records."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from candle_cli.ensemble.blend import Blend
from candle_cli.ensemble.members import Member
from candle_cli.imaging.files import ImageFile
from candle_cli.storage.records import ImageRecord, Provenance, RunRecord
from candle_cli.version import __version__


def lacking_images(member: Member) -> list[str]:
    """The images that its record promises and the member lacks."""
    found = member.results.status if member.results else None
    paths = [*found.removed, *found.failed] if found else []
    return [path.relative_to(member.location).with_suffix(".png").as_posix() for path in paths]


def run_record(blend: Blend, members: Sequence[Member], settings: dict[str, Any]) -> RunRecord:
    """`members` are those that have a weight."""
    records = [member.record for member in members]
    parts = [member.results.provenance if member.results else Provenance() for member in members]
    # One member on a GPU makes it a GPU entry. One on an unknown device makes it unknown.
    known = [record for record in records if record and record.device]
    lead = max(known, key=lambda record: record.device != "cpu") if known == records else None
    nested = (r and r.model_copy(update={"files": {}, "images": {}}) for r in records)
    identity = [[r and r.weights_sha256 for r in records], blend.matrix[blend.used].tolist()]
    return RunRecord(
        **Provenance.of([*parts, Provenance(extra_data=blend.extra_data)]).document(),
        command="ensemble",
        settings=settings | {"blend": blend.document()},
        weights=" + ".join(member.name for member in members),
        weights_sha256=hashlib.sha256(json.dumps(identity).encode()).hexdigest(),
        members=tuple(next(nested) if is_used else None for is_used in blend.used),
        candle_version=__version__,
        device=lead.device if lead else None,
        device_name=lead.device_name if lead else "",
    )


def image_record(
    members: Sequence[Member], group: Sequence[ImageFile], seconds: float
) -> ImageRecord:
    """`seconds` is the time of the blending alone."""
    parts = [member.record_of(p) for member, p in zip(members, group, strict=True)]
    times = [part.seconds for part in parts]
    known = next((part for part in parts if part.input), ImageRecord())
    return ImageRecord(
        seconds=None if None in times else seconds + sum(filter(None, times)),
        input=known.input,
        source=known.source,
        mode="ensemble",
    )
