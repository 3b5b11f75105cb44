"""The installed versions of all that a release imports."""

import json
import platform
from collections.abc import Collection, Iterator
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from candle_cli.release.contents import DISTRIBUTION
from candle_cli.runtime.progress import Progress
from candle_cli.version import __version__


def pinned_requirements(libraries: Collection[str], progress: Progress) -> str:
    """candle's requirements, those of `libraries` (import names), and theirs in turn."""
    providers = metadata.packages_distributions() if libraries else {}
    pending = list(_needs(metadata.distribution(DISTRIBUTION)))
    pending += (Requirement(name) for each in libraries for name in providers.get(each, ()))
    lines: dict[str, str] = {}
    while pending:
        requirement = pending.pop()
        if (name := canonicalize_name(requirement.name)) in (*lines, DISTRIBUTION):
            continue
        try:
            installed = metadata.distribution(name)
        except metadata.PackageNotFoundError:  # Another build stands in for it, as conda's do.
            lines[name] = f"{name}{requirement.specifier}"
            continue
        lines[name] = _pin(name, installed, progress)
        pending += _needs(installed)
    heading = (
        f"# Pinned on Python {platform.python_version()}, {platform.system()}.\n"
        f"# candle {__version__} itself is in src/, and needs no installing.\n"
    )
    return heading + "".join(f"{lines[name]}\n" for name in sorted(lines))


def _needs(distribution: metadata.Distribution) -> Iterator[Requirement]:
    """Extras are not needed, and what only some platforms need is left to pip."""
    return (each for each in map(Requirement, distribution.requires or ()) if not each.marker)


def _pin(name: str, installed: metadata.Distribution, progress: Progress) -> str:
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    url, vcs = origin.get("url", ""), origin.get("vcs_info")
    if url.startswith("https://"):
        return f"{name} @ " + (f"{vcs['vcs']}+{url}@{vcs['commit_id']}" if vcs else url)
    if origin and installed.read_text("INSTALLER") != "conda":
        progress.notice(
            f"{name} was not installed from an index, so pip may not find the version that "
            "requirements.txt names"
        )
    version = Version(installed.version)
    # A build such as +cu130 is on no ordinary index.
    return f"{name}=={version.public}" + (f"  # ran as +{version.local}" if version.local else "")
