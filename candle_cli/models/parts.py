"""The parts of a model that may be the user's code, and the files that such a part imports."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import Field, PrivateAttr
from torch import nn

from candle_cli.errors import CandleError
from candle_cli.runtime.building import build_as_authors
from candle_cli.runtime.code_roots import ImportedFiles
from candle_cli.runtime.parts import Part, asked_for
from candle_cli.runtime.settings import Settings
from candle_cli.runtime.user_code import UserCode, find_code, quietly, user_code_errors

FILLED_IN = ("main_file", "files", "size_multiple", "test_set", "imported", "members")
"""The keys of the `model` table that candle finds by importing and trying the user's code."""

Table = TypeVar("Table", bound=Settings)


class ModelPart(Part):
    """A part that has weights. Nothing is imported until `with_code` names the trusted code."""

    dino: bool = False
    geometry: Literal["depth", "normals", "none"] = "none"
    """By default, `dino` and `geometry` come from the class's `uses_dino` and `uses_geometry`."""
    main_file: str = ""
    files: dict[str, str] = Field(default_factory=dict)
    """The hash of `main_file`, which defines the part, and of each file that it imports.

    Their names are paths from the root.
    """

    _code: UserCode | None = PrivateAttr(None)

    def needs(self, factory: Any) -> dict[str, Any]:
        """The values of `dino` and `geometry`, for where the user has not set them."""
        raise NotImplementedError

    def create(self, factory: Any, **offered: Any) -> Any:
        return factory(**asked_for(factory, offered) | self.args)

    @property
    def folders(self) -> list[Path]:
        """The working directories in which to try the constructor."""
        return [Path(), *self.user_code.folders] if self.is_own else [Path()]

    def build_module(self, **offered: Any) -> nn.Module:
        """Call the class or function with `args`, and with those of `offered` that it asks for."""
        factory = self.find_to_call()
        with user_code_errors(f"cannot build {self.kind} from its args"), quietly():
            module = build_as_authors(lambda: self.create(factory, **offered), self.folders)
        if not isinstance(module, nn.Module):
            raise CandleError(f"{self.kind} gave a {type(module).__name__}, not an nn.Module")
        return module

    def with_code(self, code: Sequence[str]) -> Self:
        """Import the part from the matching file in `code`, and record that code's hashes."""
        found = self.model_copy()
        found._code = find_code(self.reference, code, self.main_file, self.files)
        given = self.model_dump(exclude_unset=True)
        bound = self.parse(found.needs(found.find_to_call()) | given, self.kind)
        bound._code = found._code
        return bound.with_imported_files()

    def with_imported_files(self) -> Self:
        recorded = {"main_file": self.user_code.main_file, "files": self.code_files().hashes}
        return self.model_copy(update=recorded)

    @property
    def user_code(self) -> UserCode:
        """What `with_code` found. Before that, this raises the error that asks for --code."""
        return self._code or find_code(self.reference, ())

    @property
    def code(self) -> tuple[str, ...]:
        """The values of --code that hold the part."""
        return tuple(filter(None, (self._code.given, self._code.clone))) if self._code else ()

    def code_files(self) -> ImportedFiles:
        return self.user_code.files(also=self.files)


def own_parts_in(table: Settings) -> dict[str, ModelPart]:
    """The user's parts at any depth, by their keys, such as `guidance`."""
    found: dict[str, ModelPart] = {}
    for key, value in table:
        if isinstance(value, ModelPart):
            found |= {key: value} if value.is_own else {}
        elif isinstance(value, Settings):
            found |= own_parts_in(value)
    return found


def with_own_parts(table: Table, change: Callable[[ModelPart], ModelPart]) -> Table:
    """A copy, in which `change` has been applied to each of the user's parts."""
    changed: dict[str, Settings] = {}
    for key, value in table:
        if isinstance(value, ModelPart):
            changed[key] = change(value) if value.is_own else value
        elif isinstance(value, Settings) and own_parts_in(value):
            changed[key] = with_own_parts(value, change)
    return table.model_copy(update=changed)


def without_filled_in(table: Mapping[str, Any], keep: Sequence[str] = ()) -> dict[str, Any]:
    """The document of a `model` table, with only what the user chose."""
    return {
        key: without_filled_in(value, keep) if isinstance(value, dict) and key != "args" else value
        for key, value in table.items()
        if key not in FILLED_IN or key in keep
    }
