"""Strict settings, and the versioned files that hold them."""

import difflib
import json
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from candle_cli.errors import CandleError, name_some
from candle_cli.storage.files import to_json, write_text


class Settings(BaseModel):
    """Immutable, and refuses unknown keys, so that a typing error cannot pass unseen."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, document: Any, source: object) -> Self:
        """Validate a document; an error names `source` and the keys at fault."""
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            problems = (cls._describe(problem, document) for problem in error.errors())
            raise CandleError(f"{source}: {name_some(problems, 3)}") from error

    @classmethod
    def _describe(cls, problem: Any, document: Any) -> str:
        key = ".".join(_as_typed(problem["loc"], document))
        if problem["type"] != "extra_forbidden":
            message = problem["msg"].removeprefix("Value error, ")
            return f"{key}: {message}" if key else message
        return unknown_key(key, str(problem["loc"][-1]), cls.all_keys())

    @classmethod
    def all_keys(cls) -> set[str]:
        """Of this table and of those below it."""
        schema = cls.model_json_schema()
        tables = (schema, *schema.get("$defs", {}).values())
        return {name for table in tables for name in table.get("properties", ())}

    def document(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


def unknown_key(path: str, typed: str, known: set[str]) -> str:
    close = difflib.get_close_matches(typed, known - {typed}, 1)
    return f"unknown key {path}" + (f" (did you mean {close[0]}?)" if close else "")


def unset_by(word: object) -> BeforeValidator:
    """For an optional setting. TOML has no null, so `word` stands for it."""
    return BeforeValidator(lambda value: None if repr(value) == repr(word) else value)


def _as_typed(location: tuple[str | int, ...], document: Any) -> list[str]:
    """A pydantic location without the union tags, which the user never wrote."""
    parts = []
    for place, part in enumerate(location, 1):
        if isinstance(document, dict) and part not in document and place < len(location):
            continue
        parts.append(str(part))
        document = document.get(part) if isinstance(document, dict) else None
    return parts


def check_format(found: object, known: int, source: object) -> None:
    if isinstance(found, int) and found > known:
        raise CandleError(
            f"{source} has format version {found}, and this candle reads up to {known}; "
            "upgrade candle"
        )


def read_text(path: Path) -> str:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\ufffd" in text or "\0" in text:
        raise CandleError(f"{path} is not UTF-8 text; save it with the encoding UTF-8")
    return text


class Stored(Settings):
    """Settings that live in a JSON file, with a format version."""

    format_version: int = 1

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.from_json(read_text(path), path)

    @classmethod
    def from_json(cls, text: str, source: object) -> Self:
        try:
            document = json.loads(text)
        except json.JSONDecodeError as error:
            near = repr(text[error.pos :][:20]) if text[error.pos :] else "the end"
            raise CandleError(f"{source} is not valid JSON: {error}, at {near}") from error
        if isinstance(document, dict):
            known = cls.model_fields["format_version"].default
            check_format(document.get("format_version"), known, source)
        return cls.parse(document, source)

    def write(self, path: Path) -> None:
        write_text(path, to_json(self.document()) + "\n")
